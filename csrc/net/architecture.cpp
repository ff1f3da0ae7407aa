#include "net/architecture.h"

#include <stdexcept>

namespace pyacrl {
namespace {

constexpr Index kMaxWidth = 1 << 24;

void expect(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Appends the part's rows to the layer, and returns the first of them, or -1 if it has none.
int append(Layer& layer, const Linear& part) {
  if (part.outputs == 0) return -1;
  expect(part.outputs < kMaxWidth, "a layer must have under 2^24 outputs");
  layer.pieces.push_back({layer.outputs, int(part.outputs), part.weight, part.bias});
  layer.outputs += int(part.outputs);
  return layer.pieces.back().first_row;
}

Layer spread_gates(const Linear& part, int inputs, int size, int stride) {
  Layer layer{inputs, 0, {}};
  for (Index row = 0; row < part.outputs; row += size, layer.outputs += stride)
    layer.pieces.push_back(
        {layer.outputs, size, part.weight.from(row * inputs), part.bias.from(row)});
  return layer;
}

bool is_trainable(const Parameter& weight, const Parameter& bias) {
  return (!weight.value || weight.is_trainable()) && (!bias.value || bias.is_trainable());
}

}  // namespace

int gates_of(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 2; }

Layer Memory::input_layer(int stride) const { return spread_gates(input, inputs, size, stride); }

Layer Memory::recurrent_layer(int stride) const {
  return spread_gates(recurrent, size, size, stride);
}

void Architecture::add_tower(const TowerParts& parts) {
  expect(encoding.features() < kMaxWidth, "observations must have under 2^24 features");
  expect(parts.policy.outputs > 0 || parts.value.outputs > 0, "a tower needs a head");
  expect(parts.value.outputs <= 1, "a value head has one output");
  expect(parts.log_std.outputs <= parts.policy.outputs,
         "log_std needs an output of the policy for each element");
  expect(towers.empty() || (critic() < 0 && parts.policy.outputs == 0),
         "a second tower must have the value head, and the first the policy head");

  for (const std::int32_t column : parts.columns)
    expect(column >= 0 && column < encoding.features(), "a column is outside the observation");

  Tower tower{parts.columns, {}, {}, {}};
  Layer layer{
      int(parts.columns.empty() ? encoding.features() : Index(parts.columns.size())), 0, {}};
  for (Memory memory : parts.memories) {
    const Index rows = memory.input.outputs, gates = gates_of(memory.cell);
    expect(rows < kMaxWidth && rows % gates == 0 &&
               memory.recurrent.outputs == (memory.cell == Cell::mingru ? 0 : rows),
           "a memory's weights do not fit its kind of cell");
    memory.inputs = layer.inputs;
    memory.size = layer.inputs = int(rows / gates);
    memory.state_column = state_size;
    state_size += memory.states() * memory.size;
    tower.memories.push_back(memory);
  }
  for (const Linear& hidden : parts.hidden) {
    append(layer, hidden);
    if (hidden.gain.value) layer.norm = {0, layer.outputs, hidden.gain, hidden.shift};
    tower.layers.push_back(layer);
    layer = {layer.outputs, 0, {}};
  }
  tower.head.policy = append(layer, parts.policy);
  tower.head.value = append(layer, parts.value);
  tower.head.log_std = append(layer, parts.log_std);
  tower.head.policy_outputs = int(parts.policy.outputs);
  tower.head.means = int(parts.log_std.outputs);
  tower.layers.push_back(layer);
  towers.push_back(tower);
}

int Architecture::critic() const {
  return !towers.empty() && towers.back().head.value >= 0 ? int(towers.size()) - 1 : -1;
}

bool Architecture::is_trainable() const {
  bool all = true;
  const auto check = [&](const auto& part) { all &= pyacrl::is_trainable(part.weight, part.bias); };
  for (const Tower& tower : towers) {
    for (const Memory& memory : tower.memories) check(memory.input), check(memory.recurrent);
    for (const Layer& layer : tower.layers) {
      for (const Piece& piece : layer.pieces) check(piece);
      check(layer.norm);
    }
  }
  return all;
}

bool Architecture::is_plain() const {
  bool all = state_size == 0 && (activation == Activation::tanh || activation == Activation::relu);
  for (const Tower& tower : towers) {
    all &= tower.columns.empty();
    for (const Layer& layer : tower.layers) all &= !layer.has_norm();
  }
  return all;
}

}  // namespace pyacrl
