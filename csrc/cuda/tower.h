// One tower on a GPU. A block takes a tile of samples through every layer and back inside shared
// memory, so only the samples themselves are read from the card's main memory.
#pragma once

#include "cuda/products.h"
#include "mlp/activation.h"
#include "mlp/epoch.h"
#include "mlp/optimizer.h"

namespace pyacrl {

struct GpuLayer {
  int inputs, outputs;          // padded with zeros to whole fragments
  int back_depth;               // outputs, padded only to 8
  int x, y;                     // the tile rows of its inputs and outputs
  int forward, backward, bias;  // in the packed weights
  int weight_sums, bias_sums;   // in a block's partial gradient
};

struct GpuTower {
  static constexpr int kMaxLayers = 9;
  int depth;
  GpuLayer layers[kMaxLayers];
  HeadRows head;
  int loss_inputs, loss_terms;  // tile rows
};

struct GpuNetwork {
  GpuTower towers[2];
  Activation activation;
  TileShape tile;
  const float* packed;
  Rollout rollout;
};

PYACRL_HD void store_pair(float* to, float first, float second) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<float2*>(to) = {first, second};
#else
  to[0] = first, to[1] = second;
#endif
}

template <bool kTf32>
struct TilePass {
  const Block& block;
  const GpuNetwork& network;
  const GpuTower& tower;

  PYACRL_HD float* row(int index) const { return block.shared + index * network.tile.stride; }
  PYACRL_HD float* outputs() const { return row(tower.layers[tower.depth - 1].y); }

  // Padding among the inputs is never written again.
  PYACRL_HD void clear_inputs() const {
    block.each(tower.layers[0].inputs * network.tile.stride, [&](int i) { block.shared[i] = 0; });
  }

  // Encodes observation sample_of(i) into column i; other threads meanwhile call fetch(i).
  template <class SampleOf, class Fetch>
  PYACRL_HD void load_inputs(const void* observations, const SampleOf& sample_of,
                             const Fetch& fetch) const {
    constexpr int kPiece = 8;
    const Encoding& encoding = network.rollout.encoding;
    const int samples = network.tile.samples, features = int(encoding.features());
    block.each(samples * (1 + (features + kPiece - 1) / kPiece), [&](int item) {
      const int piece = item / samples, i = item - piece * samples, begin = (piece - 1) * kPiece;
      if (piece == 0) return fetch(i);
      encoding.encode(observations, sample_of(i), begin, least(begin + kPiece, features),
                      block.shared + i, network.tile.stride);
    });
  }

  template <Activation kKind>
  PYACRL_HD static float activation_of(float x) {
#ifdef __CUDA_ARCH__
    if constexpr (kTf32 && kKind == Activation::tanh) {  // as precise as the products are
      asm("tanh.approx.f32 %0, %0;" : "+f"(x));
      return x;
    } else
#endif
      return activate<kKind>(x);
  }

  template <Activation kKind>
  PYACRL_HD void forward() const {
    for (int l = 0; l < tower.depth; ++l) {
      const GpuLayer& layer = tower.layers[l];
      const float *weights = network.packed + layer.forward, *bias = network.packed + layer.bias;
      const TileShape tile = network.tile;
      float* y = row(layer.y);
      if (l + 1 < tower.depth)
        apply_weights<kTf32, 2, 4>(block, tile, weights, bias, layer.outputs, layer.inputs,
                                   row(layer.x), [&](int m, int n, float a, float b) {
                                     store_pair(y + m * tile.stride + n, activation_of<kKind>(a),
                                                activation_of<kKind>(b));
                                   });
      else
        apply_weights<kTf32, 1, 2>(
            block, tile, weights, bias, layer.outputs, layer.inputs, row(layer.x),
            [&](int m, int n, float a, float b) { store_pair(y + m * tile.stride + n, a, b); });
    }
  }

