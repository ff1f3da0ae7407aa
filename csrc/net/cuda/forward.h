#pragma once

#include "net/cuda/tower.h"
#include "net/network.h"

namespace pyacrl {

// Outputs and values for a run of observations. While the policy's head is in shared memory, it
// calls with_policy(observation, head, that observation's column, the column's stride).
template <class Mode, class WithPolicy>
struct ForwardKernel {
  GpuLayout network;
  Forward job;
  int first_tower, blocks;
  WithPolicy with_policy;

  PYACRL_HD void operator()(const Block& block) const {
    const GpuTower& tower = network.towers[first_tower + block.y];
    const TilePass<Mode> pass{block, network, tower};
    const int samples = network.tile.samples, stride = network.tile.stride;
    bool is_cleared = false;
    for (Index first = Index(block.x) * samples; first < job.count;
         first += Index(blocks) * samples) {
      const int count = int(least(samples, job.count - first));
      if (job.needed && !block.any(count, [&](int i) { return job.needed[first + i] != 0; }))
        continue;
      if (!is_cleared) pass.clear_inputs();
      is_cleared = true;
      const auto sample_of = [&](int i) { return first + least(i, count - 1); };
      const bool remembers = !Mode::kPlain && tower.memory_count > 0;
      pass.load_inputs(job.observations, sample_of, [&](int i) {
        if (remembers) pass.memories().starts()[i] = job.recall.forgets(sample_of(i));
      });
      if (remembers) {
        pass.memories().load_state(job.recall.state, sample_of);
        pass.memories().forward();
        if (float* next = job.recall.next_state)
          pass.memories().each_state([&](float value, int column, int i) {
            if (column >= 0 && i < count) next[(first + i) * network.state_size + column] = value;
          });
      }
      pass.forward();
      block.each(count, [&](int i) {
        const HeadRows& head = tower.head;
        const float* column = pass.outputs() + i;
        if (job.values && head.value >= 0) job.values[first + i] = column[head.value * stride];
        if (head.policy < 0) return;
        for (int j = 0; job.outputs && j < head.policy_outputs; ++j)
          job.outputs[(first + i) * head.policy_outputs + j] = column[(head.policy + j) * stride];
        with_policy(first + i, head, column, stride);
      });
    }
  }
};

}  // namespace pyacrl
