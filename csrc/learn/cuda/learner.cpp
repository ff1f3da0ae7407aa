// Three kernels for each minibatch. The host only queues them, and never learns their verdict.
#include "learn/learner.h"

#include "learn/cuda/descent.h"
#include "net/cuda/network.h"

namespace pyacrl {

template <class Mode>
class GpuLearner final : public Learner {
 public:
  GpuLearner(const Executor& executor, GpuNetwork& network, const Rollout& rollout)
      : Learner(network, rollout),
        tiling_(network.fit_tile(executor, kLossTerms + LossTile::input_columns(rollout))),
        weights_(network.slots()),
        towers_(network.tower_count()),
        partial_size_(Partials::kHeader + network.partial_size()),
        most_blocks_(std::max(
            1, resident_blocks<GradientKernel<Mode>>(executor, tiling_.shared_bytes) / towers_)) {
    static_assert(sizeof(GradientKernel<Mode>) <= 4096, "the most that a launch can be given");
    if (const Sequences& sequences = rollout.sequences; sequences.state_size) {
      most_blocks_ = tiling_.blocks_for(rollout.sequence_count(), most_blocks_);
      history_.reserve(executor, most_blocks_ * sequences.length * sequences.state_size *
                                     tiling_.layout.tile.samples);
    }
    partials_.reserve(executor, Index(towers_) * most_blocks_ * partial_size_);
    squares_.reserve(executor, ceil_div(weights_.count, ReduceKernel::kWidth));
    verdict_.reserve(executor, 1);
  }

 private:
  void compute_gradient(const Executor& executor, const Update& update, const Batch& batch,
                        float* terms) override {
    const Partials partials{partials_.data(), partial_size_,
                            tiling_.blocks_for(batch.size, most_blocks_)};
    launch_blocks(
        executor, partials.blocks, towers_, tiling_.shared_bytes,
        GradientKernel<Mode>{tiling_.layout, rollout_, update, batch, partials, history_.data()});
    reduce(executor, update, batch, partials, terms);
  }

  void take_gradient(const Executor& executor, const Update& update, const Batch& batch,
                     float* terms) override {
    reduce(executor, update, batch, {nullptr, 0, 0}, terms);
  }

  void reduce(const Executor& executor, const Update& update, const Batch& batch,
              const Partials& partials, float* terms) {
    launch_blocks(executor, int(ceil_div(weights_.count, ReduceKernel::kWidth)) + 1, 1,
                  ReduceKernel::kSharedBytes,
                  ReduceKernel{weights_, partials, towers_, update, batch, rollout_.report,
                               squares_.data(), verdict_.data(), terms});
  }

  bool step(const Executor& executor, const Update& update, const Batch&) override {
    launch_blocks(executor, int(ceil_div(weights_.count, kTeamThreads)), 1,
                  DescendKernel::kSharedBytes,
                  DescendKernel{weights_, update.optimizer, rollout_.report, squares_.data(),
                                verdict_.data()});
    return true;
  }

  Tiling tiling_;
  Slots weights_;
  int towers_, partial_size_, most_blocks_;
  Scratch<float> partials_, squares_, history_;
  Scratch<Verdict> verdict_;
};

std::unique_ptr<Learner> Learner::make(const Executor& executor, Network& any,
                                       const Rollout& rollout) {
  auto& network = static_cast<GpuNetwork&>(any);
  return visit_mode(network.architecture(), [&]<class Mode>(Mode) -> std::unique_ptr<Learner> {
    return std::make_unique<GpuLearner<Mode>>(executor, network, rollout);
  });
}

}  // namespace pyacrl
