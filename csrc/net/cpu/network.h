// A network's towers, and how their work is shared among threads. Work is cut by its shape alone,
// so that the thread count changes no bit.
#pragma once

#include "net/cpu/tower.h"
#include "net/network.h"
#include "runtime/iteration_timer.h"
#include "runtime/subnormals.h"

namespace pyacrl {

class CpuNetwork final : public Network {
 public:
  // Every `stride`-th chunk of one tower, from `first`: one task's share of the parameters.
  struct Group {
    int tower;
    Index first, stride;
  };

  CpuNetwork(const Executor&, const Architecture&);

  void refresh(const Executor&) override;
  void forward(const Executor&, const Forward&) override;

  int tower_count() const { return int(towers_.size()); }
  CpuTower& tower(int index) { return towers_[index]; }
  const std::vector<Group>& groups() const { return groups_; }
  // Times all that a training loop does with this network. Its unit of work is one forward pass.
  IterationTimer& timer() { return timer_; }
  // In nanoseconds, roughly.
  double forward_cost(Index samples) const {
    return double(samples) * (10 + 0.02 * multiplications_);
  }

  // Tasks may not throw, so their memory is taken before they start. Memories keep `rows` samples.
  void reserve_workspaces(const Executor&, Index rows = kTileRows);
  Workspace& workspace(int worker, int tower) {
    return *workspaces_[worker * towers_.size() + tower];
  }

  // These two take up to kTileRows of a job's observations from `first`, on the calling thread.
  const float* run_tower(int worker, int tower, const Forward&, Index first, Index count);
  void forward_tile(int worker, const Forward&, Index first, Index count);

  // Calls body(tower, chunk) for each chunk of one group.
  template <class Body>
  void each_chunk(Index group, const Body& body) {
    const Group& own = groups_[group];
    CpuTower& tower = towers_[own.tower];
    for (Index i = own.first; i < Index(tower.chunks().size()); i += own.stride)
      body(tower, tower.chunks()[i]);
  }

  // Calls task(group) for each group, on threads.
  template <class Task>
  void each_group(const Executor& executor, double nanoseconds_per_weight, const Task& task) {
    run_tasks(executor, Index(groups_.size()), nanoseconds_per_weight * weights_,
              [&](Index group, int) {
                [[maybe_unused]] const FlushSubnormals flush;
                task(group);
              });
  }

 private:
  IterationTimer timer_;
  HeadScales scales_;
  std::vector<CpuTower> towers_;
  double weights_ = 0, multiplications_ = 0;
  std::vector<Group> groups_;
  std::vector<std::unique_ptr<Workspace>> workspaces_;
  Index workspace_rows_ = kTileRows;
};

}  // namespace pyacrl
