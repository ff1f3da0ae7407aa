#pragma once

#include "pyacrl/executor.h"

namespace pyacrl {

inline constexpr int kMaxThreads = 256;

// Runs every task once and returns when all are done. Tasks must not throw.
void run_on_pool(const Tasks& tasks, int threads, Interrupt* interrupt);

}  // namespace pyacrl
