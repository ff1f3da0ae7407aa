// A tower's recurrent layers on a GPU. A tile holds one step of as many sequences as it has
// columns, and between steps their state stays in the `after` rows.
#pragma once

#include "net/cells.h"
#include "net/cuda/layout.h"

namespace pyacrl {

template <bool kTf32>
struct MemoryPass {
  const Tile<kTf32> tile;
  const GpuTower& tower;

  // One for each column: whether its episode starts at this step.
  PYACRL_HD float* starts() const { return tile.row(tower.starts); }

  // Calls body(its place in the tile, its column in the network's state or -1 for padding, sample).
  template <class Body>
  PYACRL_HD void each_state(const Body& body) const {
    for (int m = 0; m < tower.memory_count; ++m) {
      const GpuMemory& memory = tower.memories[m];
      tile.each(memory.states * memory.gap, [&](int row, int n) {
        const int part = row / memory.gap, unit = row - part * memory.gap;
        body(tile.row(memory.after + row)[n],
             unit < memory.size ? memory.state_column + part * memory.size + unit : -1, n);
      });
    }
  }

  // From row row_of(sample) of a [rows, state size] array.
  template <class RowOf>
  PYACRL_HD void load_state(const float* states, const RowOf& row_of) const {
    each_state([&](float& value, int column, int n) {
      value = column < 0 ? 0 : states[row_of(n) * tile.network.state_size + column];
    });
  }

  PYACRL_HD Unit unit(const GpuMemory& memory, int m, int n) const {
    return {tile.row(memory.input.y + m) + n,     tile.row(memory.recurrent.y + m) + n,
            tile.row(memory.recurrent.x + m) + n, tile.row(memory.after + m) + n,
            tile.row(memory.carry + m) + n,       memory.gap * tile.network.tile.stride};
  }

  PYACRL_HD void forward() const {
    for (int l = 0; l < tower.memory_count; ++l) {
      const GpuMemory& memory = tower.memories[l];
      tile.each(memory.states * memory.gap, [&](int m, int n) {
        tile.row(memory.recurrent.x + m)[n] = starts()[n] != 0 ? 0 : tile.row(memory.after + m)[n];
      });
      for (int map = 0; map < (memory.recurrent.outputs ? 2 : 1); ++map) {
        const GpuLinear& linear = map ? memory.recurrent : memory.input;
        float* y = tile.row(linear.y);
        const bool adds = map && linear.y == memory.input.y;  // as an LSTM's does
        tile.apply(linear, [&](int at, float a, float b) {
          store_pair(y + at, adds ? y[at] + a : a, adds ? y[at + 1] + b : b);
        });
      }
      tile.each(memory.gap, [&](int m, int n) {
        visit_cell(memory.cell, [&](auto kind) {
          decltype(kind)::template forward<float, false>(unit(memory, m, n));
        });
      });
    }
  }

  PYACRL_HD void clear_carry() const {
    for (int l = 0; l < tower.memory_count; ++l) {
      const GpuMemory& memory = tower.memories[l];
      tile.each(memory.states * memory.gap,
                [&](int m, int n) { tile.row(memory.carry + m)[n] = 0; });
    }
  }

  // One step back. The gradient of the last memory's outputs is in their place.
  PYACRL_HD void backward(float* partial, bool first) const {
    for (int l = tower.memory_count - 1; l >= 0; --l) {
      const GpuMemory& memory = tower.memories[l];
      tile.each(memory.gap, [&](int m, int n) {
        const Unit own = unit(memory, m, n);
        visit_cell(memory.cell, [&](auto kind) { decltype(kind)::backward(own, *own.after); });
      });
      for (int map = 0; map < (memory.recurrent.outputs ? 2 : 1); ++map) {
        const GpuLinear& linear = map ? memory.recurrent : memory.input;
        tile.add_to(partial, linear, first);
        if (!map && l == 0) continue;
        float* to = tile.row(map ? memory.carry : linear.x);
        tile.pass_back(linear, [&](int at, float a, float b) {
          store_pair(to + at, map ? to[at] + a : a, map ? to[at + 1] + b : b);
        });
      }
      tile.each(memory.states * memory.gap, [&](int m, int n) {
        if (starts()[n] != 0) tile.row(memory.carry + m)[n] = 0;
      });
    }
  }
};

}  // namespace pyacrl
