// One tower on a GPU. A block takes a tile of samples through every layer and back inside shared
// memory, so only the samples themselves are read from the card's main memory.
#pragma once

#include "net/cuda/memory.h"
#include "net/cuda/norm.h"

namespace pyacrl {

template <class Mode>
struct TilePass {
  static constexpr bool kTf32 = Mode::kTf32, kPlain = Mode::kPlain;

  const Block& block;
  const GpuLayout& network;
  const GpuTower& tower;

  PYACRL_HD Tile<kTf32> tile() const { return {block, network}; }
  PYACRL_HD MemoryPass<kTf32> memories() const { return {tile(), tower}; }
  PYACRL_HD float* row(int index) const { return tile().row(index); }
  PYACRL_HD float* outputs() const { return row(tower.layers[tower.depth - 1].y); }

  // Padding among the inputs is never written again.
  PYACRL_HD void clear_inputs() const {
    block.each(tower.input_rows * network.tile.stride, [&](int i) { block.shared[i] = 0; });
  }

  // Encodes observation sample_of(i) into column i; other threads meanwhile call fetch(i).
  template <class SampleOf, class Fetch>
  PYACRL_HD void load_inputs(const void* observations, const SampleOf& sample_of,
                             const Fetch& fetch) const {
    constexpr int kPiece = 8;
    const Encoding& encoding = network.encoding;
    const int samples = network.tile.samples, features = tower.features;
    block.each(samples * (1 + (features + kPiece - 1) / kPiece), [&](int item) {
      const int piece = item / samples, i = item - piece * samples, begin = (piece - 1) * kPiece;
      if (piece == 0) return fetch(i);
      const Index end = least(begin + kPiece, features), stride = network.tile.stride;
      if (!kPlain && tower.columns)
        encoding.encode_columns(observations, sample_of(i), tower.columns, begin, end,
                                block.shared + i, stride);
      else
        encoding.encode(observations, sample_of(i), begin, end, block.shared + i, stride);
    });
  }

  // Through the layers after any memories.
  PYACRL_HD void forward() const {
    if constexpr (!kPlain)
      forward_with<void>();
    else if (network.activation == Activation::tanh)
      forward_with<Tanh>();
    else
      forward_with<Relu>();
  }

  // Each layer's gradient replaces its outputs, and so does the last memory's.
  PYACRL_HD void backward(float* partial, bool first) const {
    if constexpr (!kPlain)
      backward_with<void>(partial, first);
    else if (network.activation == Activation::tanh)
      backward_with<Tanh>(partial, first);
    else
      backward_with<Relu>(partial, first);
  }

  // A plain network's loops are compiled for its one Kind. Others choose as they go.
  template <class Kind>
  PYACRL_HD void forward_with() const {
    for (int l = 0; l + 1 < tower.depth; ++l) {
      const GpuLayer& layer = tower.layers[l];
      float* y = row(layer.y);
      if constexpr (kPlain) {
        tile().apply(layer, [&](int at, float a, float b) {
          store_pair(y + at, Kind::template forward<kTf32>(a), Kind::template forward<kTf32>(b));
        });
      } else {
        const Activation activation = layer.norm.width ? Activation::none : network.activation;
        float* kept = row(layer.kept);
        tile().apply(layer, [&](int at, float a, float b) {
          visit_activation(activation, [&](auto kind) {
            activate<decltype(kind), kTf32>(a, y + at, kept + at);
            activate<decltype(kind), kTf32>(b, y + at + 1, kept + at + 1);
          });
        });
        if (layer.norm.width) NormPass<kTf32>{tile(), tower, layer}.forward();
      }
    }
    float* y = outputs();
    tile().template apply<1, 2>(tower.layers[tower.depth - 1],
                                [&](int at, float a, float b) { store_pair(y + at, a, b); });
  }

  template <class Kind>
  PYACRL_HD void backward_with(float* partial, bool first) const {
    for (int l = tower.depth - 1; l >= 0; --l) {
      const GpuLayer& layer = tower.layers[l];
      if constexpr (!kPlain)
        if (layer.norm.width) NormPass<kTf32>{tile(), tower, layer}.backward(partial, first);
      tile().add_to(partial, layer, first);
      if (l == 0 && (kPlain || tower.memory_count == 0)) return;
      float* x = row(layer.x);
      if constexpr (kPlain) {
        tile().pass_back(layer, [&](int at, float a, float b) {
          auto* pair = static_cast<float*>(__builtin_assume_aligned(x + at, 8));
          store_pair(pair, Kind::backward(a, pair[0]), Kind::backward(b, pair[1]));
        });
      } else {
        const Activation activation = l > 0 ? network.activation : Activation::none;
        const float* kept = l > 0 ? row(tower.layers[l - 1].kept) : x;
        tile().pass_back(layer, [&](int at, float a, float b) {
          visit_activation(activation, [&](auto kind) {
            store_pair(x + at, kind.backward(a, kept[at]), kind.backward(b, kept[at + 1]));
          });
        });
      }
    }
  }
};

}  // namespace pyacrl
