// Runs one env's dynamics over a batch: vector lanes, time limits, autoreset, final observations.
#pragma once

#include "pyacrl/env.h"
#include "pyacrl/parallel.h"

namespace pyacrl {

template <class Env>
struct EnvKernels {
  using Real = Vector<double>;
  static constexpr int kWidth = kLanes<Real>;

  Env env;
  EnvState state;
  Numbers default_options;
  float action_low[Env::kActionSize], action_high[Env::kActionSize];

  PYACRL_HD Pcg64 stream(Index i) const { return Pcg64(state.streams + i * Pcg64::kWords); }

  PYACRL_HD void reset(Index i, const Numbers& options) const {
    double variables[Env::kStateSize];
    Pcg64 random = stream(i);
    env.reset(variables, random, options);
    for (int k = 0; k < Env::kStateSize; ++k) state.variables[k * state.count + i] = variables[k];
    state.elapsed[i] = 0;
    state.ended[i] = 0;
  }

  // Lanes past the last env compute on zeros and are dropped.
  PYACRL_HD void load_state(Index first, int count, Real* variables) const {
    for (int k = 0; k < Env::kStateSize; ++k) {
      const double* from = state.variables + k * state.count + first;
      if (count >= kWidth) {
        variables[k] = load<Real>(from);
      } else {
        double padded[kWidth];
        for (int j = 0; j < kWidth; ++j) padded[j] = j < count ? from[j] : 0;
        variables[k] = load<Real>(padded);
      }
    }
  }

  PYACRL_HD void store_state(Index first, int count, const Real* variables) const {
    for (int k = 0; k < Env::kStateSize; ++k) {
      double* to = state.variables + k * state.count + first;
      if (count >= kWidth) {
        store(to, variables[k]);
      } else {
        double padded[kWidth];
        store(padded, variables[k]);
        for (int j = 0; j < kWidth; ++j)
          if (j < count) to[j] = padded[j];
      }
    }
  }

  PYACRL_HD void observe(Index first, int count, void* observations) const {
    constexpr int kSize = Env::kObservationSize;
    double columns[kSize][kSpan];
    for (int j = 0; j < count; j += kWidth) {
      Real variables[Env::kStateSize], observation[kSize];
      load_state(first + j, count - j, variables);
      env.observe(variables, observation);
      for (int k = 0; k < kSize; ++k) store(&columns[k][j], observation[k]);
    }
    float* __restrict__ rows = static_cast<float*>(observations) + first * kSize;
    for (int j = 0; j < count; ++j) {
      PYACRL_UNROLL
      for (int k = 0; k < kSize; ++k) rows[j * kSize + k] = float(columns[k][j]);
    }
  }

  PYACRL_HD bool is_legal(const void* actions, Index i) const {
    if constexpr (Env::kActionChoices > 0) {
      return static_cast<const std::uint64_t*>(actions)[i] < Env::kActionChoices;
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

  PYACRL_HD void advance(const Step& step, Index first, int count, double* rewards,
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
      store_state(first + j, count - j, variables);
      store(rewards + j, outcome.reward);
      store(terminal + j, select(outcome.terminated, Real(1), Real(0)));
    }
  }

  // Calls visit(j) for each set flag. Few are set, so a CPU skips them eight at a time.
  template <class Visit>
  PYACRL_HD static void for_flagged(const std::uint8_t* flags, int count, const Visit& visit) {
#ifdef PYACRL_GRID
    if (count > 0 && *flags) visit(0);
#else
    for (int j = 0; j < count; j += 8) {
      std::uint64_t word;
      std::memcpy(&word, flags + j, sizeof word);
      for (; word; word &= word - 1) visit(j + __builtin_ctzll(word) / 8);
    }
#endif
  }

  PYACRL_HD void step_span(const Step& step, Index first, int count) const {
    double rewards[kSpan], terminal[kSpan];
    advance(step, first, count, rewards, terminal);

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
      for_flagged(restart, count, [&](int j) { reset(first + j, default_options); });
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
  EnvDriver(const Numbers& keywords, const EnvState& state) {
    kernels_.env.keywords = keywords;
    kernels_.state = state;
    const EnvDescription description = Env::describe();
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
    for_each(executor, spans(), kSpan * Env::kStepNanoseconds, [=] PYACRL_KERNEL(Index span) {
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

template <class Env>
EnvType env_type() {
  return {Env::describe(),
          Env::kStateSize,
          Env::kActionChoices,
          Env::kActionSize,
          0,
          [](const Numbers& keywords, const EnvState& state) -> std::unique_ptr<EnvBatch> {
            return std::make_unique<EnvDriver<Env>>(keywords, state);
          }};
}

}  // namespace pyacrl
