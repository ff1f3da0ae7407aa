// Runs one env's dynamics over a batch: vector lanes, time limits, autoreset, final observations.
#pragma once

#include <stdexcept>

#include "pyacrl/env.h"
#include "pyacrl/parallel.h"

namespace pyacrl {

template <class Env, class Real>
concept StepsOn = requires(const Env env, Real* numbers) { env.step(numbers, numbers); };
template <class Env, class Real>
concept ObservesOn = requires(const Env env, Real* numbers) { env.observe(numbers, numbers); };
template <class Env>
concept StepDraws =
    requires(const Env env, double* numbers, Pcg64& random) { env.step(numbers, numbers, random); };
// For an env whose observations have a size that is known only at run time.
template <class Env>
concept WritesObservations = requires { &Env::write_observation; };

// For an env whose info is one variable of its state.
template <class Env>
concept Reports = requires { Env::kInfoVariable; };

template <class Env>
struct EnvKernels {
  using Real = Vector<double>;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr bool kOnLanes = kWidth > 1 && StepsOn<Env, Real>;
  // An env states its cost on the widest vectors, of eight lanes.
  static constexpr double kNanoseconds = Env::kStepNanoseconds * (kOnLanes ? 8.0 / kWidth : 1);

  Env env;
  EnvState state;
  int action_choices;
  bool observes_classes;
  Numbers default_options;
  float action_low[Env::kActionSize], action_high[Env::kActionSize];

  PYACRL_HD Pcg64 stream(Index i) const { return Pcg64(state.streams + i * Pcg64::kWords); }

  PYACRL_HD void reset(Index i, const Numbers& options) const {
    double variables[Env::kStateSize] = {};
    Pcg64 random = stream(i);
    env.reset(variables, random, options);
    store_state(state.variables, i, 1, variables);
    state.elapsed[i] = 0;
    state.ended[i] = 0;
  }

  // Lanes past the last env compute on zeros and are dropped.
  template <class Number>
  PYACRL_HD void load_state(Index first, int count, Number* variables) const {
    constexpr int kCount = kLanes<Number>;
    for (int k = 0; k < Env::kStateSize; ++k) {
      const double* from = state.variables + k * state.count + first;
      if (count >= kCount) {
        variables[k] = load<Number>(from);
      } else {
        double padded[kCount];
        for (int j = 0; j < kCount; ++j) padded[j] = j < count ? from[j] : 0;
        variables[k] = load<Number>(padded);
      }
    }
  }

  template <class Number>
  PYACRL_HD void store_state(double* columns, Index first, int count,
                             const Number* variables) const {
    constexpr int kCount = kLanes<Number>;
    for (int k = 0; k < Env::kStateSize; ++k) {
      double* to = columns + k * state.count + first;
      if (count >= kCount) {
        store(to, variables[k]);
      } else {
        double padded[kCount];
        store(padded, variables[k]);
        for (int j = 0; j < kCount; ++j)
          if (j < count) to[j] = padded[j];
      }
    }
  }

  PYACRL_HD void keep_state(Index i, double* columns) const {
    double variables[Env::kStateSize];
    load_state(i, 1, variables);
    store_state(columns, i, 1, variables);
  }

  PYACRL_HD void observe(Index first, int count, void* observations) const {
    if constexpr (WritesObservations<Env>) {
      for (Index i = first; i < first + count; ++i) {
        double variables[Env::kStateSize];
        load_state(i, 1, variables);
        env.write_observation(variables, observations, i);
      }
    } else {
      using Number = std::conditional_t<ObservesOn<Env, Real>, Real, double>;
      constexpr int kSize = Env::kObservationSize;
      double columns[kSize][kSpan];
      for (int j = 0; j < count; j += kLanes<Number>) {
        Number variables[Env::kStateSize], observation[kSize];
        load_state(first + j, count - j, variables);
        env.observe(variables, observation);
        for (int k = 0; k < kSize; ++k) store(&columns[k][j], observation[k]);
      }
      if (kSize == 1 && observes_classes)
        return copy(columns[0], count, static_cast<std::int64_t*>(observations) + first);
      float* __restrict__ rows = static_cast<float*>(observations) + first * kSize;
      for (int j = 0; j < count; ++j) {
        PYACRL_UNROLL
        for (int k = 0; k < kSize; ++k) rows[j * kSize + k] = float(columns[k][j]);
      }
    }
  }

