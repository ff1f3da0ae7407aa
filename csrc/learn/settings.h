// What an update is told.
#pragma once

#include "rollout/rollout.h"

namespace pyacrl {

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

struct OptimizerSettings {
  bool adam;  // or else RMSprop
  double beta1, beta2, eps, max_grad_norm;
  double* steps;
  const Schedule* schedule;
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
