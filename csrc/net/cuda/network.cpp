#include "net/cuda/network.h"

#include <stdexcept>

namespace pyacrl {

constexpr Index kMostRows = 1 << 20;
constexpr const char* kTooWide = "its layers are too wide for this GPU's shared memory";

struct IgnorePolicy {
  PYACRL_HD void operator()(Index, const HeadRows&, const float*, int) const {}
};

GpuNetwork::GpuNetwork(const Executor& executor, const Architecture& architecture)
    : Network(architecture), scales_(executor, architecture) {
  tiling_.layout.activation = architecture.activation;
  tiling_.layout.state_size = architecture.state_size;
  tiling_.layout.encoding = architecture.encoding;
  for (int t = 0; t < tower_count(); ++t) lay_out_tile(executor, t);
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

// Each tile costs a pass over the weights and their partial sums, so wider is better. But
// sequences are few, and only narrow tiles of them keep every part of a card busy.
Tiling GpuNetwork::fit_tile(const Executor& executor, int spare_rows) const {
  Tiling tiling = tiling_;
  const Index rows = std::max(tiling.layout.towers[0].rows, tiling.layout.towers[1].rows);
  for (int samples = architecture().state_size ? 32 : 128; samples > 0; samples -= 32) {
    tiling.layout.tile = {samples, samples + 8};
    const Index bytes = (rows + spare_rows) * tiling.layout.tile.stride * Index(sizeof(float));
    if (bytes > shared_memory_limit(executor)) continue;
    tiling.shared_bytes = int(bytes);
    return tiling;
  }
  throw std::length_error(kTooWide);
}

void GpuNetwork::lay_out_tile(const Executor& executor, int index) {
  const Tower& source = architecture().towers[index];
  GpuTower& tower = tiling_.layout.towers[index];
  tower.depth = int(source.layers.size()), tower.memory_count = int(source.memories.size());
  if (tower.depth > GpuTower::kMaxLayers || tower.memory_count > GpuTower::kMaxMemories)
    throw std::length_error("its GPU kernels take up to 8 hidden layers and 4 recurrent ones");
  tower.head = source.head;
  tower.features = source.features();
  tower.input_rows = int(round_up(tower.features, tower.features > 24 ? 32 : 8));
  if (!source.columns.empty())
    tower.columns = columns_[index].assign(executor, source.columns.data(), tower.features);

  Index rows = 0;
  const auto take = [&](int count) {
    if ((rows += count) > kMostRows) throw std::length_error(kTooWide);
    return int(rows - count);
  };
  const auto linear = [](int inputs, int outputs, int back_depth, int x, int y) {
    return GpuLinear{inputs, outputs, back_depth, x, y, 0, 0, 0, 0, 0};
  };
  int inputs = tower.input_rows, x = take(inputs);
  for (int l = 0; l < tower.memory_count; ++l) {
    const Memory& memory = source.memories[l];
    const int gap = int(round_up(memory.size, 32)), gates = memory.gates() * gap;
    const int states = memory.states() * gap, y = take(gates);
    const int products = memory.cell == Cell::gru ? take(gates) : y, before = take(states);
    tower.memories[l] = {memory.cell,
                         memory.size,
                         gap,
                         memory.states(),
                         memory.state_column,
                         linear(inputs, gates, gates, x, y),
                         linear(gap, memory.recurrent.outputs ? gates : 0, gates, before, products),
                         take(states),
                         take(states)};
    inputs = gap, x = tower.memories[l].after;
  }
  bool has_norm = false;
  for (int l = 0; l < tower.depth; ++l) {
    const bool is_hidden = l + 1 < tower.depth;
    const int width = source.layers[l].outputs, outputs = int(round_up(width, is_hidden ? 32 : 16));
    GpuLayer& layer = tower.layers[l];
    layer = {linear(inputs, outputs, int(round_up(width, 8)), x, take(outputs)), {}, 0};
    inputs = outputs, x = layer.y;
    if (source.layers[l].has_norm()) {
      layer.norm = {width, x = take(outputs), take(1), 0, 0};
      has_norm = true;
    }
    layer.kept = is_hidden && keeps_slope(architecture().activation) ? take(outputs) : x;
  }
  tower.starts = take(tower.memory_count > 0);
  tower.norm_sums = take(has_norm ? kNormRows : 0);
  tower.rows = int(rows);
}

void GpuNetwork::lay_out_weights(int index, std::vector<Slot>& slots) {
  const Tower& source = architecture().towers[index];
  GpuTower& tower = tiling_.layout.towers[index];
  int partial_size = 0;
  bool is_scaled = false;
  const auto take = [](int& used, int count) { return (used += count) - count; };
  const auto add = [&](const Parameter& element, int m, bool is_bias, int partial, int forward,
                       int backward) {
    slots.push_back({element, partial, forward, backward, std::int16_t(is_scaled ? m : -1),
                     std::int8_t(index), is_bias});
  };
  const auto add_linear = [&](GpuLinear& layer, const Layer& from, bool passes_back) {
    layer.forward = take(packed_size_, layer.outputs * layer.inputs);
    layer.backward = take(packed_size_, passes_back ? layer.inputs * layer.back_depth : 0);
    layer.bias = take(packed_size_, int(round_up(layer.outputs, 32)));
    layer.weight_sums = take(partial_size, layer.outputs * layer.inputs);
    layer.bias_sums = take(partial_size, int(round_up(layer.outputs, 32)));
    for (const Piece& piece : from.pieces) {
      for (int i = 0; piece.weight.value && i < piece.rows * from.inputs; ++i) {
        const int m = piece.first_row + i / from.inputs, k = i % from.inputs;
        add(piece.weight.from(i), m, false, layer.weight_sums + m * layer.inputs + k,
            layer.forward + packed_index(m, k, layer.inputs),
            passes_back ? layer.backward + packed_index(k, m, layer.back_depth) : -1);
      }
      for (int i = 0, m = piece.first_row; i < piece.rows; ++i, ++m)
        add(piece.bias.from(i), m, true, layer.bias_sums + m, layer.bias + m, -1);
    }
  };

  for (int l = 0; l < tower.memory_count; ++l) {
    GpuMemory& memory = tower.memories[l];
    add_linear(memory.input, source.memories[l].input_layer(memory.gap), l > 0);
    if (memory.recurrent.outputs)
      add_linear(memory.recurrent, source.memories[l].recurrent_layer(memory.gap), true);
  }
  for (int l = 0; l < tower.depth; ++l) {
    GpuLayer& layer = tower.layers[l];
    is_scaled = scales_.rows() && index == 0 && l + 1 == tower.depth;
    add_linear(layer, source.layers[l], l > 0 || tower.memory_count > 0);
    if (!layer.norm.width) continue;
    const int gain = layer.norm.gain = take(packed_size_, 2 * layer.outputs);
    const int sums = layer.norm.gain_sums = take(partial_size, 2 * layer.outputs);
    const Piece& norm = source.layers[l].norm;
    for (int m = 0; m < norm.rows; ++m) {
      add(norm.weight.from(m), m, false, sums + m, gain + m, -1);
      add(norm.bias.from(m), m, true, sums + layer.outputs + m, gain + layer.outputs + m, -1);
    }
  }
  partial_size_ = std::max(partial_size_, partial_size);
}

std::unique_ptr<Network> Network::make(const Executor& executor, const Architecture& architecture) {
  return std::make_unique<GpuNetwork>(executor, architecture);
}

}  // namespace pyacrl
