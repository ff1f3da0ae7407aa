// Shares a minibatch among threads. How it is cut depends on its shape alone, and sums are taken in
// a fixed order, so that the thread count changes no bit.
#include "learn/learner.h"

#include "learn/epoch.h"
#include "learn/optimizer.h"
#include "net/cpu/network.h"

namespace pyacrl {
namespace {

void descend(const Chunk& chunk, const Descent descent) {
  const auto descend_run = [&](const Parameter parameter, Index count) {
    for_lanes(count, [&]<class Real>(Real, Index i) { descent.apply<Real>(parameter, i); });
  };
  descend_run(chunk.bias, chunk.rows);
  if (chunk.weight.value) descend_run(chunk.weight, Index(chunk.rows) * chunk.inputs);
}

class CpuLearner final : public Learner {
 public:
  CpuLearner(CpuNetwork& network, const Rollout& rollout)
      : Learner(network, rollout), network_(network), squares_(network.groups().size()) {
    for (int t = 0; t < network.tower_count(); ++t)
      partial_stride_ = std::max(partial_stride_, network.tower(t).partial_size());
  }

 private:
  static constexpr Index kCachedSamples = 16384;
  static constexpr Index kPasses = 3;  // the cost of a gradient, in forward passes

  // Threads write these side by side, so each has a cache line of its own.
  struct alignas(64) Squares {
    double sum;
  };
  struct alignas(64) Shard {
    double terms[kLossTerms];
  };
  // One thread's memory for the loss.
  struct alignas(64) LossSpace {
    Scratch<float> columns;  // the terms, then the inputs
    const void* upcoming[5 * kTileRows];
  };

  Index run_epochs(const Executor& executor, const Update& update) override {
    Index samples = 0;
    network_.timer().run(executor, [&](const Executor& chosen) {
      samples = Learner::run_epochs(chosen, update);
      return kPasses * samples;
    });
    network_.timer().end_iteration(executor);
    return samples;
  }

  void compute_gradient(const Executor& executor, const Update& update,
                        const Batch& batch) override {
    reserve_spaces(executor);
    const Index shards = count_shards(batch.size), tasks = shards * network_.tower_count();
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

    run_tasks(
        executor, tasks, network_.forward_cost(kPasses * batch.size), [&](Index task, int worker) {
          [[maybe_unused]] const FlushSubnormals flush;
          const int tower = int(task / shards);
          const auto edge = [&](Index shard) {
            return least(round_up(batch.size * shard / shards, 16), batch.size);
          };
          const Index begin = edge(task % shards), end = edge(task % shards + 1);
          shards_[task] = differentiate_shard(executor, update.loss, scale, tower, worker,
                                              batch.samples + begin, end - begin, partials[task]);
          if (shards > 1) return;
          for (Index group = 0; group < Index(groups.size()); ++group)
            if (groups[group].tower == tower) reduce(group);
        });
    if (shards > 1) network_.each_group(executor, 0.1 * double(shards), reduce);
  }

  bool step(const Executor& executor, const Update& update, const Batch& batch) override {
    double terms[kLossTerms] = {}, squares = 0;
    for (const Shard& shard : shards_)
      for (int k = 0; k < kLossTerms; ++k) terms[k] += shard.terms[k];
    for (const Squares& group : squares_) squares += group.sum;
    const double norm = std::sqrt(squares);
    Report& report = *rollout_.report;
    report_minibatch(report, terms, batch.size, update.kl_limit);
    adapt_rate(update.optimizer, report, terms[kApproxKl] / double(batch.size));
    if (is_halted(report) || !report_step(report, norm)) return false;

    Descent descent = Descent::plan(update.optimizer, *update.optimizer.steps += 1);
    descent.clip_to(update.optimizer.max_grad_norm, norm);
    network_.each_group(executor, 0.6, [&](Index group) {
      network_.each_chunk(group, [&](CpuTower& tower, const Chunk& chunk) {
        descend(chunk, descent);
        tower.pack(chunk);
      });
    });
    return true;
  }

