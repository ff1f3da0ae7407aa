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

template <bool kTf32>
struct GradientKernel {
  GpuLayout network;
  Rollout rollout;
  Update update;
  Batch batch;
  Partials partials;

  PYACRL_HD void operator()(const Block& block) const {
    if (is_halted(*rollout.report)) return;
    const GpuTower& tower = network.towers[block.y];
    const TilePass<kTf32> pass{block, network, tower};
    const int samples = network.tile.samples;
    const LossTile tile{pass.outputs(), pass.row(tower.rows + kLossTerms), pass.row(tower.rows),
                        network.tile.stride};
    const BatchScale scale = batch.scale(update);
    float* partial = partials.of(block.y, block.x);

    pass.clear_inputs();
    block.each(kLossTerms * tile.stride, [&](int i) { tile.terms[i] = 0; });
    const Index start = Index(block.x) * samples;
    for (Index first = start; first < batch.size; first += Index(partials.blocks) * samples) {
      const int count = int(least(samples, batch.size - first));
      const auto sample_of = [&](int i) { return batch.samples[first + (i < count ? i : 0)]; };
      pass.load_inputs(rollout.observations, sample_of, [&](int i) {
        tile.fetch(rollout, tower.head, update.loss, sample_of(i), i);
      });
      pass.forward();
      block.each(samples, [&](int i) {
        LossLanes<float>(tile, i, i < count, update.loss, scale).differentiate(rollout, tower.head);
      });
      pass.backward(partial + Partials::kHeader, first == start);
    }
    block.each(kLossTerms, [&](int term) {
      float sum = 0;
      for (int i = 0; i < samples; ++i) sum += tile.terms[term * tile.stride + i];
      partial[term] = sum;
    });
  }
};

}  // namespace pyacrl
