// The two action distributions. `outputs` holds one column of lanes per network output.
#pragma once

#include "pyacrl/lanes.h"
#include "rollout/noise.h"
#include "rollout/rollout.h"

namespace pyacrl {

inline constexpr float kHalfLogTwoPi = 0.9189385332046727f;
// The logit of a masked action. It is finite, so that its probability of 0 times its log is 0.
inline constexpr float kForbidden = -1e30f;

template <class Real>
struct Columns {
  const float* data;
  Index stride;
  PYACRL_HD Real operator[](int column) const { return load<Real>(data + column * stride); }
};

// The logits of `count` samples, one a lane, less the actions that their masks forbid.
template <class Real>
struct MaskedColumns {
  Columns<Real> logits;
  const std::uint8_t* masks;
  int mask_stride, count;

  PYACRL_HD Real operator[](int column) const {
    float allowed[kLanes<Real>];
    for (int i = 0; i < kLanes<Real>; ++i)
      allowed[i] = i < count ? masks[Index(i) * mask_stride + column] : 1;
    return select(load<Real>(allowed) > Real(0), logits[column], Real(kForbidden));
  }
};

// log softmax(x)[j] = (x[j] - peak) - log_total. Kept in two parts, since large logits would
// round their sum.
template <class Real>
struct Softmax {
  Real peak, log_total;

  template <class Logits>
  PYACRL_HD Softmax(const Logits& logits, int choices) : peak(logits[0]) {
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

// The choice within whose share of [0, 1] the threshold lies. Adds its log-probability to the sum.
template <class Real, class Logits>
PYACRL_HD Real choose(const Logits& logits, int choices, Real threshold, Real& log_prob_sum) {
  const Softmax<Real> softmax(logits, choices);
  Real below(0), action(0), log_prob = softmax.log_prob(logits[0]);
  for (int j = 0; j < choices; ++j) {
    const Real candidate = softmax.log_prob(logits[j]), probability = exp(candidate);
    // Rounding can leave the total under the threshold; that must not pick an impossible action.
    const Mask<Real> reached = (below <= threshold) && (probability > Real(0));
    action = select(reached, Real(float(j)), action);
    log_prob = select(reached, candidate, log_prob);
    below += probability;
  }
  log_prob_sum += log_prob;
  return action;
}

PYACRL_HD void look_up_masks(const Rollout& rollout, Index first, int count) {
  const MaskTable& table = rollout.mask_table;
  const double* states = table.env_states + first % rollout.envs;
  for (int i = 0; i < count; ++i) {
    const Index state = states[i] >= 0 && states[i] < double(table.states) ? Index(states[i]) : 0;
    for (int j = 0; j < rollout.action_choices; ++j)
      rollout.masks_at(first + i)[j] = table.masks[state * rollout.action_choices + j];
  }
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

  const auto keep = [&](auto* actions, int component) {
    actions += first * rollout.action_size + component;
    for (int i = 0; i < count; ++i) actions[i * rollout.action_size] = lanes[i];
  };

  Real log_prob(0);
  if (rollout.mask_table.masks) look_up_masks(rollout, first, count);
  for (int k = 0, column = 0; k < rollout.discrete_size; column += rollout.choices_of(k++)) {
    draw(k);
    const Columns<Real> logits{outputs.data + column * outputs.stride, outputs.stride};
    const Real threshold = load<Real>(lanes);
    if (rollout.action_masks) {
      const MaskedColumns<Real> masked{logits, rollout.masks_at(first) + column,
                                       rollout.action_choices, count};
      store(lanes, choose(masked, rollout.choices_of(k), threshold, log_prob));
    } else {
      store(lanes, choose(logits, rollout.choices_of(k), threshold, log_prob));
    }
    if (rollout.continuous_size())
      keep(static_cast<float*>(rollout.actions), k);
    else
      keep(static_cast<std::int64_t*>(rollout.actions), k);
  }
  for (int k = 0; k < rollout.continuous_size(); ++k) {
    draw(rollout.discrete_size + k);
    const Real noise = sqrt(-2.0f * log(load<Real>(lanes))) *  // Box-Muller
                       cos(float(2 * kPi) * load<Real>(more_lanes));
    const Real mean = outputs[rollout.action_choices + k];
    const Real deviation = exp(log_stds[k]), action = mean + deviation * noise;
    // From the rounded action, as the update will compute it.
    log_prob += gaussian_log_prob((action - mean) / deviation, log_stds[k]);
    store(lanes, action);
    keep(static_cast<float*>(rollout.actions), rollout.discrete_size + k);
  }
  store(lanes, log_prob);
  for (int i = 0; i < count; ++i) rollout.log_probs[first + i] = lanes[i];
}

}  // namespace pyacrl
