// Shares the fused engine's work among threads. How work is cut depends on its shape alone, and
// sums are taken in a fixed order, so that the thread count changes no bit.
#include "mlp/cpu/tower.h"
#include "mlp/epoch.h"

namespace pyacrl {
namespace {

constexpr double kNanosecondsPerWeight = 0.02;  // of one sample's forward pass

// Moments of dead units decay into subnormal numbers, which some processors handle very slowly.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

class CpuMlp final : public Mlp {
 public:
  CpuMlp(const Executor& executor, const Network& network, const Rollout& rollout)
      : rollout_(rollout) {
    for (const Tower& tower : network.towers) {
      const int index = int(towers_.size());
      const CpuTower& added = towers_.emplace_back(executor, tower, network.activation, rollout);
      if (added.head().value >= 0) critic_ = index;
      weights_ += double(added.weights());
      dense_weights_ += double(added.dense_weights());
      partial_stride_ = std::max(partial_stride_, added.partial_size());
      const Index chunks = Index(added.chunks().size());
      const Index groups = std::clamp<Index>(added.weights() / kGroupWeights, 1, chunks);
      for (Index i = 0; i < groups; ++i) groups_.push_back({index, i, groups, 0});
    }
  }

  void refresh(const Executor& executor) override {
    each_group(executor, 0.1,
               [&](Group&, CpuTower& tower, const auto& chunk) { tower.pack(chunk); });
  }

  void forward(const Executor& executor, const Forward& job) override {
    hire(executor);
    const Index tiles = ceil_div(job.count, kTileRows);
    run_tasks(executor, tiles, forward_cost(job.count), [&](Index tile, int worker) {
      const Index first = tile * kTileRows;
      if (tile % 8 == 7 ? executor.interrupted() : was_interrupted(executor)) return;
      forward_tile(worker, job, first, least(kTileRows, job.count - first));
    });
  }

  void act(const Executor& executor, Index step) override {
    hire(executor);
    const Index row = step * rollout_.envs;
    each_span(executor, forward_cost(rollout_.envs), [&](Index first, int count, int worker) {
      act_tile(worker, row + first, count);
      if (critic_ > 0) forward_tile(worker, stored_values(), row + first, count);
    });
  }

  void collect(const Executor& executor, EnvBatch& envs, void* observations,
               void* final_observations) override {
    hire(executor);
    const Index bytes = rollout_.encoding.bytes();
    const Index steps_per_poll = 1 + Index(1e5 / forward_cost(kSpan));
    each_span(executor, forward_cost(rollout_.samples()), [&](Index first, int count, int worker) {
      for (Index t = 0, until_poll = 0; t < rollout_.steps; ++t) {
        if (until_poll-- == 0) {
          if (executor.interrupted()) return;
          until_poll = steps_per_poll;
        }
        const Index row = t * rollout_.envs;
        std::memcpy(rollout_.observations_at(row + first),
                    static_cast<char*>(observations) + first * bytes, count * bytes);
        act_tile(worker, row + first, count);
        const Step step = rollout_step(rollout_, t, observations, final_observations);
        envs.step_span(step, first, count);
        if (!std::memchr(step.truncated + first, 1, count)) continue;
        float* values = rollout_.final_values + row;
        forward_tile(worker, {final_observations, rollout_.envs, nullptr, values, step.truncated},
                     first, count);
        for (Index env = first; env < first + count; ++env)
          if (step.truncated[env]) rollout_.spoil_if_unsound(final_observations, env, values);
      }
    });
    // A separate critic steers nothing, so it can wait and take full tiles.
    if (critic_ > 0) forward(executor, stored_values());
    forward(executor, {observations, rollout_.envs, nullptr, rollout_.last_values, nullptr});
    spoil_unsound(executor, rollout_, observations, rollout_.last_values);
  }

