#pragma once

#include <utility>

#include "pyacrl/parallel.h"

namespace pyacrl {

// Many float arrays in one zeroed allocation.
class Arena {
 public:
  // Runs `lay_out` twice: to count the floats that it takes, then for real.
  template <class LayOut>
  void carve(const Executor& executor, const LayOut& lay_out) {
    lay_out();
    memory_.reserve(executor, std::exchange(used_, 0));
    lay_out();
  }

  float* take(Index count) {
    float* start = memory_.data() ? memory_.data() + used_ : nullptr;
    used_ += round_up(count, 16);
    return start;
  }

 private:
  Scratch<float> memory_;
  Index used_ = 0;
};

}  // namespace pyacrl
