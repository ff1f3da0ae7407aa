#pragma once

#include "pyacrl/executor.h"

namespace pyacrl {

// Time-major [steps, envs] arrays. No output may overlap another array.
template <class T>
struct Gae {
  Index steps, envs;
  T gamma, lambda;
  const T *rewards, *values, *last_values;
  const std::uint8_t* terminated;
  const std::uint8_t* truncated;  // null together with final_values
  const T* final_values;
  const T* reward_scale;  // one number, or null for 1
  T *advantages, *returns;
  Index horizon = 0;            // how many TD errors an advantage sums at most; 0 for all
  bool from_the_start = false;  // every step gets the results of its episode's first step
};

template <class T>
void compute_gae(const Executor&, const Gae<T>&);

}  // namespace pyacrl