  void update(const Executor& executor, const Update& update) override {
    hire(executor);
    Report& report = *rollout_.report;
    for (Index epoch = 0; epoch < update.epochs; ++epoch) {
      if (is_halted(report)) return;
      epoch_.prepare(executor, rollout_, update, epoch);
      for (Index i = 0; i < epoch_.batches(); ++i) {
        const Batch batch = epoch_.batch(i);
        const double norm = differentiate(executor, update, batch);
        if (executor.interrupted()) return;
        double terms[kLossTerms] = {};
        for (const Shard& shard : shards_)
          for (int k = 0; k < kLossTerms; ++k) terms[k] += shard.terms[k];
        report_minibatch(report, terms, batch.size, update.kl_limit);
        if (is_halted(report) || !report_step(report, norm)) return;

        Descent descent = Descent::plan(update, *update.optimizer.steps += 1);
        descent.clip_to(update.optimizer.max_grad_norm, norm);
        each_group(executor, 0.6, [&](Group&, CpuTower& tower, const auto& chunk) {
          tower.descend(chunk, descent);
        });
      }
    }
  }

 private:
  static constexpr Index kGroupWeights = 16384, kCachedSamples = 16384;

  // Every `stride`-th chunk of one tower, from `first`.
  struct alignas(64) Group {
    int tower;
    Index first, stride;
    double squares;
  };
  struct alignas(64) Shard {
    double terms[kLossTerms];
  };

  static bool was_interrupted(const Executor& executor) {
    return executor.interrupt && executor.interrupt->raised();
  }
  double forward_cost(Index samples) const {
    return double(samples) * (10 + kNanosecondsPerWeight * dense_weights_);
  }
  Forward stored_values() const {
    return {rollout_.observations, rollout_.samples(), nullptr, rollout_.values, nullptr};
  }
  Workspace& workspace(int worker, int tower) {
    return workspaces_[worker * towers_.size() + tower];
  }

  // Tasks may not throw, so their memory is taken before they start.
  void hire(const Executor& executor) {
    while (workspaces_.size() < executor.threads * towers_.size())
      workspaces_.push_back(towers_[workspaces_.size() % towers_.size()].make_workspace(executor));
  }

  template <class Body>
  void visit(Group& group, const Body& body) {
    CpuTower& tower = towers_[group.tower];
    for (Index i = group.first; i < Index(tower.chunks().size()); i += group.stride)
      body(group, tower, tower.chunks()[i]);
  }

  template <class Body>
  void each_group(const Executor& executor, double nanoseconds_per_weight, const Body& body) {
    run_tasks(executor, Index(groups_.size()), nanoseconds_per_weight * weights_,
              [&](Index i, int) {
                [[maybe_unused]] const FlushSubnormals flush;
                visit(groups_[i], body);
              });
  }

  template <class Body>
  void each_span(const Executor& executor, double nanoseconds, const Body& body) {
    const Index width = least(kSpan, round_up(ceil_div(rollout_.envs, 2), 16));
    run_tasks(executor, ceil_div(rollout_.envs, width), nanoseconds, [&](Index i, int worker) {
      body(i * width, int(least(width, rollout_.envs - i * width)), worker);
    });
  }

  const float* run_tower(int worker, int tower, const void* observations, Index first,
                         Index count) {
    Workspace& space = workspace(worker, tower);
    for (Index i = 0; i < count; ++i) towers_[tower].encode(space, observations, first + i, i);
    towers_[tower].forward(space, count);
    return space.tile.outputs;
  }

  void forward_tile(int worker, const Forward& job, Index first, Index count) {
    if (job.needed) {  // narrow the tile to the rows that matter
      for (; count > 0 && !job.needed[first + count - 1];) --count;
      for (; count > 0 && !job.needed[first]; --count) ++first;
    }
    for (int t = 0; t < int(towers_.size()) && count > 0; ++t) {
      const HeadRows& head = towers_[t].head();
      const bool wants_policy = job.outputs && head.policy >= 0,
                 wants_value = job.values && head.value >= 0;
      if (!wants_policy && !wants_value) continue;
      const float* outputs = run_tower(worker, t, job.observations, first, count);
      if (wants_value) std::copy_n(outputs + head.value * kTileRows, count, job.values + first);
      const int width = wants_policy ? rollout_.policy_outputs() : 0;
      for (int j = 0; j < width; ++j)
        for (Index i = 0; i < count; ++i)
          job.outputs[(first + i) * width + j] = outputs[(head.policy + j) * kTileRows + i];
    }
  }

