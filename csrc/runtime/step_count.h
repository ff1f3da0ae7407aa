// Threads may share one optimiser. Its weights and moments may race; its step count may not.
#pragma once

#include "mlp/mlp.h"

namespace pyacrl {

// Runs work(update) on a private count, then adds the steps that it took to the shared one.
template <class Work>
void count_steps_atomically(const Executor& executor, Update update, const Work& work) {
  if (executor.device >= 0) return work(update);  // a stream orders its own kernels
  double* shared = update.optimizer.steps;
  double seen;
  __atomic_load(shared, &seen, __ATOMIC_RELAXED);
  double own = seen;
  update.optimizer.steps = &own;
  work(update);
  const double taken = own - seen;
  while (!__atomic_compare_exchange(shared, &seen, &own, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
    own = seen + taken;
}

}  // namespace pyacrl
