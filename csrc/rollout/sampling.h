// The two action distributions. `outputs` holds one column of lanes per network output.
#pragma once

#include "pyacrl/lanes.h"
#include "rollout/noise.h"
#include "rollout/rollout.h"

namespace pyacrl {

inline constexpr float kHalfLogTwoPi = 0.9189385332046727f;

template <class Real>
struct Columns {
  const float* data;
  Index stride;
  PYACRL_HD Real operator[](int column) const { return load<Real>(data + column * stride); }
};

// log softmax(x)[j] = (x[j] - peak) - log_total. Kept in two parts, since large logits would
// round their sum.
template <class Real>
struct Softmax {
  Real peak, log_total;

  PYACRL_HD Softmax(const Columns<Real>& logits, int choices) : peak(logits[0]) {
    for (int j = 1; j < choices; ++j) peak = at_least(peak, logits[j]);
    Real total(0);
    for (int j = 0; j < choices; ++j) total += exp(logits[j] - peak);
    log_total = log(total);
  }
  PYACRL_HD Real log_prob(Real logit) const { return (logit - peak) - log_total; }
};

template <class Real>
PYACRL_HD Real gaussian_log_prob(Real deviations, Real log_std) {
  return -0.5f * deviations * deviations - log_std - kHalfLogTwoPi;
}

// Draws and stores the actions and log-probabilities of `count` samples from `first`, one a lane.
template <class Real>
PYACRL_HD void sample_actions(const Rollout& rollout, Index first, int count,
                              const Columns<Real>& outputs, const Columns<Real>& log_stds) {
  constexpr int kWidth = kLanes<Real>;
  const std::uint64_t key = *rollout.key;
  float lanes[kWidth], more_lanes[kWidth];
  const auto draw = [&](int component) {
    for (int i = 0; i < kWidth; ++i) {
      const std::uint64_t bits = random_bits(key, (first + i) * rollout.action_size + component);
      lanes[i] = open_unit(std::uint32_t(bits));
      more_lanes[i] = open_unit(std::uint32_t(bits >> 32));
    }
  };

  Real log_prob(0);
  if (rollout.action_choices > 0) {
    const Softmax<Real> softmax(outputs, rollout.action_choices);
    draw(0);
    const Real threshold = load<Real>(lanes);
    Real below(0), action(0);
    log_prob = softmax.log_prob(outputs[0]);
    for (int j = 0; j < rollout.action_choices; ++j) {
      const Real candidate = softmax.log_prob(outputs[j]), probability = exp(candidate);
      // Rounding can leave the total under the threshold; that must not pick an impossible action.
      const Mask<Real> reached = (below <= threshold) && (probability > Real(0));
      action = select(reached, Real(float(j)), action);
      log_prob = select(reached, candidate, log_prob);
      below += probability;
    }
    store(lanes, action);
    auto* actions = static_cast<std::int64_t*>(rollout.actions) + first;
    for (int i = 0; i < count; ++i) actions[i] = std::int64_t(lanes[i]);
  } else {
    float* actions = static_cast<float*>(rollout.actions) + first * rollout.action_size;
    for (int k = 0; k < rollout.action_size; ++k) {
      draw(k);
      const Real noise = sqrt(-2.0f * log(load<Real>(lanes))) *  // Box-Muller
                         cos(float(2 * kPi) * load<Real>(more_lanes));
      const Real deviation = exp(log_stds[k]), action = outputs[k] + deviation * noise;
      // From the rounded action, as the update will compute it.
      log_prob += gaussian_log_prob((action - outputs[k]) / deviation, log_stds[k]);
      store(lanes, action);
      for (int i = 0; i < count; ++i) actions[i * rollout.action_size + k] = lanes[i];
    }
  }
  store(lanes, log_prob);
  for (int i = 0; i < count; ++i) rollout.log_probs[first + i] = lanes[i];
}

}  // namespace pyacrl
