// Sums over a rollout. Moments are [count, means, variances], and a fault leaves them as they are.
#pragma once

#include <memory>

#include "rollout/rollout.h"

namespace pyacrl {

// Holds the working memory of these sums.
class Statistics {
 public:
  static std::unique_ptr<Statistics> make(const Executor&, const Rollout&);
  virtual ~Statistics() = default;

  // Audits the rollout and reports its ended episodes. Merges its discounted returns into
  // `return_moments`, unless that is null.
  virtual void count_episodes(const Executor&, double gamma, double* return_moments) = 0;
  // Also reports how well the values fit the returns. A null `reward_scale` is 1.
  virtual void compute_advantages(const Executor&, double gamma, double lambda,
                                  const float* reward_scale) = 0;
  // Merges the valid observations into `moments`.
  virtual void add_observations(const Executor&, double* moments) = 0;
};

}  // namespace pyacrl