  // Each layer's gradient replaces its outputs.
  template <Activation kKind>
  PYACRL_HD void backward(float* partial, bool first) const {
    for (int l = tower.depth - 1;; --l) {
      const GpuLayer& layer = tower.layers[l];
      const TileShape tile = network.tile;
      const float* delta = row(layer.y);
      float *x = row(layer.x), *weight_sums = partial + layer.weight_sums,
            *bias_sums = partial + layer.bias_sums;
      if (layer.inputs % 32 == 0 && layer.outputs > 16)
        add_gradient<kTf32, 4>(block, tile, delta, layer.outputs, x, layer.inputs, weight_sums,
                               bias_sums, first);
      else
        add_gradient<kTf32, 1>(block, tile, delta, layer.outputs, x, layer.inputs, weight_sums,
                               bias_sums, first);
      if (l == 0) return;
      apply_weights<kTf32, 2, 4>(
          block, tile, network.packed + layer.backward, nullptr, layer.inputs, layer.back_depth,
          delta, [&](int m, int n, float a, float b) {
            auto* pair = static_cast<float*>(__builtin_assume_aligned(x + m * tile.stride + n, 8));
            store_pair(pair, backpropagate<kKind>(a, pair[0]), backpropagate<kKind>(b, pair[1]));
          });
    }
  }

  PYACRL_HD void forward() const {
    network.activation == Activation::tanh ? forward<Activation::tanh>()
                                           : forward<Activation::relu>();
  }
  PYACRL_HD void backward(float* partial, bool first) const {
    if (network.activation == Activation::tanh)
      backward<Activation::tanh>(partial, first);
    else
      backward<Activation::relu>(partial, first);
  }
};

// Outputs and values for a run of observations, or actions for those of one rollout step.
template <bool kTf32>
struct ForwardKernel {
  GpuNetwork network;
  Forward job;
  Index acting_from;  // the rollout's first sample to act for, or -1
  int first_tower, blocks;

  PYACRL_HD void operator()(const Block& block) const {
    const GpuTower& tower = network.towers[first_tower + block.y];
    const TilePass<kTf32> pass{block, network, tower};
    const int samples = network.tile.samples, stride = network.tile.stride;
    bool is_cleared = false;
    for (Index first = Index(block.x) * samples; first < job.count;
         first += Index(blocks) * samples) {
      const int count = int(least(samples, job.count - first));
      if (job.needed && !block.any(count, [&](int i) { return job.needed[first + i] != 0; }))
        continue;
      if (!is_cleared) pass.clear_inputs();
      is_cleared = true;
      pass.load_inputs(
          job.observations, [&](int i) { return first + least(i, count - 1); }, [](int) {});
      pass.forward();
      block.each(count, [&](int i) {
        const HeadRows& head = tower.head;
        const float* column = pass.outputs() + i;
        if (job.values && head.value >= 0) job.values[first + i] = column[head.value * stride];
        if (head.policy < 0) return;
        const Columns<float> outputs{column + head.policy * stride, stride};
        const int width = network.rollout.policy_outputs();
        for (int j = 0; job.outputs && j < width; ++j)
          job.outputs[(first + i) * width + j] = outputs[j];
        if (acting_from >= 0)
          sample_actions<float>(network.rollout, acting_from + first + i, 1, outputs,
                                {column + (head.log_std < 0 ? 0 : head.log_std) * stride, stride});
      });
    }
  }
};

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
  GpuNetwork network;
  Update update;
  Batch batch;
  Partials partials;

  PYACRL_HD void operator()(const Block& block) const {
    const Rollout& rollout = network.rollout;
    if (is_halted(*rollout.report)) return;
    const GpuTower& tower = network.towers[block.y];
    const TilePass<kTf32> pass{block, network, tower};
    const int samples = network.tile.samples;
    const LossTile tile{pass.outputs(), pass.row(tower.loss_inputs), pass.row(tower.loss_terms),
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
      pass.backward(partial, first == start);
    }
    block.each(kLossTerms, [&](int term) {
      float sum = 0;
      for (int i = 0; i < samples; ++i) sum += tile.terms[term * tile.stride + i];
      partial[term] = sum;
    });
  }
};

}  // namespace pyacrl
