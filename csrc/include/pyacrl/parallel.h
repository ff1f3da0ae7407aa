// `for_each` and `Scratch`: all that differs between running a kernel body on threads and on a GPU.
//
// PYACRL_GRID selects the GPU's way of splitting work. Under nvcc that is a real launch; under a
// host compiler the same grid is walked in a loop, so that it can be tested without a card.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "pyacrl/step_cost.h"

#ifdef PYACRL_GRID
#include "pyacrl/launch.h"
#endif

namespace pyacrl {

#ifdef PYACRL_GRID
inline constexpr bool kOnGrid = true;
#else
inline constexpr bool kOnGrid = false;

// Calls task(index, worker) for each index, on as many threads as `nanoseconds` of work repay.
template <class Task>
void run_tasks(const Executor& executor, Index count, double nanoseconds, const Task& task) {
  constexpr double kWorthAThread = 2500;
  const int threads =
      int(std::min({double(executor.threads), double(count), nanoseconds / kWorthAThread}));
  if (threads < 2) {
    for (Index i = 0; i < count; ++i) task(i, 0);
    return;
  }
  const auto call = [](const void* context, Index i, int worker) {
    (*static_cast<const Task*>(context))(i, worker);
  };
  executor.run_on_pool({count, &task, call}, threads, executor.interrupt);
}

// Calls body(i) for each of `count` independent items that take about `nanoseconds` each.
template <class Body>
void for_each(const Executor& executor, Index count, double nanoseconds, const Body& body) {
  // These bodies stream their data once, so a second core also has to fetch it from the first.
  constexpr double kTaskNanoseconds = 8000;
  const double total = double(count) * nanoseconds;
  Index tasks = std::max<Index>(
      1, least(Index(total / kTaskNanoseconds), least(count, 4 * executor.threads)));
  if (tasks > executor.threads) tasks -= tasks % executor.threads;  // so that all finish together
  run_tasks(executor, tasks, total, [&](Index task, int) {
    const Body local = body;  // keeps captures in registers across the body's stores
    for (Index i = count * task / tasks, end = count * (task + 1) / tasks; i < end; ++i) local(i);
  });
}
#endif

// How many neighbouring columns one item handles: one per GPU thread, a run of vectors on a CPU.
inline constexpr int kSpan = kOnGrid ? 1 : 64;

#ifndef PYACRL_GRID
// Calls body(first, count) for runs of up to kSpan envs, shared out by what they last cost.
template <class Body>
void for_each_span(const Executor& executor, Index envs, StepCost& cost, const Body& body) {
  const Index width = cost.span_width(envs, executor.threads, kSpan);
  for_each(executor, ceil_div(envs, width), double(width) * cost.nanoseconds(), [&](Index span) {
    const int count = int(least(width, envs - span * width));
    if (span == 0)
      cost.time(count, [&] { body(0, count); });
    else
      body(span * width, count);
  });
}
#endif

// Zeroed working memory where the kernels run.
template <class T>
class Scratch {
 public:
  T* data() const { return memory_.get(); }

  // Keeps the memory, contents included, if it is large enough.
  T* reserve([[maybe_unused]] const Executor& executor, Index count) {
    if (count > capacity_) {
      const std::size_t bytes = std::size_t(count) * sizeof(T);
#ifdef __CUDACC__
      memory_.reset(static_cast<T*>(allocate_on_device(executor, bytes)));
#else
      memory_.reset(static_cast<T*>(std::memset(::operator new(bytes, kAlignment), 0, bytes)));
#endif
      capacity_ = count;
    }
    return data();
  }

  T* assign(const Executor& executor, const T* host, Index count) {
    reserve(executor, count);
#ifdef __CUDACC__
    copy_to_device(executor, data(), host, std::size_t(count) * sizeof(T));
#else
    std::copy_n(host, count, data());
#endif
    return data();
  }

 private:
  static constexpr std::align_val_t kAlignment{128};
  struct Free {
    void operator()(T* memory) const {
#ifdef __CUDACC__
      free_on_device(memory);
#else
      ::operator delete(memory, kAlignment);
#endif
    }
  };
  std::unique_ptr<T, Free> memory_;
  Index capacity_ = 0;
};

}  // namespace pyacrl
