// An underpowered car in a valley (Moore, 1990), with three throttle settings or a continuous one.
// State: position, speed.
#pragma once

#include "pyacrl/env.h"

namespace pyacrl {

struct Valley {
  static constexpr int kStateSize = 2, kObservationSize = 2, kActionSize = 1;
  static constexpr double kStepNanoseconds = 2.5;
  static constexpr double kLeft = -1.2, kRight = 0.6, kMaxSpeed = 0.07, kGravity = 0.0025;

  static EnvDescription describe(const char* id, int max_episode_steps) {
    return {.id = id,
            .max_episode_steps = max_episode_steps,
            .observation_low = {kLeft, -kMaxSpeed},
            .observation_high = {kRight, kMaxSpeed},
            .keywords = {{"goal_velocity", 0}},
            .reset_options = {{"low", -0.6}, {"high", -0.4}}};
  }

  PYACRL_HD void reset(double* state, Pcg64& random, const Numbers& options) const {
    state[0] = random.uniform(options[0], options[1]);
    state[1] = 0;
  }

  // Moves the car and says whether it arrived. `round` brings a number to the state's precision.
  template <class Real, class Round>
  PYACRL_HD static Mask<Real> move(Real* state, Real speed, double goal, double goal_speed,
                                   const Round& round) {
    const Real left = round(Real(kLeft)), max_speed = round(Real(kMaxSpeed));
    speed = clip(speed, -max_speed, max_speed);
    state[0] = clip(round(state[0] + speed), left, round(Real(kRight)));
    state[1] = round(select((state[0] == left) && (speed < Real(0)), Real(0), speed));
    return (state[0] >= round(Real(goal))) && (state[1] >= round(Real(goal_speed)));
  }

  template <class Real>
  PYACRL_HD void observe(const Real* state, Real* observation) const {
    for (int k = 0; k < kStateSize; ++k) observation[k] = state[k];
  }
};

struct MountainCar : Valley {
  static constexpr int kActionChoices = 3;

  static EnvDescription describe() { return Valley::describe("MountainCar-v0", 200); }
  Numbers keywords;

  template <class Real>
  PYACRL_HD Outcome<Real> step(Real* state, const Real* action) const {
    const Real push = (action[0] - 1.0) * 0.001 - kGravity * cos(3.0 * state[0]);
    return {Real(-1), move(state, state[1] + push, 0.5, keywords[0], [](Real x) { return x; })};
  }
};

struct MountainCarContinuous : Valley {
  static constexpr int kActionChoices = 0;

  static EnvDescription describe() {
    EnvDescription description = Valley::describe("MountainCarContinuous-v0", 999);
    description.action_low = {-1};
    description.action_high = {1};
    return description;
  }
  Numbers keywords;

  // Gymnasium's state is float64 after a reset and float32 after a step, and its push is float32
  // unless the throttle was clipped. Each rounding here is one of those.
  template <class Real>
  PYACRL_HD Outcome<Real> step(Real* state, const Real* action) const {
    constexpr double kPower = 0.0015;
    const auto round = [](Real x) { return round_to_float(x); };
    const Mask<Real> just_reset = round(state[0]) != state[0];
    const auto as_state = [&](Real x) { return select(just_reset, x, round(x)); };

    const Real throttle = clip(action[0], -1, 1), pull = kGravity * cos(as_state(3.0 * state[0]));
    const Real push =
        select(throttle == action[0], round(round(throttle * double(float(kPower))) - round(pull)),
               as_state(throttle * kPower - pull));
    const Mask<Real> arrived = move(state, as_state(state[1] + push), 0.45, keywords[0], round);
    return {select(arrived, Real(100), Real(0)) - action[0] * action[0] * 0.1, arrived};
  }
};

}  // namespace pyacrl
