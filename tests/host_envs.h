// Envs for tests/test_host_envs.py.
#pragma once

#include <array>

#include "pyacrl/host/env.h"

using namespace pyacrl::host;

// Shows its draws and its action. `fault` picks a mistake to make in a step.
struct Draws {
  struct State {
    std::array<double, 8> drawn;
    bool has_stepped;
  };
  std::int64_t fault;
  Table weights;

  explicit Draws(Keywords& keywords)
      : fault(keywords.integer("fault", 0)), weights(keywords.table("weights", {{2}, {1, 1}})) {}

  Description describe() const {
    return {.id = "Draws-v0",
            .max_episode_steps = 5,
            .observation_space =
                dict({{"drawn", box(-INFINITY, INFINITY, {8})}, {"pair", multi_discrete({2, 3})}}),
            .action_space = box({-1, 0}, {1, 2}),
            .info = {{"normal"}}};
  }
  void reset(State&, Random&) const {}
  Outcome step(State& state, std::span<const float> action, Random& random) const {
    state = {{random.normal(1, 2), double(random.integers(-3, 4)), double(random.poisson(3)),
              double(random.poisson(500)), random.exponential(2), random.uniform(2, 3),
              double(random.integers(0, 1LL << 40)), action[1]},
             true};
    if (fault == 1) throw std::runtime_error("the warehouse is on fire");
    if (fault == 2) random.poisson(-1);
    return {weights(0) * action[0] + weights(fault == 3 ? 2 : 1)};
  }
  void observe(const State& state, Observation& observation) const {
    const std::int64_t mistake = state.has_stepped ? fault : 0;
    observation["drawn"] = state.drawn;
    if (mistake == 4) return;
    if (mistake == 5) observation["pair"] = 1;
    if (mistake == 6) observation["pear"] = 1;
    observation["pair"] = {double(state.has_stepped), mistake == 7 ? 3.0 : 2.0};
  }
  void report(const State& state, Info& info) const { info["normal"] = state.drawn[0]; }
};

// A dot that moves down a row at each step, in the column that the action names. `is_blind` shows
// only a number for the row.
struct Dot {
  struct State {
    std::uint8_t pixels[10][12][3];
    int row;
  };
  bool is_blind;

  explicit Dot(Keywords& keywords) : is_blind(keywords.integer("is_blind", 0)) {}

  Description describe() const {
    return {.id = "Dot-v0",
            .observation_space = is_blind ? discrete(301) : image(10, 12, 3),
            .action_space = discrete(12)};
  }
  void reset(State&, Random&) const {}
  Outcome step(State& state, std::span<const std::int64_t> action, Random&) const {
    state.pixels[state.row][action[0]][1] = 200;
    return {1, ++state.row == 10};
  }
  void observe(const State& state, Observation& observation) const {
    if (is_blind)
      observation = 290 + state.row;
    else
      observation = state.pixels;
  }
};
