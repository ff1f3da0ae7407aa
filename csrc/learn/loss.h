// The one loss and its gradient with respect to a head's outputs. The twin of pyacrl/losses.py.
#pragma once

#include "learn/settings.h"
#include "net/architecture.h"
#include "rollout/sampling.h"

namespace pyacrl {

// What the loss needs to know of the minibatch as a whole.
struct BatchScale {
  float weight;  // of one sample in a mean
  float advantage_mean, advantage_scale;
  float clip_range, ent_coef;  // as their schedules have them now
};

// A run of samples as columns of `stride` floats.
struct LossTile {
  enum Input { kLogProb, kAdvantage, kReturn, kValue, kActions };  // then any action masks

  float* outputs;  // the head's, replaced by the gradient
  float* inputs;   // input_columns() of them
  float* terms;    // kLossTerms columns of running sums
  int stride;

  static int input_columns(const Rollout& rollout) {
    return kActions + rollout.action_size + (rollout.action_masks ? rollout.action_choices : 0);
  }

  PYACRL_HD void fetch(const Rollout& rollout, const HeadRows& head, const LossSettings& settings,
                       Index sample, int i) const {
    float* to = inputs + i;
    if (head.value >= 0) {
      to[kReturn * stride] = rollout.returns[sample];
      to[kValue * stride] = is_finite(settings.clip_range_vf) ? rollout.values[sample] : 0;
    }
    if (head.policy < 0) return;
    to[kLogProb * stride] = rollout.log_probs[sample];
    to[kAdvantage * stride] = rollout.advantages[sample];
    for (int k = 0; k < rollout.action_size; ++k)
      to[(kActions + k) * stride] = rollout.action(sample, k);
    for (int j = 0; rollout.action_masks && j < rollout.action_choices; ++j)
      to[(kActions + rollout.action_size + j) * stride] = rollout.masks_at(sample)[j];
  }
};

// The samples of a tile from `first`, one a lane. Lanes that are not `live` get a zero gradient.
template <class Real>
class LossLanes {
 public:
  PYACRL_HD LossLanes(const LossTile& tile, int first, Mask<Real> live,
                      const LossSettings& settings, const BatchScale& batch)
      : tile_(tile), first_(first), live_(live), settings_(settings), batch_(batch) {}

  PYACRL_HD void differentiate(const Rollout& rollout, const HeadRows& head) const {
    if (head.policy >= 0) policy(rollout, head);
    if (head.value >= 0) value(head.value);
  }

 private:
  PYACRL_HD Real input(int column) const {
    return load<Real>(tile_.inputs + column * tile_.stride + first_);
  }
  PYACRL_HD float* output(int row) const { return tile_.outputs + row * tile_.stride + first_; }
  PYACRL_HD Real masked(Real x) const { return select(live_, x, Real(0)); }
  PYACRL_HD void set_gradient(int row, Real x) const {
    store(output(row), masked(x * batch_.weight));
  }
  PYACRL_HD void add(LossTerm term, Real x) const {
    float* sum = tile_.terms + term * tile_.stride + first_;
    store(sum, load<Real>(sum) + masked(x));
  }

  // Returns d loss / d log_prob.
  PYACRL_HD Real surrogate(Real log_prob) const {
    const Real advantage =
        (input(LossTile::kAdvantage) - batch_.advantage_mean) * batch_.advantage_scale;
    const Real log_ratio = log_prob - input(LossTile::kLogProb), ratio = exp(log_ratio);
    add(kApproxKl, (ratio - 1.0f) - log_ratio);
    if (!settings_.use_ratio) {
      add(kPolicyLoss, -log_prob * advantage);
      return -advantage;
    }
    const Real plain = advantage * ratio;
    const Real bounded = advantage * clip(ratio, 1 - batch_.clip_range, 1 + batch_.clip_range);
    add(kPolicyLoss, -at_most(plain, bounded));
    add(kClipped, select(abs(ratio - 1.0f) > Real(batch_.clip_range), Real(1), Real(0)));
    return select(bounded < plain, Real(0), -plain);
  }

  // One component of a discrete action.
  struct Choice {
    Softmax<Real> softmax;
    Real action, log_prob, entropy;
  };

