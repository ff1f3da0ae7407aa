// How a recurrent policy's state goes from one step of a rollout to the next.
#pragma once

#include "net/network.h"
#include "rollout/rollout.h"

namespace pyacrl {

// Before acting: notes what the update needs to replay this step.
PYACRL_HD void begin_step(const Rollout& rollout, Index step, Index env) {
  const Sequences& sequences = rollout.sequences;
  sequences.episode_starts[step * rollout.envs + env] = !sequences.is_mid_episode[env];
  sequences.is_mid_episode[env] = true;  // so that a final observation is valued with its state
  if (step % sequences.length != 0) return;
  const Index size = sequences.state_size, sequence = step / sequences.length * rollout.envs + env;
  for (Index k = 0; k < size; ++k)
    sequences.states[sequence * size + k] = sequences.carried_states[env * size + k];
}

// After the env's step, and after valuing any final observation.
PYACRL_HD void end_step(const Rollout& rollout, Index step, Index env) {
  const Index sample = step * rollout.envs + env;
  rollout.sequences.is_mid_episode[env] = !(rollout.terminated[sample] | rollout.truncated[sample]);
}

// The pass that acts on row `step`, and moves the state on.
inline Forward acting_job(const Rollout& rollout, Index step) {
  const Sequences& sequences = rollout.sequences;
  const Index row = step * rollout.envs;
  Forward job{rollout.observations_at(row), rollout.envs, nullptr, rollout.values + row, nullptr};
  if (float* state = sequences.carried_states)
    job.recall = {state, sequences.episode_starts + row, true, state};
  return job;
}

// For a look at each env's next observation that leaves the state as it is.
inline Recall recall_carried(const Rollout& rollout) {
  return {rollout.sequences.carried_states, rollout.sequences.is_mid_episode, false, nullptr};
}

}  // namespace pyacrl
