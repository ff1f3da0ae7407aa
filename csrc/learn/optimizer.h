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

  // `step` counts from 1.
  PYACRL_HD static Descent plan(const OptimizerSettings& settings, double step) {
    const double bias1 = settings.adam ? 1 - pow(settings.beta1, step) : 1;
    const double bias2 = settings.adam ? 1 - pow(settings.beta2, step) : 1;
    return {settings.adam,          float(1 - settings.beta1),
            float(settings.beta2),  float(1 - settings.beta2),
            float(settings.eps),    float(settings.schedule->learning_rate / bias1),
            float(1 / sqrt(bias2)), 1};
  }

  PYACRL_HD void clip_to(double max_norm, double norm) {
    gradient_scale = at_most(float(max_norm / (norm + 1e-6)), 1);
  }

  // Returns the new value.
  template <class Real>
  PYACRL_HD Real apply(const Parameter& parameter, Index i) const {
    const Real gradient = load<Real>(parameter.gradient + i) * gradient_scale;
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
        load<Real>(parameter.value + i) - rate * direction / (sqrt(second) * unbias + eps);
    store(parameter.value + i, value);
    return value;
  }
};

}  // namespace pyacrl