  void act_tile(int worker, Index first, int count) {
    const HeadRows& head = towers_[0].head();
    const float* outputs = run_tower(worker, 0, rollout_.observations, first, count);
    for (int i = 0; i < count; i += kFloats)
      sample_actions<Floats>(rollout_, first + i, std::min(kFloats, count - i),
                             {outputs + head.policy * kTileRows + i, kTileRows},
                             {outputs + std::max(head.log_std, 0) * kTileRows + i, kTileRows});
    if (head.value >= 0)
      std::copy_n(outputs + head.value * kTileRows, count, rollout_.values + first);
  }

  // Towers are the cheapest cut, since they share no weights. Each further shard costs a partial
  // gradient to write and add, so it gets a few tiles at the least.
  Index count_shards(Index rows) const {
    const Index fewest = towers_.size() == 1 && rows >= 128 ? 2 : 1;
    return std::clamp<Index>(rows / (5 * kTileRows), fewest, 16);
  }

  // Leaves the minibatch's gradient in the parameters and returns its norm.
  double differentiate(const Executor& executor, const Update& update, const Batch& batch) {
    const Index shards = count_shards(batch.size), tasks = shards * Index(towers_.size());
    const Rows<float> partials{partials_.reserve(executor, tasks * partial_stride_),
                               partial_stride_};
    const BatchScale scale = batch.scale(update);
    shards_.resize(tasks);
    const auto reduce = [&](Group& group, CpuTower& tower, const CpuTower::Chunk& chunk) {
      if (&chunk == &tower.chunks()[group.first]) group.squares = 0;
      group.squares +=
          tower.reduce(chunk, {partials[group.tower * shards], partials.stride}, shards);
    };

    run_tasks(executor, tasks, 3 * forward_cost(batch.size), [&](Index task, int worker) {
      [[maybe_unused]] const FlushSubnormals flush;
      const int tower = int(task / shards);
      const auto edge = [&](Index shard) {
        return least(round_up(batch.size * shard / shards, 16), batch.size);
      };
      const Index begin = edge(task % shards), end = edge(task % shards + 1);
      shards_[task] =
          differentiate_shard(executor, update.loss, scale, tower, workspace(worker, tower),
                              batch.samples + begin, end - begin, partials[task]);
      if (shards > 1) return;
      for (Group& group : groups_)
        if (group.tower == tower) visit(group, reduce);
    });
    if (shards > 1) each_group(executor, 0.1 * double(shards), reduce);

    double squares = 0;
    for (const Group& group : groups_) squares += group.squares;
    return std::sqrt(squares);
  }

  // In a large rollout, a shuffled sample is a cache miss in each of its arrays.
  void look_ahead(Workspace& space, const HeadRows& head, const std::uint32_t* samples,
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
    space.lookahead = {space.upcoming, end};
  }

  Shard differentiate_shard(const Executor& executor, const LossSettings& settings,
                            const BatchScale& scale, int index, Workspace& space,
                            const std::uint32_t* samples, Index count, float* partial) {
    const CpuTower& tower = towers_[index];
    const LossTile& tile = space.tile;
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
        look_ahead(space, tower.head(), samples + first + rows,
                   least(kTileRows, count - first - rows));
      tower.forward(space, rows);
      for (int i = 0; i < rows; i += kFloats)
        LossLanes<Floats>(tile, i, load<Floats>(kLane) < Floats(float(rows - i)), settings, scale)
            .differentiate(rollout_, tower.head());
      tower.backward(space, rows, partial, first == 0);
    }
    Shard shard;
    for (int k = 0; k < kLossTerms; ++k) {
      Floats sum(0);
      for (int i = 0; i < kTileRows; i += kFloats)
        sum += load<Floats>(tile.terms + k * kTileRows + i);
      shard.terms[k] = xsimd::reduce_add(sum);
    }
    return shard;
  }

  Rollout rollout_;
  std::vector<CpuTower> towers_;
  int critic_ = -1;
  double weights_ = 0, dense_weights_ = 0;
  std::vector<Group> groups_;
  std::vector<Workspace> workspaces_;
  Epoch epoch_;
  std::vector<Shard> shards_;
  Scratch<float> partials_;
  Index partial_stride_ = 0;
};

}  // namespace

std::unique_ptr<Mlp> Mlp::make(const Executor& executor, const Network& network,
                               const Rollout& rollout) {
  return std::make_unique<CpuMlp>(executor, network, rollout);
}

}  // namespace pyacrl