  PYACRL_HD Choice measure(int row, int choices, int component) const {
    const Columns<Real> logits{output(row), tile_.stride};
    Choice choice{{logits, choices}, input(LossTile::kActions + component), Real(0), Real(0)};
    for (int j = 0; j < choices; ++j) {
      const Real candidate = choice.softmax.log_prob(logits[j]);
      choice.log_prob = select(choice.action == Real(float(j)), candidate, choice.log_prob);
      choice.entropy -= exp(candidate) * candidate;
    }
    return choice;
  }

  // An action's components are independent, so their log-probabilities and entropies add up.
  PYACRL_HD void policy(const Rollout& rollout, const HeadRows& head) const {
    Real log_prob(0), entropy(0);
    if (rollout.discrete_size == 0) {
      measure_gaussian(rollout, head, log_prob, entropy);
      add(kEntropy, entropy);
      return differentiate_gaussian(rollout, head, surrogate(log_prob));
    }
    int row = head.policy;
    for (int j = 0; rollout.action_masks && j < rollout.action_choices; ++j) {
      const Real allowed = input(LossTile::kActions + rollout.action_size + j);
      store(output(row + j),
            select(allowed > Real(0), load<Real>(output(row + j)), Real(kForbidden)));
    }
    Choice choice = measure(row, rollout.choices_of(0), 0);
    log_prob = choice.log_prob, entropy = choice.entropy;
    for (int k = 1; k < rollout.discrete_size; ++k) {
      row += rollout.choices_of(k - 1);
      choice = measure(row, rollout.choices_of(k), k);
      log_prob += choice.log_prob;
      entropy += choice.entropy;
    }
    measure_gaussian(rollout, head, log_prob, entropy);
    add(kEntropy, entropy);
    const Real slope = surrogate(log_prob);
    differentiate_gaussian(rollout, head, slope);
    // Last component first: it is the one still at hand, and most often the only one.
    for (int k = rollout.discrete_size - 1;; choice = measure(row, rollout.choices_of(k), k)) {
      for (int j = 0, choices = rollout.choices_of(k); j < choices; ++j) {
        const Real candidate = choice.softmax.log_prob(load<Real>(output(row + j)));
        const Real probability = exp(candidate);
        const Real taken = select(choice.action == Real(float(j)), Real(1), Real(0));
        set_gradient(row + j, slope * (taken - probability) +
                                  batch_.ent_coef * probability * (candidate + choice.entropy));
      }
      if (--k < 0) return;
      row -= rollout.choices_of(k);
    }
  }

  // Of continuous component k from its mean.
  PYACRL_HD Real distance(const Rollout& rollout, const HeadRows& head, int k) const {
    return input(LossTile::kActions + rollout.discrete_size + k) -
           load<Real>(output(head.policy + rollout.action_choices + k));
  }

  PYACRL_HD void measure_gaussian(const Rollout& rollout, const HeadRows& head, Real& log_prob,
                                  Real& entropy) const {
    for (int k = 0; k < rollout.continuous_size(); ++k) {
      const Real log_std = load<Real>(output(head.log_std + k));
      log_prob += gaussian_log_prob(distance(rollout, head, k) / exp(log_std), log_std);
      entropy += log_std + (0.5f + kHalfLogTwoPi);
    }
  }

  PYACRL_HD void differentiate_gaussian(const Rollout& rollout, const HeadRows& head,
                                        Real slope) const {
    for (int k = 0; k < rollout.continuous_size(); ++k) {
      const Real deviation = exp(load<Real>(output(head.log_std + k)));
      const Real deviations = distance(rollout, head, k) / deviation;
      set_gradient(head.policy + rollout.action_choices + k, slope * deviations / deviation);
      set_gradient(head.log_std + k, slope * (deviations * deviations - 1.0f) - batch_.ent_coef);
    }
  }

  PYACRL_HD void value(int row) const {
    const Real predicted = load<Real>(output(row)), old = input(LossTile::kValue);
    const Real limit(settings_.clip_range_vf);
    const Mask<Real> held = abs(predicted - old) > limit;
    const Real error = select(held, old + clip(predicted - old, -limit, limit), predicted) -
                       input(LossTile::kReturn);
    add(kValueLoss, error * error);
    set_gradient(row, select(held, Real(0), 2 * settings_.vf_coef * error));
  }

  const LossTile& tile_;
  int first_;
  Mask<Real> live_;
  const LossSettings& settings_;
  const BatchScale& batch_;
};

}  // namespace pyacrl
