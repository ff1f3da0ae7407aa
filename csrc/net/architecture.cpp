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

}  // namespace

void Architecture::add_tower(const TowerParts& parts) {
  expect(encoding.features() < kMaxWidth, "observations must have under 2^24 features");
  expect(parts.policy.outputs > 0 || parts.value.outputs > 0, "a tower needs a head");
  expect(parts.value.outputs <= 1, "a value head has one output");
  expect(parts.log_std.outputs == 0 || parts.log_std.outputs == parts.policy.outputs,
         "log_std needs one element for each output of the policy");
  expect(towers.empty() || (critic() < 0 && parts.policy.outputs == 0),
         "a second tower must have the value head, and the first the policy head");

  Tower tower;
  Layer layer{int(encoding.features()), 0, {}};
  for (const Linear& hidden : parts.hidden) {
    append(layer, hidden);
    tower.layers.push_back(layer);
    layer = {layer.outputs, 0, {}};
  }
  tower.head.policy = append(layer, parts.policy);
  tower.head.value = append(layer, parts.value);
  tower.head.log_std = append(layer, parts.log_std);
  tower.head.policy_outputs = int(parts.policy.outputs);
  tower.layers.push_back(layer);
  towers.push_back(tower);
}

int Architecture::critic() const {
  return !towers.empty() && towers.back().head.value >= 0 ? int(towers.size()) - 1 : -1;
}

bool Architecture::is_trainable() const {
  for (const Tower& tower : towers)
    for (const Layer& layer : tower.layers)
      for (const Piece& piece : layer.pieces)
        if (!piece.bias.is_trainable() || (piece.weight.value && !piece.weight.is_trainable()))
          return false;
  return true;
}

}  // namespace pyacrl
