// Inventory-v0: order three products that arrive two weeks later. Demand is Poisson around a
// table's. A seed gives the same episodes as examples/envs/inventory.py, its Python version.
#pragma once

#include <numbers>

#include "pyacrl/host/env.h"

namespace inventory {

using namespace pyacrl::host;

constexpr int kProducts = 3, kMostOrdered = 4, kCapacity = 20, kWeeks = 52, kSeasons = 13;

inline Table seasonal_demand(int weeks = 8760) {
  Table demand({weeks, kProducts});
  for (int week = 0; week < weeks; ++week)
    for (int i = 0; i < kProducts; ++i)
      demand(week, i) = 2 + 1.5 * std::sin(week * 2 * std::numbers::pi / kSeasons + i);
  return demand;
}

struct Env {
  struct State {
    std::int64_t start, week, lost;
    std::int64_t stock[kProducts] = {4, 4, 4}, on_order[2][kProducts];
  };

  Table demand;
  double holding_cost;

  explicit Env(Keywords& keywords)
      : demand(keywords.table("demand", seasonal_demand())),
        holding_cost(keywords.number("holding_cost", 0.1)) {
    if (demand.shape()[0] <= kWeeks || demand.shape()[1] != kProducts)
      throw std::invalid_argument("demand needs over 52 rows of 3 products");
  }

  Description describe() const {
    constexpr int kChoices = kMostOrdered + 1;
    return {.id = "Inventory-v0",
            .observation_space = dict({{"stock", box(0, kCapacity, {kProducts})},
                                       {"on_order", box(0, kMostOrdered, {2, kProducts})},
                                       {"season", discrete(kSeasons)}}),
            .action_space = multi_discrete({kChoices, kChoices, kChoices}),
            .info = {{"lost", As::integer}, {"is_success", As::flag}}};
  }

  void reset(State& state, Random& random) const {
    state.start = random.integers(0, demand.shape()[0] - kWeeks);
  }

  Outcome step(State& state, std::span<const std::int64_t> action, Random& random) const {
    std::int64_t units = 0, orders = 0;
    for (int i = 0; i < kProducts; ++i) {
      state.stock[i] += state.on_order[0][i];
      state.on_order[0][i] = state.on_order[1][i];
      state.on_order[1][i] = action[i];
      units += action[i];
      orders += action[i] > 0;
    }
    double reward = -0.4 * units - 0.5 * orders;
    for (int i = 0; i < kProducts; ++i) {
      const std::int64_t wanted = random.poisson(demand(state.start + state.week, i));
      const std::int64_t sold = std::min(wanted, state.stock[i]);
      state.stock[i] -= sold;
      state.lost += wanted - sold;
      reward += sold - holding_cost * state.stock[i];
    }
    return {.reward = reward, .truncated = ++state.week == kWeeks};
  }

  void observe(const State& state, Observation& observation) const {
    observation["stock"] = state.stock;
    observation["on_order"] = state.on_order;
    observation["season"] = (state.start + state.week) % kSeasons;
  }

  void mask(const State& state, std::span<bool> allowed) const {
    for (int i = 0; i < kProducts; ++i) {
      const auto room = kCapacity - state.stock[i] - state.on_order[0][i] - state.on_order[1][i];
      for (int units = 0; units <= kMostOrdered; ++units)
        allowed[i * (kMostOrdered + 1) + units] = units <= room;
    }
  }

  void report(const State& state, Info& info) const {
    if (state.week == 0) return;
    info["lost"] = state.lost;
    info["is_success"] = state.lost < 30;
  }
};

}  // namespace inventory
