#pragma once

#include "learn/settings.h"

namespace pyacrl {

// The optimiser's verdict on one minibatch, for a gradient that autograd computed. `measured` is
// the five mean loss terms and the gradient's norm. `plan` gets {taken, gradient scale, first gain,
// second gain, rate, unbias}; a step that is not taken has a plan that changes nothing.
inline constexpr int kPlanSize = 6;
void plan_step(const Executor&, const Rollout&, const OptimizerSettings&, double kl_limit,
               const float* measured, float* plan);

}  // namespace pyacrl
