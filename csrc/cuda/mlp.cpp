// Lays a network out for the GPU kernels and launches them.
#include <stdexcept>

#include "cuda/descent.h"

namespace pyacrl {

template <bool kTf32>
class GpuMlp final : public Mlp {
 public:
  GpuMlp(const Executor& executor, const Network& source, const Rollout& rollout)
      : towers_(int(source.towers.size())) {
    network_.activation = source.activation;
    network_.rollout = rollout;
    std::vector<Slot> slots;
    int tile_rows = 0;
    for (int t = 0; t < towers_; ++t) {
      tile_rows =
          std::max(tile_rows, lay_out(source.towers[t], t, slots, shared_memory_limit(executor)));
      if (source.towers[t].head.value >= 0) critic_ = t;
    }
    // The widest tile that fits: each one costs a pass over the weights and their partial sums.
    for (int samples = 128; shared_bytes_ == 0 || shared_bytes_ > shared_memory_limit(executor);
         samples -= 32) {
      network_.tile = {samples, samples + 8};
      shared_bytes_ = tile_rows * network_.tile.stride * int(sizeof(float));
    }
    forward_blocks_ = resident_blocks<ForwardKernel<kTf32>>(executor, shared_bytes_);
    gradient_blocks_ =
        std::max(1, resident_blocks<GradientKernel<kTf32>>(executor, shared_bytes_) / towers_);

    const int count = int(slots.size());
    weights_ = {slots_.assign(executor, slots.data(), count), count,
                packed_.reserve(executor, packed_size_)};
    network_.packed = weights_.packed;
    partials_.reserve(executor, Index(towers_) * gradient_blocks_ * partial_size_);
    squares_.reserve(executor, ceil_div(count, ReduceKernel::kWidth));
    verdict_.reserve(executor, 1);
  }

  void refresh(const Executor& executor) override {
    const Slots weights = weights_;
    for_each(executor, weights.count, 0, [=] PYACRL_KERNEL(Index i) {
      weights.pack(weights.slots[i], *weights.slots[i].parameter.value);
    });
  }

  void forward(const Executor& executor, const Forward& job) override { run(executor, job, -1); }

  void act(const Executor& executor, Index step) override {
    const Rollout& rollout = network_.rollout;
    const Index row = step * rollout.envs;
    run(executor,
        {rollout.observations_at(row), rollout.envs, nullptr, rollout.values + row, nullptr}, row);
  }

  void collect(const Executor& executor, EnvBatch& envs, void* observations,
               void* final_observations) override {
    const Rollout& rollout = network_.rollout;
    copy_bytes(executor, rollout.observations, observations,
               rollout.envs * rollout.encoding.bytes());
    for (Index t = 0; t < rollout.steps; ++t) {
      if (executor.interrupted()) return;
      const Index row = t * rollout.envs;
      void* next = rollout.observations_at(row + rollout.envs);
      const Step step =
          rollout_step(rollout, t, t + 1 < rollout.steps ? next : observations, final_observations);
      act(executor, t);
      envs.step(executor, step);
      forward(executor, {final_observations, rollout.envs, nullptr, rollout.final_values + row,
                         step.truncated});
      spoil_unsound(executor, rollout, final_observations, rollout.final_values + row);
    }
    forward(executor, {observations, rollout.envs, nullptr, rollout.last_values, nullptr});
    spoil_unsound(executor, rollout, observations, rollout.last_values);
  }

  void update(const Executor& executor, const Update& update) override {
    Report* report = network_.rollout.report;
    for (Index epoch = 0; epoch < update.epochs; ++epoch) {
      epoch_.prepare(executor, network_.rollout, update, epoch);
      for (Index i = 0; i < epoch_.batches(); ++i) {
        if (executor.interrupted()) return;
        const Batch batch = epoch_.batch(i);
        const Partials partials{partials_.data(), partial_size_,
                                blocks_for(batch.size, gradient_blocks_)};
        launch_blocks(executor, partials.blocks, towers_, shared_bytes_,
                      GradientKernel<kTf32>{network_, update, batch, partials});
        launch_blocks(executor, int(ceil_div(weights_.count, ReduceKernel::kWidth)) + 1, 1,
                      ReduceKernel::kSharedBytes,
                      ReduceKernel{weights_, partials, towers_, update, batch.size, report,
                                   squares_.data(), verdict_.data()});
        launch_blocks(
            executor, int(ceil_div(weights_.count, kTeamThreads)), 1, DescendKernel::kSharedBytes,
            DescendKernel{weights_, update.optimizer, report, squares_.data(), verdict_.data()});
      }
    }
  }

