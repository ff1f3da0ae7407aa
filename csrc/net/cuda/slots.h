// Where each of a module's weights lies in the kernels' layouts.
#pragma once

#include "net/action_scaling.h"

namespace pyacrl {

// One weight or bias.
struct Slot {
  Parameter parameter;
  int partial, forward, backward;  // backward is -1 if it is not needed there
  std::int16_t scaled_row;         // its RowScale, or -1
  std::int8_t tower;
  bool is_bias;
};

struct Slots {
  const Slot* slots;
  int count;
  float* packed;
  const RowScale* scales;

  PYACRL_HD void pack(const Slot& slot, float value) const {
    if (slot.scaled_row >= 0) {
      const RowScale scale = scales[slot.scaled_row];
      value = slot.is_bias ? scale.bias(value) : scale.weight(value);
    }
    packed[slot.forward] = value;
    if (slot.backward >= 0) packed[slot.backward] = value;
  }

  PYACRL_HD float gradient(const Slot& slot, float of_packed) const {
    return slot.scaled_row >= 0 ? scales[slot.scaled_row].gradient(of_packed) : of_packed;
  }
};

}  // namespace pyacrl
