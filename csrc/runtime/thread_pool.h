#pragma once

#include "pyacrl/executor.h"

namespace pyacrl {

inline constexpr int kMaxThreads = 256;
// How long an idle worker stays awake: through the Python code between two native calls.
inline constexpr std::chrono::microseconds kSpinTime{200};

// The fewest threads whose longest share of equal tasks is as short as with `threads`.
constexpr int useful_threads(Index tasks, int threads) {
  return int(ceil_div(tasks, ceil_div(tasks, threads)));
}

// The most threads that calls from this one may use, for a caller that shares out the cores itself.
inline thread_local int thread_limit = kMaxThreads;

// Runs one task or more, each once, and returns when all are done. Tasks must not throw.
void run_on_pool(const Tasks& tasks, int threads, Interrupt* interrupt);

}  // namespace pyacrl
