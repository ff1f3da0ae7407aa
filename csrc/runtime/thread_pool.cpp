// Workers help and are never relied on: the caller takes whatever they have not started. So a
// sleeping, descheduled or missing worker costs speed only, and no result depends on who ran what.
#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <system_error>

namespace pyacrl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Spins until `ready` or `give_up`, offering the core to others every few microseconds.
template <class Ready, class GiveUp>
bool spin(const Ready& ready, const GiveUp& give_up) {
  while (true) {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#else
      asm volatile("yield");
#endif
    }
    if (give_up()) return false;
    std::this_thread::yield();
  }
}

class Pool {
 public:
  // False if the caller should run the tasks itself.
  bool try_run(const Tasks& tasks, int threads, Interrupt* interrupt) {
    const std::unique_lock in_use(in_use_, std::try_to_lock);
    const Clock::time_point start = Clock::now();
    if (!in_use || start < alone_until_) return false;
    threads = start_workers(threads);

    tasks_ = tasks;
    for (int i = 0; i < threads; ++i) {
      shares_[i].next.store(tasks.count * i / threads, std::memory_order_relaxed);
      shares_[i].end = tasks.count * (i + 1) / threads;
    }
    gate_.store(++job_ << kJobShift | std::uint64_t(threads) << kThreadsShift | kOpen);
    for (int i = 1; i < threads; ++i) wake(sleepers_[i]);
    work(0, threads);

    if (gate_.fetch_and(~kOpen) & kInside) {
      const Clock::time_point finished = Clock::now();
      spin([&] { return !(gate_.load(std::memory_order_acquire) & kInside); },
           [&] { return interrupt && (interrupt->requested(), false); });
      note_wait(finished - start, finished);
    }
    return true;
  }

 private:
  // The gate packs the job number, its thread count, whether it may be joined, and who is inside.
  static constexpr std::uint64_t kInside = 0x7fff, kOpen = 0x8000;
  static constexpr int kThreadsShift = 16, kJobShift = 32;

  // Each thread starts on its own run of tasks, so that their data stays in its cache between jobs.
  struct alignas(64) Share {
    std::atomic<Index> next;
    Index end;
  };
  struct alignas(64) Sleeper {
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wakeup;
  };

  int start_workers(int threads) {
    try {
      for (; started_ < threads; ++started_) std::thread(&Pool::serve, this, started_).detach();
    } catch (const std::system_error&) {
      return started_;  // the system allows no more threads
    }
    return threads;
  }

  static void wake(Sleeper& sleeper) {
    if (!sleeper.asleep.load()) return;
    {
      const std::lock_guard lock(sleeper.mutex);
      sleeper.asleep.store(false);
    }
    sleeper.wakeup.notify_one();
  }

  void work(int worker, int threads) {
    for (int i = 0; i < threads; ++i) {
      Share& share = shares_[(worker + i) % threads];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const Index task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) tasks_.run(tasks_.context, task, worker);
      }
    }
  }

  [[noreturn]] void serve(int worker) {
    std::uint64_t gate = 0, last_job = 0;
    const auto threads = [&] { return int(gate >> kThreadsShift & 0xffff); };
    const auto wanted = [&] {
      gate = gate_.load();
      return gate >> kJobShift != last_job && worker < threads();
    };
    while (true) {
      const Clock::time_point deadline = Clock::now() + kSpinTime;
      if (!spin(wanted, [&] { return Clock::now() > deadline; })) {
        Sleeper& sleeper = sleepers_[worker];
        std::unique_lock lock(sleeper.mutex);
        sleeper.asleep.store(true);
        if (!wanted()) sleeper.wakeup.wait(lock, [&] { return !sleeper.asleep.load(); });
        sleeper.asleep.store(false);
      } else if (!(gate & kOpen)) {
        last_job = gate >> kJobShift;
      } else if (gate_.compare_exchange_strong(gate, gate + 1)) {
        last_job = gate >> kJobShift;
        work(worker, threads());
        gate_.fetch_sub(1, std::memory_order_release);
      }
    }
  }

  // A wait far longer than the caller's own share means that a worker lost its core in mid-task.
  // When that takes over a tenth of the time, the machine is busy and working alone is faster.
  void note_wait(Clock::duration own_work, Clock::time_point waiting_since) {
    const Clock::time_point now = Clock::now();
    const Clock::duration lost = now - waiting_since - own_work;
    if (lost < 200us) return;
    time_lost_ = std::max(time_lost_ - (now - last_loss_) / 10, Clock::duration::zero()) + lost;
    last_loss_ = now;
    if (time_lost_ > 20ms) {
      time_lost_ = 30ms;
      alone_until_ = now + 150ms;
    }
  }

  alignas(64) std::atomic<std::uint64_t> gate_{0};
  Tasks tasks_{};
  Share shares_[kMaxThreads];
  Sleeper sleepers_[kMaxThreads];
  std::mutex in_use_;
  std::uint64_t job_ = 0;
  int started_ = 1;
  Clock::duration time_lost_{};
  Clock::time_point last_loss_, alone_until_;
};

// Never destroyed: its workers outlive main, and a forked child has none of them to join.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void run_on_pool(const Tasks& tasks, int threads, Interrupt* interrupt) {
  threads = useful_threads(tasks.count, std::min(threads, kMaxThreads));
  if (pool->try_run(tasks, threads, interrupt)) return;
  for (Index i = 0; i < tasks.count; ++i) tasks.run(tasks.context, i, 0);
}

}  // namespace pyacrl
