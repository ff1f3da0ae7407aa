// What a kernel knows of a network: where each layer lies in a tile, in the packed weights and in a
// block's partial gradient.
#pragma once

#include "net/architecture.h"
#include "net/cuda/products.h"

namespace pyacrl {

struct GpuLinear {
  int inputs, outputs;          // padded with zeros to whole fragments
  int back_depth;               // outputs, padded only to 8
  int x, y;                     // the tile rows of its inputs and outputs
  int forward, backward, bias;  // in the packed weights
  int weight_sums, bias_sums;   // in a block's partial gradient
};

// It norms its linear layer's outputs where they are.
struct GpuNorm {
  int width;            // unpadded; 0 if there is none
  int y, scales;        // tile rows
  int gain, gain_sums;  // the shifts follow the gains, as padded
};

struct GpuLayer : GpuLinear {
  GpuNorm norm;
  int kept;  // the tile rows that its activation's `backward` takes
};

// Its tile rows are those of a Unit, and `gates` is input.y.
struct GpuMemory {
  Cell cell;
  int size, gap, states, state_column;
  GpuLinear input, recurrent;  // `before` is recurrent.x; a minGRU's has no outputs
  int after, carry;
};

struct GpuTower {
  static constexpr int kMaxLayers = 9, kMaxMemories = 4;
  int features, input_rows;     // without and with padding
  const std::int32_t* columns;  // of the observation's features, or null for all
  int depth, memory_count;
  GpuLayer layers[kMaxLayers];
  GpuMemory memories[kMaxMemories];
  HeadRows head;
  int starts, norm_sums;  // tile rows
  int rows;               // of a tile; those after them are free for the caller
};

struct GpuLayout {
  GpuTower towers[2];
  Activation activation;
  int state_size;
  TileShape tile;
  const float* packed;
  Encoding encoding;
};

// Kernels are compiled for each of these. A plain network's leave out the code of all other layers,
// which would cost them registers.
template <bool kIsTf32, bool kIsPlain>
struct Mode {
  static constexpr bool kTf32 = kIsTf32, kPlain = kIsPlain;
};

template <class Visit>
auto visit_mode(const Architecture& architecture, const Visit& visit) {
  if (architecture.is_plain())
    return architecture.tf32 ? visit(Mode<true, true>()) : visit(Mode<false, true>());
  return architecture.tf32 ? visit(Mode<true, false>()) : visit(Mode<false, false>());
}

// A block's tile in shared memory, and the products on it.
template <bool kTf32>
struct Tile {
  const Block& block;
  const GpuLayout& network;

  PYACRL_HD float* row(int index) const { return block.shared + index * network.tile.stride; }

  // Calls body(row, sample) for each sample of that many rows.
  template <class Body>
  PYACRL_HD void each(int rows, const Body& body) const {
    const int samples = network.tile.samples;
    block.each(rows * samples, [&](int i) { body(i / samples, i % samples); });
  }

  // These two call finish(offset from the first row, a value, the next one).
  template <int kMs = 2, int kNs = 4, class Finish>
  PYACRL_HD void apply(const GpuLinear& layer, const Finish& finish) const {
    const TileShape tile = network.tile;
    apply_weights<kTf32, kMs, kNs>(
        block, tile, network.packed + layer.forward, network.packed + layer.bias, layer.outputs,
        layer.inputs, row(layer.x),
        [&](int m, int n, float a, float b) { finish(m * tile.stride + n, a, b); });
  }

  template <class Finish>
  PYACRL_HD void pass_back(const GpuLinear& layer, const Finish& finish) const {
    const TileShape tile = network.tile;
    apply_weights<kTf32, 2, 4>(
        block, tile, network.packed + layer.backward, nullptr, layer.inputs, layer.back_depth,
        row(layer.y), [&](int m, int n, float a, float b) { finish(m * tile.stride + n, a, b); });
  }

  PYACRL_HD void add_to(float* partial, const GpuLinear& layer, bool first) const {
    float *weight_sums = partial + layer.weight_sums, *bias_sums = partial + layer.bias_sums;
    if (layer.inputs % 32 == 0 && layer.outputs > 16)
      add_gradient<kTf32, 4>(block, network.tile, row(layer.y), layer.outputs, row(layer.x),
                             layer.inputs, weight_sums, bias_sums, first);
    else
      add_gradient<kTf32, 1>(block, network.tile, row(layer.y), layer.outputs, row(layer.x),
                             layer.inputs, weight_sums, bias_sums, first);
  }
};

PYACRL_HD void store_pair(float* to, float first, float second) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<float2*>(to) = {first, second};
#else
  to[0] = first, to[1] = second;
#endif
}

}  // namespace pyacrl
