// Shares a minibatch among threads. How it is cut depends on its shape alone, and sums are taken in
// a fixed order, so that the thread count changes no bit.
#include "learn/learner.h"

#include <optional>

#include "learn/cpu/shard.h"
#include "learn/epoch.h"
#include "learn/optimizer.h"
#include "net/cpu/network.h"

namespace pyacrl {
namespace {

void descend_chunk(const Chunk& chunk, const Descent descent) {
  const auto descend_run = [&](const Parameter parameter, Index count) {
    for_lanes(count, [&]<class Real>(Real, Index i) { descent.apply<Real>(parameter, i); });
  };
  descend_run(chunk.bias, chunk.rows);
  if (chunk.weight.value) descend_run(chunk.weight, Index(chunk.rows) * chunk.inputs);
}

double squared_gradient(const Chunk& chunk) {
  Floats wide(0);
  double narrow = 0;
  const auto add_run = [&](const float* gradient, Index count) {
    for_lanes(gradient ? count : 0, [&]<class Real>(Real, Index i) {
      const Real x = load<Real>(gradient + i);
      if constexpr (Scalar<Real>)
        narrow += x * x;
      else
        wide += x * x;
    });
  };
  add_run(chunk.bias.gradient, chunk.rows);
  add_run(chunk.weight.gradient, Index(chunk.rows) * chunk.inputs);
  return xsimd::reduce_add(wide) + narrow;
}

class CpuLearner final : public Learner {
 public:
  CpuLearner(CpuNetwork& network, const Rollout& rollout)
      : Learner(network, rollout), network_(network), squares_(network.groups().size()) {
    for (int t = 0; t < network.tower_count(); ++t)
      partial_stride_ = std::max(partial_stride_, network.tower(t).partial_size());
  }

 private:
  static constexpr Index kMostTasks = 40;
  static constexpr double kLongTask = 2e5;  // nanoseconds
  static constexpr Index kPasses = 3;       // the cost of a gradient, in forward passes

  // Threads write these side by side, so each has a cache line of its own.
  struct alignas(64) Squares {
    double sum;
  };

  Index run_epochs(const Executor& executor, const Update& update) override {
    Index samples = 0;
    network_.timer().run(executor, [&](const Executor& chosen) {
      samples = Learner::run_epochs(chosen, update);
      take_deferred_step(chosen);
      return kPasses * samples;
    });
    network_.timer().end_iteration(executor);
    return samples;
  }

  void compute_gradient(const Executor& executor, const Update& update, const Batch& batch,
                        float* terms) override {
    reserve_spaces(executor, batch.size);
    const Index shards = count_shards(batch.size), tasks = shards * network_.tower_count();
    // A tower that one thread takes whole steps as its next minibatch begins, in the same task.
    // A caller who asks for the terms sums gradients over ranks, and needs each step at once.
    defers_steps_ = !terms && shards == 1 && Index(network_.groups().size()) == tasks;
    if (!defers_steps_) take_deferred_step(executor);
    const std::optional<Descent> deferred = std::exchange(deferred_, {});
    const Rows<float> partials{partials_.reserve(executor, tasks * partial_stride_),
                               partial_stride_};
    const BatchScale scale = batch.scale(update);
    const auto& groups = network_.groups();
    shards_.resize(tasks);
    const auto reduce = [&](Index group) {
      const Rows<const float> own{partials[groups[group].tower * shards], partials.stride};
      double sum = 0;
      network_.each_chunk(group, [&](const CpuTower& tower, const Chunk& chunk) {
        sum += tower.reduce(chunk, own, shards);
      });
      squares_[group].sum = sum;
    };

    const double cost = network_.forward_cost(kPasses * batch.size * steps());
    run_tasks(executor, tasks, cost, [&](Index task, int worker) {
      [[maybe_unused]] const FlushSubnormals flush;
      const int tower = int(task / shards);
      if (deferred) descend_group(tower, *deferred);
      const auto edge = [&](Index shard) {
        return least(round_up(batch.size * shard / shards, has_memory() ? 1 : 16), batch.size);
      };
      const Index begin = edge(task % shards), end = edge(task % shards + 1);
      shards_[task] = ShardPass(executor, rollout_, update.loss, scale, network_.tower(tower),
                                network_.workspace(worker, tower), spaces_[worker], partials[task])
                          .run(batch.items + begin, end - begin);
      if (shards > 1) return;
      for (Index group = 0; group < Index(groups.size()); ++group)
        if (groups[group].tower == tower) reduce(group);
    });
    if (shards > 1) network_.each_group(executor, 0.1 * double(shards), reduce);
    std::fill_n(terms_, kLossTerms, 0.0);
    for (const LossSums& shard : shards_)
      for (int k = 0; k < kLossTerms; ++k) terms_[k] += shard.terms[k];
    if (terms) std::copy_n(terms_, kLossTerms, terms);
  }

