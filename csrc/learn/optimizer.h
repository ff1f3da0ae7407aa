// Whether and how a minibatch's gradient moves the weights.
#pragma once

#include "learn/loss.h"

namespace pyacrl {

PYACRL_HD bool is_halted(const Report& report) {
  return has_fault(&report.fault) || report.stopped != 0;
}

// Adds a minibatch's mean loss terms to the report, and stops the update if the policy moved too
// far.
PYACRL_HD void report_minibatch(Report& report, const double* terms, Index size, double kl_limit) {
  const double weight = 1 / double(size);
  report.policy_loss += terms[kPolicyLoss] * weight;
  report.value_loss += terms[kValueLoss] * weight;
  report.entropy += terms[kEntropy] * weight;
  report.approx_kl += terms[kApproxKl] * weight;
  report.clip_fraction += terms[kClipped] * weight;
  report.minibatches += 1;
  if (terms[kApproxKl] * weight > kl_limit) report.stopped = 1;
}

// Moves the learning rate by the KL of the minibatch just reported, before that one's step. An
// update's first has a KL of zero but for rounding, and tells nothing. True if it may have moved.
PYACRL_HD bool adapt_rate(const OptimizerSettings& settings, const Report& report, double kl) {
  const Steering* steering = settings.steering;
  if (!steering || steering->target_kl == 0 || report.minibatches < 2 || is_halted(report))
    return false;
  double& rate = settings.schedule->learning_rate;
  if (kl > 2 * steering->target_kl) rate = at_least(rate / 1.5, steering->min_rate);
  if (kl < steering->target_kl / 2) rate = at_most(rate * 1.5, steering->max_rate);
  return true;
}

// Counts a step with this gradient norm, or flags a fault and returns false.
PYACRL_HD bool report_step(Report& report, double norm) {
  if (!is_finite(float(norm))) {
    flag_fault(&report.fault, 0, Fault::gradient);
    return false;
  }
  report.grad_norm += norm;
  report.updates += 1;
  return true;
}

// One step of Adam or RMSprop, with the gradient clipped by its norm.
struct Descent {
  bool adam;
  float gain1, beta2, gain2, eps, rate, unbias, gradient_scale;
  float decay, kept;  // the weight's share in the gradient, and in its own next value

  // `step` counts from 1.
  PYACRL_HD static Descent plan(const OptimizerSettings& settings, double step) {
    const double bias1 = settings.adam ? 1 - pow(settings.beta1, step) : 1;
    const double bias2 = settings.adam ? 1 - pow(settings.beta2, step) : 1;
    const double rate = settings.schedule->learning_rate, decay = settings.weight_decay;
    return {settings.adam,
            float(1 - settings.beta1),
            float(settings.beta2),
            float(1 - settings.beta2),
            float(settings.eps),
            float(rate / bias1),
            float(1 / sqrt(bias2)),
            1,
            settings.decoupled ? 0 : float(decay),
            settings.decoupled ? float(1 - rate * decay) : 1};
  }

  PYACRL_HD void clip_to(double max_norm, double norm) {
    gradient_scale = at_most(float(max_norm / (norm + 1e-6)), 1);
  }

  // Returns the new value.
  template <class Real>
  PYACRL_HD Real apply(const Parameter& parameter, Index i) const {
    Real gradient = load<Real>(parameter.gradient + i) * gradient_scale;
    if (decay != 0) gradient += decay * load<Real>(parameter.value + i);
    const Real second =
        beta2 * load<Real>(parameter.second_moment + i) + gain2 * gradient * gradient;
    store(parameter.second_moment + i, second);
    Real direction = gradient;
    if (adam) {
      const Real first = load<Real>(parameter.first_moment + i);
      direction = first + gain1 * (gradient - first);
      store(parameter.first_moment + i, direction);
    }
    const Real value =
        kept * load<Real>(parameter.value + i) - rate * direction / (sqrt(second) * unbias + eps);
    store(parameter.value + i, value);
    return value;
  }
};

}  // namespace pyacrl
