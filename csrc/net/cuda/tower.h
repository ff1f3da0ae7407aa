// One tower on a GPU. A block takes a tile of samples through every layer and back inside shared
// memory, so only the samples themselves are read from the card's main memory.
#pragma once

#include "net/activation.h"
#include "net/cuda/products.h"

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
  int rows;  // of a tile; those after them are free for the caller
};

// What a kernel knows of a network.
struct GpuLayout {
  GpuTower towers[2];
  Activation activation;
  TileShape tile;
  const float* packed;
  Encoding encoding;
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
  const GpuLayout& network;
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
    const Encoding& encoding = network.encoding;
    const int samples = network.tile.samples, features = int(encoding.features());
    block.each(samples * (1 + (features + kPiece - 1) / kPiece), [&](int item) {
      const int piece = item / samples, i = item - piece * samples, begin = (piece - 1) * kPiece;
      if (piece == 0) return fetch(i);
      encoding.encode(observations, sample_of(i), begin, least(begin + kPiece, features),
                      block.shared + i, network.tile.stride);
    });
  }

  template <class Kind>
  PYACRL_HD void forward_with() const {
    for (int l = 0; l < tower.depth; ++l) {
      const GpuLayer& layer = tower.layers[l];
      const float *weights = network.packed + layer.forward, *bias = network.packed + layer.bias;
      const TileShape tile = network.tile;
      float* y = row(layer.y);
      if (l + 1 < tower.depth)
        apply_weights<kTf32, 2, 4>(block, tile, weights, bias, layer.outputs, layer.inputs,
                                   row(layer.x), [&](int m, int n, float a, float b) {
                                     store_pair(y + m * tile.stride + n,
                                                Kind::template forward<kTf32>(a),
                                                Kind::template forward<kTf32>(b));
                                   });
      else
        apply_weights<kTf32, 1, 2>(
            block, tile, weights, bias, layer.outputs, layer.inputs, row(layer.x),
            [&](int m, int n, float a, float b) { store_pair(y + m * tile.stride + n, a, b); });
    }
  }

  // Each layer's gradient replaces its outputs.
  template <class Kind>
  PYACRL_HD void backward_with(float* partial, bool first) const {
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
            store_pair(pair, Kind::backward(a, pair[0]), Kind::backward(b, pair[1]));
          });
    }
  }

  PYACRL_HD void forward() const {
    visit_activation(network.activation, [&](auto kind) { forward_with<decltype(kind)>(); });
  }
  PYACRL_HD void backward(float* partial, bool first) const {
    visit_activation(network.activation,
                     [&](auto kind) { backward_with<decltype(kind)>(partial, first); });
  }
};

}  // namespace pyacrl