  PYACRL_HD bool is_legal(const void* actions, Index i) const {
    if constexpr (Env::kActionChoices > 0) {
      return static_cast<const std::uint64_t*>(actions)[i] < std::uint64_t(action_choices);
    } else {
      bool legal = true;
      for (int k = 0; k < Env::kActionSize; ++k)
        legal &= is_finite(static_cast<const float*>(actions)[i * Env::kActionSize + k]);
      return legal;
    }
  }

  PYACRL_HD void check(const Step& step, Index first, int count) const {
    const bool must_be_running = step.autoreset == Autoreset::disabled;
    int suspects = 0;
    for (int j = 0; j < count; ++j) suspects |= !is_legal(step.actions, first + j);
    if (!suspects && !must_be_running) return;
    for (Index i = first; i < first + count; ++i) {
      if (state.ended[i]) {  // an autoreset ignores the action
        if (must_be_running) flag_fault(state.fault, i, Fault::needs_reset);
      } else if (!is_legal(step.actions, i)) {
        flag_fault(state.fault, i, Fault::action);
      }
    }
  }

  PYACRL_HD double action(const Step& step, Index i, int k) const {
    if constexpr (Env::kActionChoices > 0) {
      return std::int32_t(static_cast<const std::int64_t*>(step.actions)[i]);
    } else {
      const float raw = static_cast<const float*>(step.actions)[i * Env::kActionSize + k];
      return step.sampled ? clip(raw, action_low[k], action_high[k]) : raw;
    }
  }

  // An env that waits for its reset is passed over: it must neither draw nor see its action.
  PYACRL_HD void advance_each(const Step& step, Index first, int count, double* rewards,
                              double* terminal) const {
    for (int j = 0; j < count; ++j) {
      const Index i = first + j;
      Outcome<double> outcome{0, false};
      if (!state.ended[i]) {
        double variables[Env::kStateSize], actions[Env::kActionSize];
        load_state(i, 1, variables);
        for (int k = 0; k < Env::kActionSize; ++k) actions[k] = action(step, i, k);
        if constexpr (StepDraws<Env>) {
          Pcg64 random = stream(i);
          outcome = env.step(variables, actions, random);
        } else {
          outcome = env.step(variables, actions);
        }
        store_state(state.variables, i, 1, variables);
      }
      rewards[j] = outcome.reward;
      terminal[j] = outcome.terminated;
    }
  }

  PYACRL_HD void advance_lanes(const Step& step, Index first, int count, double* rewards,
                               double* terminal) const {
    double actions[Env::kActionSize][kSpan];
    for (int k = 0; k < Env::kActionSize; ++k) {
      store(&actions[k][(count - 1) / kWidth * kWidth], Real(0));
      for (int j = 0; j < count; ++j) actions[k][j] = action(step, first + j, k);
    }
    for (int j = 0; j < count; j += kWidth) {
      Real variables[Env::kStateSize], lanes[Env::kActionSize];
      load_state(first + j, count - j, variables);
      for (int k = 0; k < Env::kActionSize; ++k) lanes[k] = load<Real>(&actions[k][j]);
      const Outcome<Real> outcome = env.step(variables, lanes);
      store_state(state.variables, first + j, count - j, variables);
      store(rewards + j, outcome.reward);
      store(terminal + j, select(outcome.terminated, Real(1), Real(0)));
    }
  }

  // Calls visit(j) for each set flag. One loop over a word of bits mispredicts only at its end.
  template <class Visit>
  PYACRL_HD static void for_flagged(const std::uint8_t* flags, const Visit& visit) {
#ifdef PYACRL_GRID
    if (*flags) visit(0);
#else
    static_assert(kSpan == 64);
    std::uint64_t bits = 0;
    for (int j = 0; j < kSpan; j += 8) {
      std::uint64_t bytes;
      std::memcpy(&bytes, flags + j, sizeof bytes);
      bits |= bytes * 0x0102040810204080 >> 56 << j;  // gathers the low bit of each byte
    }
    for (; bits; bits &= bits - 1) visit(__builtin_ctzll(bits));
#endif
  }

