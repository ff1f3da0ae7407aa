#include "returns/gae.h"

#include <cmath>

#include "pyacrl/parallel.h"

namespace pyacrl {

// On the bits: given a choice, compilers work out all that follows it both ways.
template <class T>
PYACRL_HD T zero_if(bool condition, T number) {
  std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t> bits;
  std::memcpy(&bits, &number, sizeof bits);
  bits &= decltype(bits)(condition) - 1;
  std::memcpy(&number, &bits, sizeof bits);
  return number;
}

// One step of the recurrence A[t] = delta + decay * A[t + 1].
template <class T>
struct Link {
  T delta, decay, value;

  // Not a plain product: an infinity must not cross the end of an episode.
  PYACRL_HD T advantage(T later) const { return decay == 0 ? delta : delta + decay * later; }
};

template <class T, bool kTruncates>
struct GaeKernels : Gae<T> {
  PYACRL_HD T scale() const { return this->reward_scale ? *this->reward_scale : T(1); }

  PYACRL_HD const T* next_values(Index t) const {
    return t + 1 == this->steps ? this->last_values : this->values + (t + 1) * this->envs;
  }

  PYACRL_HD Link<T> link(Index i, T next_value, T reward_scale) const {
    const bool terminated = this->terminated[i];
    bool ended = terminated;
    if constexpr (kTruncates) {
      const bool truncated = this->truncated[i];
      const T final_value = this->final_values[i];
      next_value = truncated ? final_value : next_value;
      ended |= truncated;
    }
    const T value = this->values[i], bootstrap = zero_if(terminated, next_value);
    return {this->rewards[i] * reward_scale + this->gamma * bootstrap - value,
            zero_if(ended, this->gamma * this->lambda), value};
  }

  // Visits links from end - 1 down to begin, fetching several before it needs the first.
  template <class Fetch, class Visit>
  PYACRL_HD static void walk(Index begin, Index end, const Fetch& fetch, const Visit& visit) {
    constexpr int kAhead = 8;
    for (; end - begin >= kAhead; end -= kAhead) {
      Link<T> links[kAhead];
      PYACRL_UNROLL
      for (int k = 0; k < kAhead; ++k) links[k] = fetch(end - 1 - k);
      PYACRL_UNROLL
      for (int k = 0; k < kAhead; ++k) visit(end - 1 - k, links[k]);
    }
    while (end-- > begin) visit(end, fetch(end));
  }

  template <class Visit>
  PYACRL_HD void walk_env(Index env, Index begin, Index end, const Visit& visit) const {
    const T reward_scale = scale();
    walk(
        begin, end,
        [&](Index t) { return link(t * this->envs + env, next_values(t)[env], reward_scale); },
        visit);
  }

  PYACRL_HD void fill_column(Index env, Index begin, Index end, T advantage) const {
    walk_env(env, begin, end, [&](Index t, const Link<T>& step) {
      advantage = step.advantage(advantage);
      this->advantages[t * this->envs + env] = advantage;
      this->returns[t * this->envs + env] = advantage + step.value;
    });
  }

  // Summed afresh for each step: a sliding sum would carry one huge reward's rounding to the rest.
  PYACRL_HD void fill_to_horizon(Index i) const {
    const Index env = i % this->envs, first = i / this->envs;
    const T reward_scale = scale();
    T advantage = 0, decay = 1;
    for (Index t = first; t < least(first + this->horizon, this->steps) && decay != 0; ++t) {
      const Link<T> step = link(t * this->envs + env, next_values(t)[env], reward_scale);
      advantage += decay * step.delta;
      decay *= step.decay;
    }
    this->advantages[i] = advantage;
    this->returns[i] = advantage + this->values[i];
  }

  PYACRL_HD void spread_first_steps(Index env) const {
    for (Index i = env, next = env + this->envs; next < this->steps * this->envs;
         i = next, next += this->envs) {
      if (this->terminated[i] || (kTruncates && this->truncated[i])) continue;
      this->advantages[next] = this->advantages[i];
      this->returns[next] = this->returns[i];
    }
  }

  // A run of steps is itself one link. It is parked in the outputs, at the run's first step.
  PYACRL_HD void summarise_run(Index env, Index begin, Index end) const {
    T delta = 0, decay = 1;
    walk_env(env, begin, end, [&](Index, const Link<T>& step) {
      delta = step.advantage(delta);
      decay *= step.decay;
    });
    this->advantages[begin * this->envs + env] = delta;
    this->returns[begin * this->envs + env] = decay;
  }

