// @ID@: walk along a corridor to the coin, on a floor that is sometimes slippery.
#pragma once

#include "pyacrl/host/env.h"

namespace user {

using namespace pyacrl::host;

struct Env {
  struct State {
    int position, coin, slips;
  };

  int length;
  double slip_chance;

  explicit Env(Keywords& keywords)
      : length(keywords.integer("length", 8)), slip_chance(keywords.number("slip_chance", 0.1)) {
    if (length < 3) throw std::invalid_argument("length must be at least 3");
  }

  Description describe() const {
    return {.id = "@ID@",
            .max_episode_steps = 50,
            .observation_space = dict({{"position", discrete(length)}, {"coin", discrete(length)}}),
            .action_space = discrete(2),
            .info = {{"slips", As::integer}}};
  }

  void reset(State& state, Random& random) const {
    state.position = length / 2;
    state.coin = random.integers(0, 2) * (length - 1);
  }

  Outcome step(State& state, std::span<const std::int64_t> action, Random& random) const {
    if (random.unit() < slip_chance)
      ++state.slips;
    else
      state.position = std::clamp(state.position + (action[0] ? 1 : -1), 0, length - 1);
    if (state.position == state.coin) return {.reward = 1, .terminated = true};
    return {.reward = -0.05};
  }

  void observe(const State& state, Observation& observation) const {
    observation["position"] = state.position;
    observation["coin"] = state.coin;
  }

  // Leave this out if every action is always allowed.
  void mask(const State& state, std::span<bool> allowed) const {
    allowed[0] = state.position > 0;
    allowed[1] = state.position < length - 1;
  }

  // Leave this out if there is no info.
  void report(const State& state, Info& info) const { info["slips"] = state.slips; }
};

}  // namespace user
