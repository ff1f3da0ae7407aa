// What one step of one env is measured to take, which decides how envs are shared among threads.
#pragma once

#include <algorithm>

#include "pyacrl/executor.h"

namespace pyacrl {

// Any thread may use it. No result depends on it, so a measurement lost to a race does no harm.
class StepCost {
 public:
  explicit StepCost(double guess) : last_(guess), before_(guess) {}

  // The lesser of two, since a thread that lost its core makes any env look slow.
  double nanoseconds() const { return std::max(std::min(last_.load(), before_.load()), 0.1); }

  template <class Work>
  void time(Index steps, const Work& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    before_.store(last_.load(), std::memory_order_relaxed);
    last_.store(taken.count() / double(steps), std::memory_order_relaxed);
  }

  // How many neighbouring envs make a task: `widest`, or for slow envs, an even share of them.
  Index span_width(Index envs, int threads, Index widest) const {
    constexpr double kLeastTaskNanoseconds = 2000;
    const Index enough = 1 + Index(kLeastTaskNanoseconds / nanoseconds());
    const Index even = ceil_div(envs, round_up(ceil_div(envs, widest), threads));
    return least(widest, std::max(even, enough > 8 ? round_up(enough, 16) : enough));
  }

 private:
  std::atomic<double> last_, before_;
};

}  // namespace pyacrl
