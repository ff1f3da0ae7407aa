// A recurrent layer on a CPU. A few sequences go side by side, a row for each step of each. Only
// the recurrent product waits for the step before; all others take a whole tile of steps.
#pragma once

#include "net/cpu/linear.h"

namespace pyacrl {

// A tile's steps. Step t of sequence s is in row t * sequences + s.
struct Steps {
  Index sequences, first, count;

  Index first_row() const { return first * sequences; }
  Index rows() const { return count * sequences; }
};

// One thread's memory for one layer.
struct MemorySpace {
  Rows<float> gates, recurrent, before, after;  // for every row, as in a Unit
  Rows<float> initial, carry;                   // for each sequence
  Rows<float> output_gradient;                  // for a tile
};

class CpuMemory {
 public:
  // A linear map, and where its sums begin in a partial gradient.
  struct Map {
    const LinearLayer* layer;  // null for a minGRU's recurrent one
    Index partial_start;
  };

  static int gate_stride(const Memory& memory) { return int(round_up(memory.size, kFloats)); }

  CpuMemory(const Memory& memory, Map input, Map recurrent)
      : memory_(memory), gap_(gate_stride(memory)), input_(input), recurrent_(recurrent) {}

  MemorySpace make_space(Arena&, Index rows) const;
  // From and to one row of the whole network's state.
  void load_state(const MemorySpace&, Index sequence, const float* state) const;
  void store_state(const MemorySpace&, Index row, float* state) const;

  // `below` has the tile's inputs, and any room for their gradient. `starts` has a flag a row.
  void forward(const MemorySpace&, LayerTile below, Steps, const std::uint8_t* starts) const;
  // Tiles go from the last to the first, and the last begins with `clear_carry`.
  void backward(const MemorySpace&, LayerTile below, Steps, const std::uint8_t* starts,
                float* partial, bool first_tile) const;
  void clear_carry(const MemorySpace& space, Index sequences) const {
    std::fill_n(space.carry.data, sequences * space.carry.stride, 0.0f);
  }

 private:
  template <class Kind>
  void forward_with(const MemorySpace&, Steps, const std::uint8_t* starts, Lookahead*) const;
  template <class Kind>
  void backward_with(const MemorySpace&, Steps, const std::uint8_t* starts, Lookahead*) const;

  Memory memory_;
  Index gap_;
  Map input_, recurrent_;
};

}  // namespace pyacrl
