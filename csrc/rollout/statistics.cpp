#include "rollout/statistics.h"

#include "returns/gae.h"
#include "rollout/sum_rows.h"

namespace pyacrl {

// Count, sum and sum of squares of values less a shift that keeps the squares accurate.
struct Sums {
  double count = 0, sum = 0, squares = 0;

  PYACRL_HD void add(double x) {
    count += 1;
    sum += x;
    squares += x * x;
  }

  // Chan's merge into moments that have seen `seen` values.
  PYACRL_HD void merge_into(double shift, double seen, double& mean, double& variance) const {
    if (count == 0) return;
    const double offset = sum / count, spread = squares / count - offset * offset;
    const double share = count / (seen + count), gap = shift + offset - mean;
    mean += share * gap;
    variance = (1 - share) * (variance + share * gap * gap) + share * (spread > 0 ? spread : 0);
  }
};

struct EpisodeSums {
  double episodes = 0, returns = 0, lengths = 0;
  Sums discounted;
};

struct FitSums {
  Sums returns, advantages;
};

template <class T>
void sum_parts(const Executor& executor, T* parts, Index count, Index per_part = 1) {
  sum_rows(executor, reinterpret_cast<double*>(parts), count,
           per_part * Index(sizeof(T) / sizeof(double)));
}

PYACRL_HD void follow_episodes(const Rollout& rollout, double gamma, Index first, int count,
                               EpisodeSums& sums) {
  Carry carries[kSpan];
  for (int j = 0; j < count; ++j) carries[j] = rollout.carries[first + j];
  for (Index t = 0; t < rollout.steps; ++t) {
    for (int j = 0; j < count; ++j) {
      const Index i = t * rollout.envs + first + j;
      const double reward = rollout.rewards[i];
      const bool ended = rollout.terminated[i] | rollout.truncated[i];
      Carry& carry = carries[j];
      if (rollout.valid[i]) {
        carry.episode_length += 1;
        carry.discounted_return = gamma * carry.discounted_return + reward;
        sums.discounted.add(carry.discounted_return);
        if (ended) carry.discounted_return = 0;
      } else if (!rollout.scores) {
        continue;
      }
      carry.episode_return += rollout.scores ? rollout.scores[i] : reward;
      if (!(rollout.scores ? rollout.game_ends[i] : ended)) continue;
      if (carry.episode_length > 0) {  // a filler step may report the same ending again
        sums.episodes += 1;
        sums.returns += carry.episode_return;
        sums.lengths += carry.episode_length;
      }
      carry.episode_return = carry.episode_length = 0;
    }
  }
  for (int j = 0; j < count; ++j) rollout.carries[first + j] = carries[j];
}

class RolloutStatistics final : public Statistics {
 public:
  RolloutStatistics(const Executor& executor, const Rollout& rollout)
      : rollout_(rollout),
        episode_parts_(parts(least(ceil_div(rollout.envs, kSpan), rollout.samples() / 32))),
        fit_parts_(parts(rollout.samples() / (kOnGrid ? 32 : 4096))),
        observation_parts_(parts(rollout.samples() * size_of(rollout.encoding.dtype) / 1024)) {
    episodes_.reserve(executor, episode_parts_);
    fits_.reserve(executor, fit_parts_);
    if (rollout.encoding.mean)  // now, since a graph cannot allocate while it is captured
      observations_.reserve(executor, observation_parts_ * rollout.encoding.size);
  }

  void count_episodes(const Executor& executor, double gamma, double* return_moments) override {
    const Rollout rollout = rollout_;
    audit(executor, rollout, 0, rollout.steps, false);
    for_each(executor, rollout.envs, 0.5, [=] PYACRL_KERNEL(Index env) {
      const Index i = rollout.samples() - rollout.envs + env;
      if (!is_finite(rollout.last_values[env]) && !rollout.terminated[i] && !rollout.truncated[i])
        flag_fault(&rollout.report->fault, i, Fault::last_value);
    });
    sum_episodes(executor, gamma, return_moments);
  }

  void compute_advantages(const Executor& executor, double gamma, double lambda,
                          const float* reward_scale) override {
    const Rollout& rollout = rollout_;
    compute_gae(executor, Gae<float>{rollout.steps, rollout.envs, float(gamma), float(lambda),
                                     rollout.rewards, rollout.values, rollout.last_values,
                                     rollout.terminated, rollout.truncated, rollout.final_values,
                                     reward_scale, rollout.advantages, rollout.returns});
    measure_fit(executor);
  }

