#include "net/cpu/memory.h"

#include "net/cells.h"

namespace pyacrl {

MemorySpace CpuMemory::make_space(Arena& arena, Index rows) const {
  const auto take = [&](Index count, Index width) {
    return Rows<float>{arena.take(count * padded(width)), padded(width)};
  };
  const Index gates = memory_.gates() * gap_, states = memory_.states() * gap_;
  const Index products = memory_.cell == Cell::gru ? rows : recurrent_.layer ? kTileRows : 0;
  return {take(rows, gates),    take(products, gates),   take(rows, states),
          take(rows, states),   take(kTileRows, states), take(kTileRows, states),
          take(kTileRows, gap_)};
}

void CpuMemory::load_state(const MemorySpace& space, Index sequence, const float* state) const {
  for (int k = 0; k < memory_.states(); ++k)
    std::copy_n(state + memory_.state_column + k * memory_.size, memory_.size,
                space.initial[sequence] + k * gap_);
}

void CpuMemory::store_state(const MemorySpace& space, Index row, float* state) const {
  for (int k = 0; k < memory_.states(); ++k)
    std::copy_n(space.after[row] + k * gap_, memory_.size,
                state + memory_.state_column + k * memory_.size);
}

template <class Kind>
void CpuMemory::forward_with(const MemorySpace& space, Steps steps, const std::uint8_t* starts,
                             Lookahead* lookahead) const {
  const Index count = steps.sequences, gap = gap_, width = memory_.states() * gap;
  for (Index t = steps.first; t < steps.first + steps.count; ++t) {
    const Index row = t * count;
    const Rows<float> previous = t == 0 ? space.initial : space.after.from(row - count);
    const Rows<float> gates = space.gates.from(row), before = space.before.from(row);
    const Rows<float> after = space.after.from(row);
    const Rows<float> products = space.recurrent.from(std::is_same_v<Kind, Gru> ? row : 0);
    for (Index s = 0; s < count; ++s) {
      const Mask<Floats> goes_on(!starts[row + s]);
      for (Index k = 0; k < width; k += kFloats)
        store(before[s] + k, select(goes_on, load<Floats>(previous[s] + k), Floats(0)));
    }
    if (recurrent_.layer)
      recurrent_.layer->forward({before, products, {}, {}, nullptr, lookahead}, count);
    for (Index s = 0; s < count; ++s)
      for (Index k = 0; k < gap; k += kFloats)
        Kind::template forward<Floats, true>(
            {gates[s] + k, products[s] + k, before[s] + k, after[s] + k, nullptr, gap});
  }
}

void CpuMemory::forward(const MemorySpace& space, LayerTile below, Steps steps,
                        const std::uint8_t* starts) const {
  below.y = space.gates.from(steps.first_row());
  input_.layer->forward(below, steps.rows());
  visit_cell(memory_.cell,
             [&]<class Kind>(Kind) { forward_with<Kind>(space, steps, starts, below.lookahead); });
}

template <class Kind>
void CpuMemory::backward_with(const MemorySpace& space, Steps steps, const std::uint8_t* starts,
                              Lookahead* lookahead) const {
  const Index count = steps.sequences, gap = gap_;
  const Rows<float> carry = space.carry;
  for (Index t = steps.first + steps.count; t-- > steps.first;) {
    const Index row = t * count;
    const Rows<float> gates = space.gates.from(row), before = space.before.from(row);
    const Rows<float> after = space.after.from(row);
    const Rows<float> products = std::is_same_v<Kind, Gru> ? space.recurrent.from(row) : gates;
    const Rows<float> above = space.output_gradient.from(row - steps.first_row());
    for (Index s = 0; s < count; ++s)
      for (Index k = 0; k < gap; k += kFloats)
        Kind::backward(
            {gates[s] + k, products[s] + k, before[s] + k, after[s] + k, carry[s] + k, gap},
            load<Floats>(above[s] + k));
    if (recurrent_.layer && t > 0)
      recurrent_.layer->pass_back(products, carry, carry, count, lookahead);
    for (Index s = 0; s < count; ++s)
      if (starts[row + s]) std::fill_n(carry[s], carry.stride, 0.0f);
  }
}

void CpuMemory::backward(const MemorySpace& space, LayerTile below, Steps steps,
                         const std::uint8_t* starts, float* partial, bool first_tile) const {
  visit_cell(memory_.cell,
             [&]<class Kind>(Kind) { backward_with<Kind>(space, steps, starts, below.lookahead); });
  const Index row = steps.first_row();
  below.y = below.y_gradient = space.gates.from(row);
  input_.layer->backward(below, steps.rows(), partial + input_.partial_start, first_tile);
  if (!recurrent_.layer) return;
  const Rows<float> delta = memory_.cell == Cell::gru ? space.recurrent.from(row) : below.y;
  recurrent_.layer->backward({space.before.from(row), delta, {}, delta, nullptr, below.lookahead},
                             steps.rows(), partial + recurrent_.partial_start, first_tile);
}

}  // namespace pyacrl
