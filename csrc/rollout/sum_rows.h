#pragma once

#include "pyacrl/parallel.h"

namespace pyacrl {

// Adds the rows of a [rows, width] table into row 0, in an order that its shape alone decides.
inline void sum_rows(const Executor& executor, double* table, Index rows, Index width) {
  constexpr Index kFanIn = 32;
  for (Index gap = 1; gap < rows; gap *= kFanIn) {
    const Index groups = ceil_div(rows, gap * kFanIn);
    for_each(executor, groups * width, kFanIn, [=] PYACRL_KERNEL(Index i) {
      const Index first = i / width * gap * kFanIn, column = i % width;
      double total = 0;
      PYACRL_UNROLL
      for (Index k = 0; k < kFanIn; ++k) {
        const Index row = first + k * gap;
        total += row < rows ? table[row * width + column] : 0;
      }
      table[first * width + column] = total;
    });
  }
}

// The items of [0, count) that belong to one of `parts`: neighbours on a CPU, where a thread likes
// to stream, and every parts-th on a GPU, where neighbouring threads like to read together.
struct Part {
  Index begin, end, stride;

  PYACRL_HD Part(Index count, Index part, Index parts)
      : begin(kOnGrid ? part : count * part / parts),
        end(kOnGrid ? count : count * (part + 1) / parts),
        stride(kOnGrid ? parts : 1) {}
};

}  // namespace pyacrl