  void sum_episodes(const Executor& executor, double gamma, double* moments) {
    const Rollout rollout = rollout_;
    const Index parts = episode_parts_;
    EpisodeSums* sums = episodes_.data();
    for_each(executor, parts, 2 * double(rollout.samples() / parts), [=] PYACRL_KERNEL(Index part) {
      if (has_fault(&rollout.report->fault)) return;
      EpisodeSums own;
      const Part spans(ceil_div(rollout.envs, kSpan), part, parts);
      for (Index span = spans.begin; span < spans.end; span += spans.stride)
        follow_episodes(rollout, gamma, span * kSpan,
                        int(least(kSpan, rollout.envs - span * kSpan)), own);
      sums[part] = own;
    });
    sum_parts(executor, sums, parts);
    for_each(executor, 1, 0, [=] PYACRL_KERNEL(Index) {
      Report& report = *rollout.report;
      if (has_fault(&report.fault)) return;
      report.episodes = sums->episodes;
      report.episode_return = sums->returns;
      report.episode_length = sums->lengths;
      if (!moments) return;
      sums->discounted.merge_into(0, moments[0], moments[1], moments[2]);
      moments[0] += sums->discounted.count;
    });
  }

  void measure_fit(const Executor& executor) {
    const Rollout rollout = rollout_;
    const Index parts = fit_parts_;
    FitSums* sums = fits_.data();
    for_each(executor, parts, double(rollout.samples() / parts), [=] PYACRL_KERNEL(Index part) {
      FitSums own;
      const Part samples(rollout.samples(), part, parts);
      for (Index i = samples.begin; i < samples.end; i += samples.stride) {
        const float target = rollout.returns[i], advantage = rollout.advantages[i];
        if (!rollout.valid[i]) continue;
        own.returns.add(target);
        own.advantages.add(advantage);
      }
      sums[part] = own;
    });
    sum_parts(executor, sums, parts);
    for_each(executor, 1, 0, [=] PYACRL_KERNEL(Index) {
      Report& report = *rollout.report;
      report.samples = sums->returns.count;
      report.returns = sums->returns.sum;
      report.squared_returns = sums->returns.squares;
      report.advantages = sums->advantages.sum;
      report.squared_advantages = sums->advantages.squares;
    });
  }

  void add_observations(const Executor& executor, double* moments) override {
    const Rollout rollout = rollout_;
    const Index parts = observation_parts_, size = rollout.encoding.size,
                spans = ceil_div(size, kSpan);
    Sums* sums = observations_.reserve(executor, parts * size);
    const double cost = double(rollout.samples() / parts * least(size, kSpan));
    for_each(executor, parts * spans, cost, [=] PYACRL_KERNEL(Index i) {
      sum_observations(rollout, Part(rollout.samples(), i / spans, parts), i % spans * kSpan,
                       sums + i / spans * size);
    });
    sum_parts(executor, sums, parts, size);
    for_each(executor, size, 10, [=] PYACRL_KERNEL(Index k) {
      if (!has_fault(&rollout.report->fault)) merge_observations(rollout, k, sums[k], moments);
    });
    for_each(executor, 1, 0, [=] PYACRL_KERNEL(Index) {
      if (!has_fault(&rollout.report->fault)) moments[0] += sums->count;
    });
  }

  // The rollout's first observation serves as the shift.
  PYACRL_HD static void sum_observations(const Rollout& rollout, const Part& samples, Index first,
                                         Sums* sums) {
    const Index size = rollout.encoding.size;
    const int count = int(least(kSpan, size - first));
    Sums own[kSpan];
    visit_typed(rollout.encoding.dtype, rollout.observations, [&](const auto* typed) {
      typed += first;
      for (Index i = samples.begin; i < samples.end; i += samples.stride)
        if (rollout.valid[i])
          for (int j = 0; j < count; ++j)
            own[j].add(double(typed[i * size + j]) - double(typed[j]));
    });
    for (int j = 0; j < count; ++j) sums[first + j] = own[j];
  }

  PYACRL_HD static void merge_observations(const Rollout& rollout, Index k, const Sums& sums,
                                           double* moments) {
    double shift = 0;
    visit_typed(rollout.encoding.dtype, rollout.observations,
                [&](const auto* typed) { shift = double(typed[k]); });
    sums.merge_into(shift, moments[0], moments[1 + k], moments[1 + rollout.encoding.size + k]);
  }

 private:
  // Each count is tied to the rollout's size, which keeps this memory a small share of it.
  static Index parts(Index wanted) { return std::clamp<Index>(wanted, 1, kOnGrid ? 1 << 18 : 32); }

  Rollout rollout_;
  Index episode_parts_, fit_parts_, observation_parts_;
  Scratch<EpisodeSums> episodes_;
  Scratch<FitSums> fits_;
  Scratch<Sums> observations_;
};

std::unique_ptr<Statistics> Statistics::make(const Executor& executor, const Rollout& rollout) {
  return std::make_unique<RolloutStatistics>(executor, rollout);
}

}  // namespace pyacrl
