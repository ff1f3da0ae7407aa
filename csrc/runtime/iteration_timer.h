// Runs the calls of a training loop on as many threads as a ThreadChooser finds fastest. Weights
// that one call leaves in another core's cache slow the next call, so whole iterations are timed.
#pragma once

#include <algorithm>

#include "runtime/thread_chooser.h"
#include "runtime/thread_pool.h"

namespace pyacrl {

class IterationTimer {
 public:
  // Runs call(executor), which returns how much work it did.
  template <class Call>
  void run(Executor executor, const Call& call) {
    if (executor.threads == 1) return void(call(executor));
    executor.threads = chooser_.threads(executor.threads);
    const Clock::time_point start = Clock::now();
    // The caller's own code counts for as long as idle threads spin beside it.
    time_ += std::min<Clock::duration>(start - last_end_, kSpinTime);
    work_ += call(executor);
    last_end_ = Clock::now();
    time_ += last_end_ - start;
  }

  void end_iteration(const Executor& executor) {
    chooser_.record(executor.threads, std::chrono::duration<double>(time_).count(), work_);
    time_ = {}, work_ = 0;
  }

 private:
  using Clock = std::chrono::steady_clock;

  ThreadChooser chooser_;
  Clock::time_point last_end_;
  Clock::duration time_{};
  double work_ = 0;
};

}  // namespace pyacrl
