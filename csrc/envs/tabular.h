// Any finite MDP, read from a table. State: the state's index, and the probability of the outcome
// that led there.
#pragma once

#include "envs/built_in.h"
#include "pyacrl/env.h"

namespace pyacrl {

struct Tabular {
  static constexpr int kStateSize = 2, kActionSize = 1;
  static constexpr int kActionChoices = 1;  // discrete; the table says how many
  static constexpr int kInfoVariable = 1;
  static constexpr double kStepNanoseconds = 8;

  Table table;

  // The first of `count` thresholds that exceeds one draw. Gymnasium draws even if it has no
  // choice.
  PYACRL_HD static int pick(const double* thresholds, int count, Pcg64& random) {
    const double draw = random.unit();
    int first = 0;
    for (; count > 1; count -= count / 2)
      first += (thresholds[first + count / 2 - 1] <= draw) * (count / 2);
    return first;
  }

  // Users can write to the state, and nothing that they write may lead outside the table.
  PYACRL_HD static Index below(int limit, double index) {
    return index >= 0 && index < limit ? Index(index) : 0;
  }

  PYACRL_HD void reset(double* state, Pcg64& random, const Numbers&) const {
    state[0] = pick(table.start_thresholds, table.states, random);
    state[1] = 1;
  }

  PYACRL_HD Outcome<double> step(double* state, const double* action, Pcg64& random) const {
    const Index choice =
        below(table.states, state[0]) * table.actions + below(table.actions, *action);
    const Index first = choice * table.outcomes;
    const Index outcome = first + pick(table.thresholds + first, table.outcomes, random);
    state[0] = table.next_states[outcome];
    state[1] = table.probabilities[outcome];
    return {table.rewards[outcome], table.terminated[outcome] != 0};
  }

  PYACRL_HD void write_observation(const double* state, void* observations, Index i) const {
    const Index index = below(table.states, state[0]), size = table.feature_size;
    if (!table.features) static_cast<std::int64_t*>(observations)[i] = index;
    for (Index k = 0; k < size; ++k)
      static_cast<float*>(observations)[i * size + k] = table.features[index * size + k];
  }
};

}  // namespace pyacrl