  int blocks_for(Index samples, int most) const {
    return int(least(ceil_div(samples, network_.tile.samples), std::max(most, 1)));
  }

  void run(const Executor& executor, const Forward& job, Index acting_from) {
    const bool wants_policy = job.outputs || acting_from >= 0,
               wants_value = job.values && critic_ >= 0;
    if (job.count == 0 || (!wants_policy && !wants_value)) return;
    const int first = wants_policy ? 0 : critic_, towers = (wants_value ? critic_ : 0) - first + 1;
    const int blocks = blocks_for(job.count, forward_blocks_ / towers);
    launch_blocks(executor, blocks, towers, shared_bytes_,
                  ForwardKernel<kTf32>{network_, job, acting_from, first, blocks});
  }

  // Returns how many tile rows the tower needs.
  int lay_out(const Tower& source, int index, std::vector<Slot>& slots, int shared_limit) {
    GpuTower& tower = network_.towers[index];
    tower.depth = int(source.layers.size());
    tower.head = source.head;
    if (tower.depth > GpuTower::kMaxLayers)
      throw std::length_error("its GPU kernels take up to 8 hidden layers");
    const int features = source.layers[0].inputs;
    int inputs = int(round_up(features, features > 24 ? 32 : 8)), row = 0;
    for (int l = 0; l < tower.depth; ++l) {
      const int real_outputs = source.layers[l].outputs;
      const int outputs = int(round_up(real_outputs, l + 1 < tower.depth ? 32 : 16));
      tower.layers[l] = {
          inputs, outputs, int(round_up(real_outputs, 8)), row, row + inputs, 0, 0, 0, 0, 0};
      row += inputs;
      inputs = outputs;
    }
    tower.loss_terms = row + inputs;
    tower.loss_inputs = tower.loss_terms + kLossTerms;
    const int rows = tower.loss_inputs + LossTile::input_columns(network_.rollout);
    if (Index(rows) * (32 + 8) * Index(sizeof(float)) > shared_limit)
      throw std::length_error("its layers are too wide for this GPU's shared memory");

    int partial_size = Partials::kHeader;
    const auto take = [](int& used, int count) { return (used += count) - count; };
    for (int l = 0; l < tower.depth; ++l) {
      GpuLayer& layer = tower.layers[l];
      layer.forward = take(packed_size_, layer.outputs * layer.inputs);
      layer.backward = take(packed_size_, l > 0 ? layer.inputs * layer.back_depth : 0);
      layer.bias = take(packed_size_, int(round_up(layer.outputs, 32)));
      layer.weight_sums = take(partial_size, layer.outputs * layer.inputs);
      layer.bias_sums = take(partial_size, int(round_up(layer.outputs, 32)));
      for (const Piece& piece : source.layers[l].pieces)
        add_slots(piece, layer, source.layers[l].inputs, index, l > 0, slots);
    }
    partial_size_ = std::max(partial_size_, partial_size);
    return rows;
  }

  static void add_slots(const Piece& piece, const GpuLayer& layer, int inputs, int tower,
                        bool has_backward, std::vector<Slot>& slots) {
    const auto element = [](const Parameter& all, int i) {
      return Parameter{all.value + i, all.gradient + i, all.first_moment + i,
                       all.second_moment + i};
    };
    for (int i = 0; piece.weight.value && i < piece.rows * inputs; ++i) {
      const int m = piece.first_row + i / inputs, k = i % inputs;
      slots.push_back({element(piece.weight, i), tower, layer.weight_sums + m * layer.inputs + k,
                       layer.forward + packed_index(m, k, layer.inputs),
                       has_backward ? layer.backward + packed_index(k, m, layer.back_depth) : -1});
    }
    for (int i = 0, m = piece.first_row; i < piece.rows; ++i, ++m)
      slots.push_back({element(piece.bias, i), tower, layer.bias_sums + m, layer.bias + m, -1});
  }

 private:
  GpuNetwork network_{};
  int towers_, critic_ = -1;
  int packed_size_ = 0, partial_size_ = 0, shared_bytes_ = 0, forward_blocks_ = 0,
      gradient_blocks_ = 0;
  Slots weights_{};
  Scratch<Slot> slots_;
  Scratch<float> packed_, partials_, squares_;
  Scratch<Verdict> verdict_;
  Epoch epoch_;
};

std::unique_ptr<Mlp> Mlp::make(const Executor& executor, const Network& network,
                               const Rollout& rollout) {
  if (network.tf32) return std::make_unique<GpuMlp<true>>(executor, network, rollout);
  return std::make_unique<GpuMlp<false>>(executor, network, rollout);
}

}  // namespace pyacrl
