// Acting and collecting with a network.
#pragma once

#include "net/network.h"
#include "pyacrl/env_batch.h"
#include "rollout/carried_state.h"

namespace pyacrl {

struct Envs {
  EnvStepper& batch;
  void* observations;  // goes in as the rollout's first row and comes out as the next one's
  void* final_observations;

  // How row `step` of a rollout is exchanged with them.
  Step exchange(const Rollout& rollout, Index step, void* next_observations) const {
    const Index row = step * rollout.envs;
    return {Autoreset::same_step,   true,    rollout.actions_at(row), next_observations,
            final_observations,     nullptr, rollout.rewards + row,   rollout.terminated + row,
            rollout.truncated + row};
  }
};

// Fills row `step` of actions, log_probs and values from that row's observations.
void act(const Executor&, Network&, const Rollout&, Index step);
// Fills the whole rollout.
void collect(const Executor&, Network&, const Rollout&, const Envs&);

// Fills `values` from one observation of each env that the rollout does not store.
inline void value_unstored(const Executor& executor, Network& network, const Rollout& rollout,
                           const void* observations, float* values, const std::uint8_t* needed) {
  network.forward(executor,
                  {observations, rollout.envs, nullptr, values, needed, recall_carried(rollout)});
  invalidate_nonfinite(executor, rollout, observations, values);
}

}  // namespace pyacrl
