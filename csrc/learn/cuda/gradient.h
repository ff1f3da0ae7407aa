// A block takes its tiles of a minibatch through a tower, the loss and back.
#pragma once

#include "learn/epoch.h"
#include "learn/optimizer.h"
#include "net/cuda/tower.h"

namespace pyacrl {

// Each block's share of a minibatch's gradient, after its sums of the loss terms.
struct Partials {
  static constexpr int kHeader = 32;
  float* data;
  int size, blocks;

  PYACRL_HD float* of(int tower, int block) const {
    return data + (Index(tower) * blocks + block) * size;
  }
};

template <class Mode>
struct GradientKernel {
  GpuLayout network;
  Rollout rollout;
  Update update;
  Batch batch;
  Partials partials;
  float* history;  // for each block: [steps, state size, a tile's sequences]

  PYACRL_HD void operator()(const Block& block) const {
    if (is_halted(*rollout.report)) return;
    const GpuTower& tower = network.towers[block.y];
    const TilePass<Mode> pass{block, network, tower};
    const int samples = network.tile.samples;
    const LossTile tile{pass.outputs(), pass.row(tower.rows + kLossTerms), pass.row(tower.rows),
                        network.tile.stride};
    const BatchScale scale = batch.scale(update);
    float* partial = partials.of(block.y, block.x);
    const bool remembers = !Mode::kPlain && tower.memory_count > 0;
    const Index steps = remembers ? rollout.sequences.length : 1;

    pass.clear_inputs();
    block.each(kLossTerms * tile.stride, [&](int i) { tile.terms[i] = 0; });
    const Index start = Index(block.x) * samples;
    for (Index first = start; first < batch.size; first += Index(partials.blocks) * samples) {
      const int count = int(least(samples, batch.size - first));
      const auto item_of = [&](int i) { return Index(batch.items[first + (i < count ? i : 0)]); };
      if (remembers) {
        pass.memories().load_state(rollout.sequences.states, item_of);
        pass.memories().clear_carry();
      }
      // Memories first go forward alone, and note their state before each step. Then each step,
      // from the last, is taken again from that state: through the whole tower, and back.
      for (Index turn = 1 - steps; turn < steps; ++turn) {
        const Index t = steps - 1 - (turn < 0 ? -turn : turn);
        const auto sample_of = [&](int i) {
          return remembers ? least(rollout.sample_in(item_of(i), t), rollout.samples() - 1)
                           : item_of(i);
        };
        pass.load_inputs(rollout.observations, sample_of, [&](int i) {
          if (turn >= 0) tile.fetch(rollout, tower.head, update.loss, sample_of(i), i);
          if (remembers)
            pass.memories().starts()[i] = rollout.sequences.episode_starts[sample_of(i)];
        });
        if (remembers) {
          if (turn != 0) keep_or_restore(pass, t, turn < 0);
          pass.memories().forward();
          if (turn < 0) continue;
        }
        pass.forward();
        block.each(samples, [&](int i) {
          const bool live =
              i < count && (!remembers || rollout.is_experience(rollout.sample_in(item_of(i), t)));
          LossLanes<float>(tile, i, live, update.loss, scale).differentiate(rollout, tower.head);
        });
        const bool is_first = first == start && turn == 0;
        pass.backward(partial + Partials::kHeader, is_first);
        if (remembers) pass.memories().backward(partial + Partials::kHeader, is_first);
      }
    }
    block.each(kLossTerms, [&](int term) {
      float sum = 0;
      for (int i = 0; i < samples; ++i) sum += tile.terms[term * tile.stride + i];
      partial[term] = sum;
    });
  }

  // The two towers of a tile have different columns of the state.
  PYACRL_HD void keep_or_restore(const TilePass<Mode>& pass, Index step, bool keeps) const {
    const Index samples = network.tile.samples, size = network.state_size * samples;
    float* kept = history + (pass.block.x * rollout.sequences.length + step) * size;
    pass.memories().each_state([&](float& value, int column, int i) {
      if (!keeps)
        value = column < 0 ? 0 : kept[column * samples + i];
      else if (column >= 0)
        kept[column * samples + i] = value;
    });
  }
};

}  // namespace pyacrl
