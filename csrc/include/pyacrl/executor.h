// Where a native call runs, and how it reports bad data. The same for every back end.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#ifdef __CUDACC__
#define PYACRL_HD __host__ __device__ __forceinline__
#define PYACRL_KERNEL __device__
#elif defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define PYACRL_HD inline  // instrumenting the fully inlined kernels takes many minutes
#define PYACRL_KERNEL
#else
#define PYACRL_HD inline __attribute__((always_inline))
#define PYACRL_KERNEL
#endif

#ifdef __CUDA_ARCH__
#define PYACRL_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define PYACRL_UNROLL
#else
#define PYACRL_UNROLL _Pragma("GCC unroll 16")
#endif

namespace pyacrl {

using Index = std::int64_t;

PYACRL_HD constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
PYACRL_HD constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
PYACRL_HD constexpr Index least(Index a, Index b) { return a < b ? a : b; }

// Lets long calls notice Ctrl-C. Any thread may ask; only the calling thread polls.
class Interrupt {
 public:
  explicit Interrupt(bool (*poll)()) : poll_(poll) {}

  bool requested() {
    if (std::this_thread::get_id() == owner_ && !raised() && Clock::now() > next_poll_) {
      raised_.store(poll_(), std::memory_order_relaxed);
      next_poll_ = Clock::now() + kPeriod;
    }
    return raised();
  }
  bool raised() const { return raised_.load(std::memory_order_relaxed); }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPeriod{50};
  bool (*poll_)();
  std::thread::id owner_ = std::this_thread::get_id();
  Clock::time_point next_poll_ = Clock::now() + kPeriod;
  std::atomic<bool> raised_{false};
};

// A borrowed callable. `worker` is below the thread count and unique among running tasks.
struct Tasks {
  Index count;
  const void* context;
  void (*run)(const void* context, Index task, int worker);
};

struct Executor {
  int threads = 1;
  void (*run_on_pool)(const Tasks&, int threads, Interrupt*) = nullptr;
  Interrupt* interrupt = nullptr;
  int device = -1;  // CUDA ordinal, or -1 for host memory
  void* stream = nullptr;

  bool interrupted() const { return interrupt && interrupt->requested(); }
};

// Kernels cannot throw, so they leave the earliest bad sample in one double, as
// sample * kFaultCauses + cause. Infinity means no fault. Later kernels hold still while it is set.
#define PYACRL_FAULTS(X) \
  X(observation)         \
  X(action) X(log_prob) X(value) X(reward) X(final_value) X(last_value) X(gradient) X(needs_reset)

enum class Fault {
#define PYACRL_ENUMERATOR(name) name,
  PYACRL_FAULTS(PYACRL_ENUMERATOR)
};
inline constexpr int kFaultCauses = 16;

PYACRL_HD bool has_fault(const double* cell) { return *cell < 1e300; }

PYACRL_HD void flag_fault(double* cell, Index sample, Fault cause) {
  double code = double(sample * kFaultCauses + Index(cause));
#ifdef __CUDA_ARCH__
  // Non-negative doubles order as their bit patterns do.
  atomicMin(reinterpret_cast<long long*>(cell), __double_as_longlong(code));
#else
  double seen;
  __atomic_load(cell, &seen, __ATOMIC_RELAXED);
  while (code < seen &&
         !__atomic_compare_exchange(cell, &seen, &code, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

template <class T>
PYACRL_HD bool is_finite(T x) {
  return x - x == T(0);
}

}  // namespace pyacrl
