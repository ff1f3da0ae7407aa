// Two hanging links, driven at the elbow (Sutton and Barto's equations). State: two angles, two
// speeds.
#pragma once

#include "pyacrl/env.h"

namespace pyacrl {

struct Acrobot {
  static constexpr int kStateSize = 4, kObservationSize = 6, kActionSize = 1, kActionChoices = 3;
  static constexpr double kStepNanoseconds = 20;
  static constexpr double kMaxShoulderSpeed = 4 * kPi, kMaxElbowSpeed = 9 * kPi;

  static EnvDescription describe() {
    return {.id = "Acrobot-v1",
            .max_episode_steps = 500,
            .observation_low = {-1, -1, -1, -1, -kMaxShoulderSpeed, -kMaxElbowSpeed},
            .observation_high = {1, 1, 1, 1, kMaxShoulderSpeed, kMaxElbowSpeed},
            .reset_options = {{"low", -0.1}, {"high", 0.1}}};
  }
  Numbers keywords;

  PYACRL_HD void reset(double* state, Pcg64& random, const Numbers& options) const {
    for (int k = 0; k < kStateSize; ++k)
      state[k] = round_to_float(random.uniform(options[0], options[1]));
  }

  // Unit masses, lengths and moments of inertia, with each centre of mass half way along its link.
  template <class Real>
  PYACRL_HD static void rates(const Real* state, Real torque, Real* rate) {
    constexpr double kGravity = 9.8, kElbowInertia = 1.25;
    const auto [sin1, cos1] = sin_cos(state[0]);
    const auto [sin2, cos2] = sin_cos(state[1]);
    const Real per_inertia = 1.0 / (3.5 + cos2), coupling = kElbowInertia + 0.5 * cos2;
    const Real elbow_load = 0.5 * kGravity * (sin1 * cos2 + cos1 * sin2);
    const Real shoulder_load =
        1.5 * kGravity * sin1 + elbow_load - sin2 * state[3] * (0.5 * state[3] + state[2]);
    const Real share = coupling * per_inertia;
    rate[0] = state[2];
    rate[1] = state[3];
    rate[3] = (torque + share * shoulder_load - 0.5 * state[2] * state[2] * sin2 - elbow_load) /
              (kElbowInertia - share * coupling);
    rate[2] = -(coupling * rate[3] + shoulder_load) * per_inertia;
  }

  template <class Real>
  PYACRL_HD Outcome<Real> step(Real* state, const Real* action) const {
    constexpr double kDt = 0.2;
    Real probe[kStateSize], rate[kStateSize], total[kStateSize];
    for (int k = 0; k < kStateSize; ++k) probe[k] = state[k], total[k] = Real(0);
    for (int stage = 0; stage < 4; ++stage) {  // classic Runge-Kutta
      rates(probe, action[0] - 1.0, rate);
      for (int k = 0; k < kStateSize; ++k) {
        total[k] += (stage == 0 || stage == 3 ? 1.0 : 2.0) * rate[k];
        probe[k] = state[k] + (stage < 2 ? kDt / 2 : kDt) * rate[k];
      }
    }
    for (int k = 0; k < kStateSize; ++k) state[k] += kDt / 6 * total[k];
    state[0] = wrap_angle(state[0]);
    state[1] = wrap_angle(state[1]);
    state[2] = clip(state[2], -kMaxShoulderSpeed, kMaxShoulderSpeed);
    state[3] = clip(state[3], -kMaxElbowSpeed, kMaxElbowSpeed);

    const Mask<Real> high_enough = -cos(state[0]) - cos(state[0] + state[1]) > Real(1);
    return {select(high_enough, Real(0), Real(-1)), high_enough};
  }

  template <class Real>
  PYACRL_HD void observe(const Real* state, Real* observation) const {
    for (int joint = 0; joint < 2; ++joint) {
      const auto [sine, cosine] = sin_cos(state[joint]);
      observation[2 * joint] = cosine;
      observation[2 * joint + 1] = sine;
      observation[4 + joint] = state[2 + joint];
    }
  }
};

}  // namespace pyacrl
