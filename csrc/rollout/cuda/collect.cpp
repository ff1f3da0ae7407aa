// Each step is a few kernels, and the one that runs the network draws the actions too.
#include "rollout/collect.h"

#include "net/cuda/network.h"
#include "rollout/sampling.h"

namespace pyacrl {

struct DrawAction {
  Rollout rollout;
  Index first_sample;

  PYACRL_HD void operator()(Index env, const HeadRows& head, const float* column,
                            int stride) const {
    sample_actions<float>(rollout, first_sample + env, 1, {column + head.policy * stride, stride},
                          {column + (head.log_std < 0 ? 0 : head.log_std) * stride, stride});
  }
};

void act(const Executor& executor, Network& network, const Rollout& rollout, Index step) {
  if (rollout.sequences.state_size)
    for_each(executor, rollout.envs, 0,
             [=] PYACRL_KERNEL(Index env) { begin_step(rollout, step, env); });
  static_cast<GpuNetwork&>(network).run(executor, acting_job(rollout, step), true,
                                        DrawAction{rollout, step * rollout.envs});
}

void collect(const Executor& executor, Network& network, const Rollout& rollout, const Envs& envs) {
  copy_bytes(executor, rollout.observations, envs.observations,
             rollout.envs * rollout.encoding.bytes());
  for (Index t = 0; t < rollout.steps; ++t) {
    if (executor.interrupted()) return;
    const Index row = t * rollout.envs;
    void* next = rollout.observations_at(row + rollout.envs);
    const Step step = envs.exchange(rollout, t, t + 1 < rollout.steps ? next : envs.observations);
    act(executor, network, rollout, t);
    envs.batch.step(executor, step);
    value_unstored(executor, network, rollout, envs.final_observations, rollout.final_values + row,
                   step.truncated);
    if (rollout.sequences.state_size)
      for_each(executor, rollout.envs, 0,
               [=] PYACRL_KERNEL(Index env) { end_step(rollout, t, env); });
  }
  value_unstored(executor, network, rollout, envs.observations, rollout.last_values, nullptr);
}

}  // namespace pyacrl
