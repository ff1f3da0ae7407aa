// Threads may share one optimiser. Its weights and moments may race; its step count may not.
#pragma once

#include "learn/settings.h"

namespace pyacrl {

// Counts steps privately while it lives, then adds those that were taken to the shared count.
class PrivateStepCount {
 public:
  PrivateStepCount(const Executor& executor, const OptimizerSettings& shared) : optimizer_(shared) {
    if (executor.device >= 0) return;  // a stream orders its own kernels
    shared_ = shared.steps;
    __atomic_load(shared_, &seen_, __ATOMIC_RELAXED);
    own_ = seen_;
    optimizer_.steps = &own_;
  }
  PrivateStepCount(const PrivateStepCount&) = delete;

  ~PrivateStepCount() {
    const double taken = own_ - seen_;
    while (shared_ && !__atomic_compare_exchange(shared_, &seen_, &own_, true, __ATOMIC_RELAXED,
                                                 __ATOMIC_RELAXED))
      own_ = seen_ + taken;
  }

  const OptimizerSettings& optimizer() const { return optimizer_; }

 private:
  OptimizerSettings optimizer_;
  double* shared_ = nullptr;
  double seen_ = 0, own_ = 0;
};

}  // namespace pyacrl
