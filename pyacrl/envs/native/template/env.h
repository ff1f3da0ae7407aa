// @ID@: steer a point to the origin. State: position, speed.
#pragma once

#include "pyacrl/env.h"

namespace user {

using namespace pyacrl;

struct Env {
  static constexpr int kStateSize = 2, kObservationSize = 2;
  // For continuous actions, set kActionChoices to 0 and describe action_low and action_high.
  static constexpr int kActionSize = 1, kActionChoices = 3;
  static constexpr double kStepNanoseconds = 2;  // roughly; decides when threads pay

  static EnvDescription describe() {
    return {.id = "@ID@",
            .max_episode_steps = 100,
            .observation_low = {-2, -1},
            .observation_high = {2, 1},
            .keywords = {{"force", 0.1}},
            .reset_options = {{"low", -1}, {"high", 1}}};
  }
  Numbers keywords;

  PYACRL_HD void reset(double* state, Pcg64& random, const Numbers& options) const {
    state[0] = random.uniform(options[0], options[1]);
    state[1] = 0;
  }

  // `Real` holds several envs at once, so choose with `select`. For ordinary `if`s, drop the
  // template line and write `double` for `Real`.
  template <class Real>
  PYACRL_HD Outcome<Real> step(Real* state, const Real* action) const {
    state[1] = clip(state[1] + keywords[0] * (action[0] - 1.0), -1, 1);
    state[0] = clip(state[0] + 0.2 * state[1], -2, 2);
    const Mask<Real> arrived = abs(state[0]) + abs(state[1]) < Real(0.15);
    return {select(arrived, Real(1), -0.1 * abs(state[0])), arrived};
  }

  template <class Real>
  PYACRL_HD void observe(const Real* state, Real* observation) const {
    observation[0] = state[0];
    observation[1] = state[1];
  }
};

}  // namespace user
