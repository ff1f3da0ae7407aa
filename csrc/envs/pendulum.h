// Swing a pendulum upright with a weak motor. State: angle from upright (unwrapped), speed.
#pragma once

#include "pyacrl/env.h"

namespace pyacrl {

struct Pendulum {
  static constexpr int kStateSize = 2, kObservationSize = 3, kActionSize = 1, kActionChoices = 0;
  static constexpr double kStepNanoseconds = 3.5;
  static constexpr double kMaxSpeed = 8, kMaxTorque = 2;

  static EnvDescription describe() {
    return {.id = "Pendulum-v1",
            .max_episode_steps = 200,
            .observation_low = {-1, -1, -kMaxSpeed},
            .observation_high = {1, 1, kMaxSpeed},
            .action_low = {-kMaxTorque},
            .action_high = {kMaxTorque},
            .keywords = {{"g", 10}},
            .reset_options = {{"x_init", kPi}, {"y_init", 1}}};
  }
  Numbers keywords;

  PYACRL_HD void reset(double* state, Pcg64& random, const Numbers& options) const {
    for (int k = 0; k < kStateSize; ++k) state[k] = random.uniform(-options[k], options[k]);
  }

  template <class Real>
  PYACRL_HD Outcome<Real> step(Real* state, const Real* action) const {
    constexpr double kDt = 0.05;
    const double gravity = keywords[0];
    const Real torque = clip(action[0], -kMaxTorque, kMaxTorque), tilt = wrap_angle(state[0]);
    const Real effort = round_to_float(double(0.001f) * round_to_float(torque * torque));
    const Real cost = tilt * tilt + 0.1 * (state[1] * state[1]) + effort;

    const Real acceleration = 1.5 * gravity * sin(state[0]) + round_to_float(3.0 * torque);
    state[1] = clip(state[1] + acceleration * kDt, -kMaxSpeed, kMaxSpeed);
    state[0] += state[1] * kDt;
    return {-cost, Mask<Real>(false)};
  }

  template <class Real>
  PYACRL_HD void observe(const Real* state, Real* observation) const {
    const auto [sine, cosine] = sin_cos(state[0]);
    observation[0] = cosine;
    observation[1] = sine;
    observation[2] = state[1];
  }
};

}  // namespace pyacrl
