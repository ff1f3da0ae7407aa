// A pole hinged on a cart (Barto, Sutton and Anderson, 1983). State: x, x', angle, angle'.
#pragma once

#include "pyacrl/env.h"

namespace pyacrl {

struct CartPole {
  static constexpr int kStateSize = 4, kObservationSize = 4, kActionSize = 1, kActionChoices = 2;
  static constexpr double kStepNanoseconds = 2.5;
  static constexpr double kTrackLimit = 2.4, kAngleLimit = 12 * 2 * kPi / 360;

  static EnvDescription describe() {
    return {.id = "CartPole-v1",
            .max_episode_steps = 500,
            .observation_low = {-2 * kTrackLimit, -INFINITY, -2 * kAngleLimit, -INFINITY},
            .observation_high = {2 * kTrackLimit, INFINITY, 2 * kAngleLimit, INFINITY},
            .keywords = {{"sutton_barto_reward", 0}},
            .reset_options = {{"low", -0.05}, {"high", 0.05}}};
  }
  Numbers keywords;

  PYACRL_HD void reset(double* state, Pcg64& random, const Numbers& options) const {
    for (int k = 0; k < kStateSize; ++k) state[k] = random.uniform(options[0], options[1]);
  }

  template <class Real>
  PYACRL_HD Outcome<Real> step(Real* state, const Real* action) const {
    constexpr double kGravity = 9.8, kPoleMass = 0.1, kPerMass = 1 / 1.1, kHalfLength = 0.5;
    constexpr double kMoment = kPoleMass * kHalfLength, kForce = 10, kDt = 0.02;
    const auto [sine, cosine] = sin_cos(state[2]);
    const Real force = 2 * kForce * action[0] - kForce;
    const Real push = (force + kMoment * state[3] * state[3] * sine) * kPerMass;
    const Real turn = (kGravity * sine - cosine * push) /
                      (kHalfLength * (4.0 / 3 - kPoleMass * kPerMass * cosine * cosine));
    state[0] += kDt * state[1];
    state[1] += kDt * (push - kMoment * kPerMass * turn * cosine);
    state[2] += kDt * state[3];
    state[3] += kDt * turn;

    const Mask<Real> fell =
        (abs(state[0]) > Real(kTrackLimit)) || (abs(state[2]) > Real(kAngleLimit));
    const bool pay_only_for_falling = keywords[0] != 0;
    return {pay_only_for_falling ? select(fell, Real(-1), Real(0)) : Real(1), fell};
  }

  template <class Real>
  PYACRL_HD void observe(const Real* state, Real* observation) const {
    for (int k = 0; k < kStateSize; ++k) observation[k] = state[k];
  }
};

}  // namespace pyacrl
