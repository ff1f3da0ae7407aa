#include "net/cpu/network.h"

namespace pyacrl {
namespace {

constexpr Index kGroupWeights = 8192;

bool was_interrupted(const Executor& executor) {
  return executor.interrupt && executor.interrupt->raised();
}

}  // namespace

CpuNetwork::CpuNetwork(const Executor& executor, const Architecture& architecture)
    : Network(architecture), scales_(executor, architecture) {
  for (const Tower& tower : architecture.towers) {
    const int index = tower_count();
    const CpuTower& added =
        towers_.emplace_back(executor, architecture, tower, index == 0 ? scales_.rows() : nullptr);
    weights_ += double(added.weights());
    multiplications_ += double(added.multiplications());
    const Index chunks = Index(added.chunks().size());
    const Index groups = std::clamp<Index>(added.weights() / kGroupWeights, 1, chunks);
    for (Index i = 0; i < groups; ++i) groups_.push_back({index, i, groups});
  }
}

void CpuNetwork::refresh(const Executor& executor) {
  scales_.refresh(executor);
  timer_.run(executor, [&](const Executor& chosen) {
    each_group(chosen, 0.1, [&](Index group) {
      each_chunk(group, [](CpuTower& tower, const Chunk& chunk) { tower.pack(chunk); });
    });
    return 0;
  });
}

void CpuNetwork::forward(const Executor& executor, const Forward& job) {
  reserve_workspaces(executor);
  const Index tiles = ceil_div(job.count, kTileRows);
  run_tasks(executor, tiles, forward_cost(job.count), [&](Index tile, int worker) {
    const Index first = tile * kTileRows;
    if (tile % 8 == 7 ? executor.interrupted() : was_interrupted(executor)) return;
    forward_tile(worker, job, first, least(kTileRows, job.count - first));
  });
}

void CpuNetwork::reserve_workspaces(const Executor& executor, Index rows) {
  if (rows > workspace_rows_) workspaces_.clear(), workspace_rows_ = rows;
  while (workspaces_.size() < executor.threads * towers_.size())
    workspaces_.push_back(
        towers_[workspaces_.size() % towers_.size()].make_workspace(executor, workspace_rows_));
}

const float* CpuNetwork::run_tower(int worker, int index, const Forward& job, Index first,
                                   Index count) {
  Workspace& space = workspace(worker, index);
  const CpuTower& tower = towers_[index];
  tower.encode(space, job.observations, count, [&](Index i) { return first + i; });
  if (const Index size = architecture().state_size) {
    const Recall& recall = job.recall;
    for (Index i = 0; i < count; ++i) {
      tower.load_state(space, i, recall.state + (first + i) * size);
      space.starts[i] = recall.forgets(first + i);
    }
    tower.remember(space, {count, 0, 1});
    for (Index i = 0; recall.next_state && i < count; ++i)
      tower.store_state(space, i, recall.next_state + (first + i) * size);
  }
  tower.forward(space, count);
  return space.outputs();
}

void CpuNetwork::forward_tile(int worker, const Forward& job, Index first, Index count) {
  if (job.needed) {  // narrow the tile to the rows that matter
    for (; count > 0 && !job.needed[first + count - 1];) --count;
    for (; count > 0 && !job.needed[first]; --count) ++first;
  }
  for (int t = 0; t < tower_count() && count > 0; ++t) {
    const HeadRows& head = towers_[t].head();
    const bool wants_policy = job.outputs && head.policy >= 0,
               wants_value = job.values && head.value >= 0;
    if (!wants_policy && !wants_value && !job.recall.next_state) continue;
    const float* outputs = run_tower(worker, t, job, first, count);
    if (wants_value) std::copy_n(outputs + head.value * kTileRows, count, job.values + first);
    const int width = wants_policy ? head.policy_outputs : 0;
    for (int j = 0; j < width; ++j)
      for (Index i = 0; i < count; ++i)
        job.outputs[(first + i) * width + j] = outputs[(head.policy + j) * kTileRows + i];
  }
}

std::unique_ptr<Network> Network::make(const Executor& executor, const Architecture& architecture) {
  return std::make_unique<CpuNetwork>(executor, architecture);
}

}  // namespace pyacrl
