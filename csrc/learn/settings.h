// What an update is told.
#pragma once

#include "rollout/rollout.h"

namespace pyacrl {

enum LossTerm { kPolicyLoss, kValueLoss, kEntropy, kApproxKl, kClipped, kLossTerms };

// Of a minibatch's samples.
struct BatchSums {
  static constexpr int kCount = 3;
  double samples, advantages, squared_advantages;
};

struct LossSettings {
  bool use_ratio;  // PPO's surrogate, or else -log pi * A
  bool normalize_advantage;
  float clip_range_vf;  // infinity for none
  float ent_coef, vf_coef;
};

// What changes between iterations is read from memory, so that a captured graph sees it change.
struct Schedule {
  double learning_rate, clip_range;
};

// More of the same, which a caller may do without.
struct Steering {
  double entropy_scale;  // multiplies ent_coef
  double target_kl;      // which the learning rate adapts to; 0 to leave the rate alone
  double min_rate, max_rate;
};

struct OptimizerSettings {
  bool adam;       // or else RMSprop
  bool decoupled;  // the decay shrinks the weights, as in AdamW, or else it joins the gradient
  double beta1, beta2, eps, max_grad_norm, weight_decay;
  double* steps;
  Schedule* schedule;
  const Steering* steering;  // or null
};

struct UpdateSettings {
  Index epochs, batch_size;
  double kl_limit;
  LossSettings loss;
};

struct Update : UpdateSettings {
  OptimizerSettings optimizer;
  Selection selection;
};

}  // namespace pyacrl
