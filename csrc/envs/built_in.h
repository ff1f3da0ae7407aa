// The envs that every back end holds.
#pragma once

#include "pyacrl/env_batch.h"

namespace pyacrl {

// A finite MDP in borrowed arrays. Each action in each state has the same number of outcomes.
struct Table {
  int states, actions, outcomes, feature_size;
  const double* start_thresholds;  // [states]: running sums of probabilities, as are `thresholds`
  // Each is [states, actions, outcomes].
  const double *thresholds, *probabilities, *rewards;
  const std::int32_t* next_states;
  const std::uint8_t* terminated;
  const float* features;  // [states, feature size]; if null, the state's index is observed
};

const std::vector<EnvType>& built_in_envs();
EnvType tabular_env_type(const Table&);

}  // namespace pyacrl