  void take_gradient(const Executor& executor, const Update&, const Batch&, float* terms) override {
    std::copy_n(terms, kLossTerms, terms_);
    network_.each_group(executor, 0.1, [&](Index group) {
      double sum = 0;
      network_.each_chunk(group,
                          [&](CpuTower&, const Chunk& chunk) { sum += squared_gradient(chunk); });
      squares_[group].sum = sum;
    });
  }

  bool step(const Executor& executor, const Update& update, const Batch& batch) override {
    double squares = 0;
    for (const Squares& group : squares_) squares += group.sum;
    const double norm = std::sqrt(squares);
    Report& report = *rollout_.report;
    report_minibatch(report, terms_, batch.samples(), update.kl_limit);
    adapt_rate(update.optimizer, report, terms_[kApproxKl] / double(batch.samples()));
    if (is_halted(report) || !report_step(report, norm)) return false;

    Descent descent = Descent::plan(update.optimizer, *update.optimizer.steps += 1);
    descent.clip_to(update.optimizer.max_grad_norm, norm);
    deferred_ = descent;
    if (!defers_steps_) take_deferred_step(executor);
    return true;
  }

  void take_deferred_step(const Executor& executor) {
    if (const std::optional<Descent> descent = std::exchange(deferred_, {}))
      network_.each_group(executor, 0.6, [&](Index group) { descend_group(group, *descent); });
  }

  void descend_group(Index group, const Descent& descent) {
    network_.each_chunk(group, [&](CpuTower& tower, const Chunk& chunk) {
      descend_chunk(chunk, descent);
      tower.pack(chunk);
    });
  }

  bool has_memory() const { return rollout_.sequences.state_size > 0; }
  // Of each item of a minibatch.
  Index steps() const { return has_memory() ? rollout_.sequences.length : 1; }

  void reserve_spaces(const Executor& executor, Index items) {
    network_.reserve_workspaces(executor, least(items, ShardPass::kSequences) * steps());
    while (spaces_.size() < std::size_t(executor.threads)) {
      LossSpace space{};
      space.columns.reserve(executor,
                            Index(kLossTerms + LossTile::input_columns(rollout_)) * kTileRows);
      spaces_.push_back(std::move(space));
    }
  }

  // Towers are the cheapest cut, since they share no weights. Each further shard costs a partial
  // gradient to write and add, so it gets a few tiles at the least.
  Index count_shards(Index items) const {
    const Index rows = items * steps(), towers = network_.tower_count();
    const Index fewest = towers == 1 && rows >= 128 && items > 1 ? 2 : 1;
    Index shards = least(rows / (5 * kTileRows), 16);
    // Long tasks are cut finer, so that 16 cores take 2.5 each, and none waits long for a late one.
    if (network_.forward_cost(kPasses * rows) > kMostTasks * kLongTask)
      shards = std::max(shards, least(rows / (2 * kTileRows), kMostTasks / towers));
    // With fewer sequences side by side, a step would wait for its weights.
    return std::max(has_memory() ? least(shards, items / 8) : shards, fewest);
  }

  CpuNetwork& network_;
  std::vector<LossSpace> spaces_;
  std::vector<LossSums> shards_;
  double terms_[kLossTerms] = {};  // of the whole minibatch
  std::vector<Squares> squares_;   // of each group's gradient
  Scratch<float> partials_;
  Index partial_stride_ = 0;
  bool defers_steps_ = false;
  std::optional<Descent> deferred_;  // planned, and not yet taken
};

}  // namespace

std::unique_ptr<Learner> Learner::make(const Executor&, Network& network, const Rollout& rollout) {
  return std::make_unique<CpuLearner>(static_cast<CpuNetwork&>(network), rollout);
}

}  // namespace pyacrl