  // Replaces each parked link by the advantage that enters its run from the future.
  PYACRL_HD void chain_runs(Index env, Index runs, Index length) const {
    T* deltas = this->advantages + env;
    const T* decays = this->returns + env;
    const Index stride = length * this->envs;
    T advantage = 0;
    walk(
        0, runs, [&](Index run) { return Link<T>{deltas[run * stride], decays[run * stride], 0}; },
        [&](Index run, const Link<T>& step) {
          deltas[run * stride] = advantage;
          advantage = step.advantage(advantage);
        });
  }
};

// GPU threads each take one env. With too few envs to fill the card, time is cut into runs too.
template <class Kernels>
void by_columns(const Executor& executor, const Kernels& gae) {
  constexpr Index kEnoughThreads = 32768, kShortestRun = 16;
  const Index envs = gae.envs, steps = gae.steps;
  const Index wanted = least(least(kEnoughThreads / envs, steps / kShortestRun),
                             Index(std::sqrt(2.0 * double(steps))));
  if (!kOnGrid || wanted < 4) {
    for_each(executor, envs, 0,
             [=] PYACRL_KERNEL(Index env) { gae.fill_column(env, 0, steps, 0); });
    return;
  }
  const Index length = round_up(ceil_div(steps, wanted), 8), runs = ceil_div(steps, length);
  for_each(executor, runs * envs, 0, [=] PYACRL_KERNEL(Index i) {
    const Index begin = i / envs * length;
    gae.summarise_run(i % envs, begin, least(begin + length, steps));
  });
  for_each(executor, envs, 0, [=] PYACRL_KERNEL(Index env) { gae.chain_runs(env, runs, length); });
  for_each(executor, runs * envs, 0, [=] PYACRL_KERNEL(Index i) {
    const Index begin = i / envs * length, env = i % envs;
    gae.fill_column(env, begin, least(begin + length, steps), gae.advantages[begin * envs + env]);
  });
}

#ifndef PYACRL_GRID
// A CPU sweeps along rows, which vectorises and reads memory in order.
template <class T, bool kTruncates>
void fill_rows(const GaeKernels<T, kTruncates> gae, Index first, Index count, const T* zeros,
               T* __restrict__ advantages, T* __restrict__ returns) {
  const T reward_scale = gae.scale();
  for (Index t = gae.steps - 1; t >= 0; --t) {
    const Index row = t * gae.envs + first;
    const T* next_values = gae.next_values(t) + first;
    const T* later = t + 1 == gae.steps ? zeros : advantages + row + gae.envs;
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
    for (Index j = 0; j < count; ++j) {
      const Link<T> step = gae.link(row + j, next_values[j], reward_scale);
      const T advantage = step.advantage(later[j]);
      advantages[row + j] = advantage;
      returns[row + j] = advantage + step.value;
    }
  }
}
#endif

template <class T, bool kTruncates>
void run_gae(const Executor& executor, const GaeKernels<T, kTruncates>& gae) {
#ifndef PYACRL_GRID
  // Each core prefetches past its piece of a row into its neighbour's, which costs it about as much
  // as this many envs where the two share no cache.
  constexpr Index kNarrowest = 2048;
  if (gae.envs >= 8) {
    static const T zeros[2 * kNarrowest] = {};
    const Index pieces = std::max<Index>(1, gae.envs / kNarrowest);
    const Index width = round_up(ceil_div(gae.envs, pieces), 32);
    for_each(executor, ceil_div(gae.envs, width), 0.07 * double(width * gae.steps), [&](Index i) {
      const Index first = i * width;
      fill_rows(gae, first, least(width, gae.envs - first), zeros, gae.advantages, gae.returns);
    });
    return;
  }
#endif
  by_columns(executor, gae);
}

template <class Kernels>
void run_variant(const Executor& executor, const Kernels& gae) {
  if (gae.horizon > 0 && gae.horizon < gae.steps)
    for_each(executor, gae.steps * gae.envs, 2 * double(gae.horizon),
             [=] PYACRL_KERNEL(Index i) { gae.fill_to_horizon(i); });
  else
    run_gae(executor, gae);
  if (gae.from_the_start)
    for_each(executor, gae.envs, double(gae.steps),
             [=] PYACRL_KERNEL(Index env) { gae.spread_first_steps(env); });
}

template <class T>
void compute_gae(const Executor& executor, const Gae<T>& gae) {
  if (gae.steps == 0 || gae.envs == 0) return;
  if (gae.truncated)
    run_variant(executor, GaeKernels<T, true>{gae});
  else
    run_variant(executor, GaeKernels<T, false>{gae});
}

template void compute_gae(const Executor&, const Gae<float>&);
template void compute_gae(const Executor&, const Gae<double>&);

}  // namespace pyacrl
