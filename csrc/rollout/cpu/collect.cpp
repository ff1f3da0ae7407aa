// Each thread takes a span of envs through the whole rollout, so that none waits for another.
#include "rollout/collect.h"

#include "net/cpu/network.h"
#include "rollout/sampling.h"

namespace pyacrl {
namespace {

Forward stored_values(const Rollout& rollout) {
  return {rollout.observations, rollout.samples(), nullptr, rollout.values, nullptr};
}

// The width that suits the network.
Index tile_width(Index envs) { return least(kSpan, round_up(ceil_div(envs, 2), 16)); }

template <class Body>
void each_span(const Executor& executor, Index envs, Index width, double nanoseconds,
               const Body& body) {
  run_tasks(executor, ceil_div(envs, width), nanoseconds, [&](Index i, int worker) {
    body(i * width, int(least(width, envs - i * width)), worker);
  });
}

// A separate critic with no memory steers nothing, so it can wait and take full tiles.
bool critic_waits(const CpuNetwork& network) {
  return network.tower_count() > 1 && network.architecture().state_size == 0;
}

// For `count` envs from `env`.
void act_tile(CpuNetwork& network, const Rollout& rollout, int worker, Index step, Index env,
              int count) {
  const Index row = step * rollout.envs, first = row + env;
  const Forward job = acting_job(rollout, step);
  for (int i = 0; rollout.sequences.state_size && i < count; ++i)
    begin_step(rollout, step, env + i);
  const HeadRows& head = network.tower(0).head();
  const float* outputs = network.run_tower(worker, 0, job, env, count);
  for (int i = 0; i < count; i += kFloats)
    sample_actions<Floats>(rollout, first + i, std::min(kFloats, count - i),
                           {outputs + head.policy * kTileRows + i, kTileRows},
                           {outputs + std::max(head.log_std, 0) * kTileRows + i, kTileRows});
  if (head.value >= 0) std::copy_n(outputs + head.value * kTileRows, count, rollout.values + first);
  if (network.tower_count() > 1 && !critic_waits(network)) {
    outputs = network.run_tower(worker, 1, job, env, count);
    std::copy_n(outputs + network.tower(1).head().value * kTileRows, count, rollout.values + first);
  }
}

void collect_span(const Executor& executor, CpuNetwork& network, const Rollout& rollout,
                  const Envs& envs, int worker, Index first, int count) {
  const Index bytes = rollout.encoding.bytes();
  StepCost& cost = envs.batch.cost;
  const double nanoseconds = network.forward_cost(kSpan) + count * cost.nanoseconds();
  const Index steps_per_poll = 1 + Index(1e5 / nanoseconds);
  for (Index t = 0, until_poll = 0; t < rollout.steps; ++t) {
    const bool polls = until_poll-- == 0;
    if (polls) {
      if (executor.interrupted()) return;
      until_poll = steps_per_poll;
    }
    const Index row = t * rollout.envs;
    std::memcpy(rollout.observations_at(row + first),
                static_cast<char*>(envs.observations) + first * bytes, count * bytes);
    act_tile(network, rollout, worker, t, first, count);
    const Step step = envs.exchange(rollout, t, envs.observations);
    if (polls && first == 0)
      cost.time(count, [&] { envs.batch.step_span(step, first, count); });
    else
      envs.batch.step_span(step, first, count);
    if (envs.batch.has_failed()) return;
    if (std::memchr(step.truncated + first, 1, count)) {
      float* values = rollout.final_values + row;
      network.forward_tile(worker,
                           {envs.final_observations, rollout.envs, nullptr, values, step.truncated,
                            recall_carried(rollout)},
                           first, count);
      for (Index env = first; env < first + count; ++env)
        if (step.truncated[env]) rollout.invalidate_nonfinite(envs.final_observations, env, values);
    }
    for (int i = 0; rollout.sequences.state_size && i < count; ++i) end_step(rollout, t, first + i);
  }
}

void act_on_threads(const Executor& executor, CpuNetwork& network, const Rollout& rollout,
                    Index step) {
  network.reserve_workspaces(executor);
  const Index row = step * rollout.envs;
  each_span(executor, rollout.envs, tile_width(rollout.envs), network.forward_cost(rollout.envs),
            [&](Index first, int count, int worker) {
              act_tile(network, rollout, worker, step, first, count);
              if (critic_waits(network))
                network.forward_tile(worker, stored_values(rollout), row + first, count);
            });
}

void collect_on_threads(const Executor& executor, CpuNetwork& network, const Rollout& rollout,
                        const Envs& envs) {
  network.reserve_workspaces(executor);
  const StepCost& cost = envs.batch.cost;
  const Index width = cost.span_width(rollout.envs, executor.threads, tile_width(rollout.envs));
  const double nanoseconds =
      network.forward_cost(rollout.samples()) + double(rollout.samples()) * cost.nanoseconds();
  each_span(executor, rollout.envs, width, nanoseconds, [&](Index first, int count, int worker) {
    collect_span(executor, network, rollout, envs, worker, first, count);
  });
  envs.batch.raise_failure();
  if (critic_waits(network)) network.forward(executor, stored_values(rollout));
  value_unstored(executor, network, rollout, envs.observations, rollout.last_values, nullptr);
}

}  // namespace

void act(const Executor& executor, Network& any, const Rollout& rollout, Index step) {
  auto& network = static_cast<CpuNetwork&>(any);
  network.timer().run(executor, [&](const Executor& chosen) {
    act_on_threads(chosen, network, rollout, step);
    return rollout.envs;
  });
}

void collect(const Executor& executor, Network& any, const Rollout& rollout, const Envs& envs) {
  auto& network = static_cast<CpuNetwork&>(any);
  network.timer().run(executor, [&](const Executor& chosen) {
    collect_on_threads(chosen, network, rollout, envs);
    return rollout.samples();
  });
}

}  // namespace pyacrl