  void reserve_spaces(const Executor& executor) {
    network_.reserve_workspaces(executor);
    while (spaces_.size() < std::size_t(executor.threads)) {
      LossSpace space{};
      space.columns.reserve(executor,
                            Index(kLossTerms + LossTile::input_columns(rollout_)) * kTileRows);
      spaces_.push_back(std::move(space));
    }
  }

  // Towers are the cheapest cut, since they share no weights. Each further shard costs a partial
  // gradient to write and add, so it gets a few tiles at the least.
  Index count_shards(Index rows) const {
    const Index fewest = network_.tower_count() == 1 && rows >= 128 ? 2 : 1;
    return std::clamp<Index>(rows / (5 * kTileRows), fewest, 16);
  }

  // In a large rollout, a shuffled sample is a cache miss in each of its arrays.
  Lookahead look_ahead(LossSpace& space, const HeadRows& head, const std::uint32_t* samples,
                       Index count) const {
    const void** end = space.upcoming;
    for (Index i = 0; i < count; ++i) {
      *end++ = rollout_.observations_at(samples[i]);
      if (head.value >= 0) *end++ = rollout_.returns + samples[i];
      if (head.policy < 0) continue;
      *end++ = rollout_.log_probs + samples[i];
      *end++ = rollout_.advantages + samples[i];
      *end++ = rollout_.actions_at(samples[i]);
    }
    return {space.upcoming, end};
  }

  Shard differentiate_shard(const Executor& executor, const LossSettings& settings,
                            const BatchScale& scale, int index, int worker,
                            const std::uint32_t* samples, Index count, float* partial) {
    const CpuTower& tower = network_.tower(index);
    Workspace& space = network_.workspace(worker, index);
    float* columns = spaces_[worker].columns.data();
    const LossTile tile{space.outputs(), columns + kLossTerms * kTileRows, columns, kTileRows};
    alignas(64) static constexpr float kLane[16] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                    8, 9, 10, 11, 12, 13, 14, 15};
    std::fill_n(tile.terms, kLossTerms * kTileRows, 0.0f);
    for (Index first = 0; first < count; first += kTileRows) {
      if (first % (4 * kTileRows) == 3 * kTileRows && executor.interrupted()) break;
      const int rows = int(least(kTileRows, count - first));
      for (int i = 0; i < rows; ++i) {
        tower.encode(space, rollout_.observations, samples[first + i], i);
        tile.fetch(rollout_, tower.head(), settings, samples[first + i], i);
      }
      if (rollout_.samples() > kCachedSamples)
        space.lookahead = look_ahead(spaces_[worker], tower.head(), samples + first + rows,
                                     least(kTileRows, count - first - rows));
      tower.forward(space, rows);
      for (int i = 0; i < rows; i += kFloats)
        LossLanes<Floats>(tile, i, load<Floats>(kLane) < Floats(float(rows - i)), settings, scale)
            .differentiate(rollout_, tower.head());
      tower.backward(space, rows, partial, first == 0);
    }
    space.lookahead = {};  // the network may outlive these addresses
    Shard shard;
    for (int k = 0; k < kLossTerms; ++k) {
      Floats sum(0);
      for (int i = 0; i < kTileRows; i += kFloats)
        sum += load<Floats>(tile.terms + k * kTileRows + i);
      shard.terms[k] = xsimd::reduce_add(sum);
    }
    return shard;
  }

  CpuNetwork& network_;
  std::vector<LossSpace> spaces_;
  std::vector<Shard> shards_;
  std::vector<Squares> squares_;  // of each group's gradient
  Scratch<float> partials_;
  Index partial_stride_ = 0;
};

}  // namespace

std::unique_ptr<Learner> Learner::make(const Executor&, Network& network, const Rollout& rollout) {
  return std::make_unique<CpuLearner>(static_cast<CpuNetwork&>(network), rollout);
}

}  // namespace pyacrl
