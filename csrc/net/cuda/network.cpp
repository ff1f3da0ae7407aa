#include "net/cuda/network.h"

#include <stdexcept>

namespace pyacrl {

struct IgnorePolicy {
  PYACRL_HD void operator()(Index, const HeadRows&, const float*, int) const {}
};

GpuNetwork::GpuNetwork(const Executor& executor, const Architecture& architecture)
    : Network(architecture), scales_(executor, architecture) {
  tiling_.layout.activation = architecture.activation;
  tiling_.layout.encoding = architecture.encoding;
  for (int t = 0; t < tower_count(); ++t) lay_out_tile(t);
  tiling_ = fit_tile(executor, 0);  // first, since it bounds the sizes below

  std::vector<Slot> slots;
  for (int t = 0; t < tower_count(); ++t) lay_out_weights(t, slots);
  const int count = int(slots.size());
  slots_ = {slot_memory_.assign(executor, slots.data(), count), count,
            packed_.reserve(executor, packed_size_), scales_.rows()};
  tiling_.layout.packed = slots_.packed;
}

void GpuNetwork::refresh(const Executor& executor) {
  scales_.refresh(executor);
  const Slots weights = slots_;
  for_each(executor, weights.count, 0, [=] PYACRL_KERNEL(Index i) {
    weights.pack(weights.slots[i], *weights.slots[i].parameter.value);
  });
}

void GpuNetwork::forward(const Executor& executor, const Forward& job) {
  run(executor, job, job.outputs != nullptr, IgnorePolicy());
}

// Each tile costs a pass over the weights and their partial sums, so wider is better.
Tiling GpuNetwork::fit_tile(const Executor& executor, int spare_rows) const {
  Tiling tiling = tiling_;
  const Index rows = std::max(tiling.layout.towers[0].rows, tiling.layout.towers[1].rows);
  for (int samples = 128; samples > 0; samples -= 32) {
    tiling.layout.tile = {samples, samples + 8};
    const Index bytes = (rows + spare_rows) * tiling.layout.tile.stride * Index(sizeof(float));
    if (bytes > shared_memory_limit(executor)) continue;
    tiling.shared_bytes = int(bytes);
    return tiling;
  }
  throw std::length_error("its layers are too wide for this GPU's shared memory");
}

void GpuNetwork::lay_out_tile(int index) {
  const Tower& source = architecture().towers[index];
  GpuTower& tower = tiling_.layout.towers[index];
  tower.depth = int(source.layers.size());
  tower.head = source.head;
  if (tower.depth > GpuTower::kMaxLayers)
    throw std::length_error("its GPU kernels take up to 8 hidden layers");
  const int features = source.layers[0].inputs;
  int inputs = int(round_up(features, features > 24 ? 32 : 8)), row = 0;
  for (int l = 0; l < tower.depth; ++l) {
    const int real_outputs = source.layers[l].outputs;
    const int outputs = int(round_up(real_outputs, l + 1 < tower.depth ? 32 : 16));
    tower.layers[l] = {inputs, outputs, int(round_up(real_outputs, 8)), row, row + inputs, 0, 0, 0,
                       0,      0};
    row += inputs;
    inputs = outputs;
  }
  tower.rows = row + inputs;
}

void GpuNetwork::lay_out_weights(int index, std::vector<Slot>& slots) {
  GpuTower& tower = tiling_.layout.towers[index];
  int partial_size = 0;
  const auto take = [](int& used, int count) { return (used += count) - count; };
  for (int l = 0; l < tower.depth; ++l) {
    GpuLayer& layer = tower.layers[l];
    layer.forward = take(packed_size_, layer.outputs * layer.inputs);
    layer.backward = take(packed_size_, l > 0 ? layer.inputs * layer.back_depth : 0);
    layer.bias = take(packed_size_, int(round_up(layer.outputs, 32)));
    layer.weight_sums = take(partial_size, layer.outputs * layer.inputs);
    layer.bias_sums = take(partial_size, int(round_up(layer.outputs, 32)));

    const Layer& source = architecture().towers[index].layers[l];
    const bool is_scaled = scales_.rows() && index == 0 && l + 1 == tower.depth;
    const auto add = [&](const Parameter& element, int m, bool is_bias, int partial, int forward,
                         int backward) {
      slots.push_back({element, partial, forward, backward, std::int16_t(is_scaled ? m : -1),
                       std::int8_t(index), is_bias});
    };
    for (const Piece& piece : source.pieces) {
      for (int i = 0; piece.weight.value && i < piece.rows * source.inputs; ++i) {
        const int m = piece.first_row + i / source.inputs, k = i % source.inputs;
        add(piece.weight.from(i), m, false, layer.weight_sums + m * layer.inputs + k,
            layer.forward + packed_index(m, k, layer.inputs),
            l > 0 ? layer.backward + packed_index(k, m, layer.back_depth) : -1);
      }
      for (int i = 0, m = piece.first_row; i < piece.rows; ++i, ++m)
        add(piece.bias.from(i), m, true, layer.bias_sums + m, layer.bias + m, -1);
    }
  }
  partial_size_ = std::max(partial_size_, partial_size);
}

std::unique_ptr<Network> Network::make(const Executor& executor, const Architecture& architecture) {
  return std::make_unique<GpuNetwork>(executor, architecture);
}

}  // namespace pyacrl