  PYACRL_HD void step_span(const Step& step, Index first, int count) const {
    double rewards[kSpan], terminal[kSpan];
    if constexpr (kOnLanes)
      advance_lanes(step, first, count, rewards, terminal);
    else
      advance_each(step, first, count, rewards, terminal);

    std::uint8_t terminated[kSpan], truncated[kSpan], restart[kSpan] = {};
    std::int32_t* __restrict__ elapsed = state.elapsed + first;
    std::uint8_t* __restrict__ ended = state.ended + first;
    const std::uint32_t last_step = std::uint32_t(state.time_limit) - 1;
    const std::uint8_t same_step = step.autoreset == Autoreset::same_step;
    std::uint8_t any_restart = 0;
    for (int j = 0; j < count; ++j) {
      const std::uint8_t running = ended[j] == 0;  // else this step only resets the env
      const std::uint32_t before = std::uint32_t(elapsed[j]);
      terminated[j] = running & std::uint8_t(terminal[j]);
      truncated[j] = running & (before >= last_step);
      rewards[j] = running ? rewards[j] : 0;
      elapsed[j] = std::int32_t(before + (before < 0x7fffffff));
      ended[j] = terminated[j] | truncated[j];
      restart[j] = (running ^ 1) | (same_step & ended[j]);
      any_restart |= restart[j];
    }
    copy(terminated, count, step.terminated + first);
    copy(truncated, count, step.truncated + first);
    if (step.rewards64)
      copy(rewards, count, step.rewards64 + first);
    else
      copy(rewards, count, step.rewards32 + first);

    if (any_restart) {
      if (same_step) observe(first, count, step.final_observations);
      for_flagged(restart, [&](int j) {
        if (step.final_variables) keep_state(first + j, step.final_variables);
        if constexpr (Reports<Env>) {
          const double* info = state.variables + Env::kInfoVariable * state.count + first + j;
          if (same_step) tally_episode(state.tally, first + j, info, 1, elapsed[j]);
        }
        reset(first + j, default_options);
      });
    }
    observe(first, count, step.observations);
  }

  template <class From, class To>
  PYACRL_HD static void copy(const From* from, int count, To* __restrict__ to) {
    for (int j = 0; j < count; ++j) to[j] = To(from[j]);
  }
};

template <class Env>
class EnvDriver final : public EnvBatch {
 public:
  EnvDriver(const Env& env, const EnvType& type, const EnvState& state)
      : EnvBatch(EnvKernels<Env>::kNanoseconds) {
    kernels_.env = env;
    kernels_.state = state;
    kernels_.action_choices = type.action_choices;
    kernels_.observes_classes = type.observation_classes > 0;
    const EnvDescription& description = type.description;
    for (std::size_t i = 0; i < description.reset_options.size(); ++i)
      kernels_.default_options.values[i] = description.reset_options[i].second;
    for (std::size_t i = 0; i < description.action_low.size(); ++i) {
      kernels_.action_low[i] = float(description.action_low[i]);
      kernels_.action_high[i] = float(description.action_high[i]);
    }
  }

  void seed(const Executor& executor, const std::uint64_t* seeds,
            const std::uint8_t* mask) override {
    const EnvKernels<Env> kernels = kernels_;
    for_each(executor, kernels.state.count, 30, [=] PYACRL_KERNEL(Index i) {
      if (!mask || mask[i]) kernels.stream(i).seed(seeds[2 * i], seeds[2 * i + 1]);
    });
  }

  void reset(const Executor& executor, const Numbers& options, const std::uint8_t* mask,
             void* observations) override {
    const EnvKernels<Env> kernels = kernels_;
    for_each(executor, spans(), kSpan * 10, [=] PYACRL_KERNEL(Index span) {
      const Index first = span * kSpan, end = least(first + kSpan, kernels.state.count);
      for (Index i = first; i < end; ++i)
        if (!mask || mask[i]) kernels.reset(i, options);
      kernels.observe(first, int(end - first), observations);
    });
  }

  void step(const Executor& executor, const Step& step) override {
    const EnvKernels<Env> kernels = kernels_;
    const Index count = kernels.state.count;
    if (!step.sampled)
      for_each(executor, spans(), kSpan * 0.1, [=] PYACRL_KERNEL(Index span) {
        kernels.check(step, span * kSpan, int(least(kSpan, count - span * kSpan)));
      });
#ifndef PYACRL_GRID
    // An env on lanes is plain arithmetic, whose stated cost is near enough.
    if constexpr (!EnvKernels<Env>::kOnLanes && !WritesObservations<Env>) {
      if (has_fault(kernels.state.fault)) return;
      return for_each_span(executor, count, cost,
                           [&](Index first, int envs) { step_span(step, first, envs); });
    }
#endif
    for_each(executor, spans(), kSpan * kernels.kNanoseconds, [=] PYACRL_KERNEL(Index span) {
      if (has_fault(kernels.state.fault)) return;
      const Index first = span * kSpan;
      if (first + kSpan <= count)
        kernels.step_span(step, first, kSpan);  // a constant count leaves no scalar tails
      else if (kSpan > 1)
        kernels.step_span(step, first, int(count - first));
    });
  }

  void step_span([[maybe_unused]] const Step& step, [[maybe_unused]] Index first,
                 [[maybe_unused]] int count) override {
#ifndef PYACRL_GRID
    kernels_.step_span(step, first, count);
#endif
  }

 private:
  Index spans() const { return ceil_div(kernels_.state.count, kSpan); }

  EnvKernels<Env> kernels_{};
};

// Completes `type` with the means to make batches of `prototype`.
template <class Env>
EnvType driven(const Env& prototype, EnvType type) {
  type.step_draws = StepDraws<Env>;
  type.info_size = Reports<Env>;
  type.make = [prototype, type]([[maybe_unused]] const Numbers& keywords, const EnvState& state) {
    Env env = prototype;
    if constexpr (requires { env.keywords; }) env.keywords = keywords;
    return std::make_unique<EnvDriver<Env>>(env, type, state);
  };
  return type;
}

template <class Env>
EnvType env_type() {
  static_assert(Env::kStateSize > 0 && Env::kObservationSize > 0 && Env::kActionSize > 0);
  static_assert(Env::kActionChoices == 0 || (Env::kActionChoices > 0 && Env::kActionSize == 1),
                "a discrete action is one number");
  static_assert(std::is_trivially_copyable_v<Env>, "an env is copied to each thread and to GPUs");
  const EnvDescription env = Env::describe();
  const auto require = [&](bool condition, const char* need) {
    if (!condition) throw std::invalid_argument(env.id + "'s describe() must give " + need);
  };
  const std::size_t observed = env.observation_classes ? 0 : Env::kObservationSize;
  const std::size_t controlled = Env::kActionChoices ? 0 : Env::kActionSize;
  require(env.observation_low.size() == observed && env.observation_high.size() == observed,
          "kObservationSize observation bounds, or observation_classes alone");
  require(
      env.observation_classes == 0 || (env.observation_classes > 0 && Env::kObservationSize == 1),
      "observation_classes only if kObservationSize is 1");
  require(env.action_low.size() == controlled && env.action_high.size() == controlled,
          "kActionSize action bounds if kActionChoices is 0, and none otherwise");
  require(std::max(env.keywords.size(), env.reset_options.size()) <= Numbers::kCapacity,
          "at most 8 keywords and 8 reset options");
  require(env.max_episode_steps >= 0, "a max_episode_steps of 0 or more");
  return driven(Env{}, {env, Env::kStateSize, Env::kActionChoices, Env::kActionSize,
                        Env::kObservationSize, env.observation_classes, false, nullptr});
}

}  // namespace pyacrl
