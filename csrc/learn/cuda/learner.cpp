// Three kernels for each minibatch. The host only queues them, and never learns their verdict.
#include "learn/learner.h"

#include "learn/cuda/descent.h"
#include "net/cuda/network.h"

namespace pyacrl {

template <bool kTf32>
class GpuLearner final : public Learner {
 public:
  GpuLearner(const Executor& executor, GpuNetwork& network, const Rollout& rollout)
      : Learner(network, rollout),
        tiling_(network.fit_tile(executor, kLossTerms + LossTile::input_columns(rollout))),
        weights_(network.slots()),
        towers_(network.tower_count()),
        partial_size_(Partials::kHeader + network.partial_size()),
        most_blocks_(std::max(
            1, resident_blocks<GradientKernel<kTf32>>(executor, tiling_.shared_bytes) / towers_)) {
    partials_.reserve(executor, Index(towers_) * most_blocks_ * partial_size_);
    squares_.reserve(executor, ceil_div(weights_.count, ReduceKernel::kWidth));
    verdict_.reserve(executor, 1);
  }

 private:
  void compute_gradient(const Executor& executor, const Update& update,
                        const Batch& batch) override {
    const Partials partials{partials_.data(), partial_size_,
                            tiling_.blocks_for(batch.size, most_blocks_)};
    launch_blocks(executor, partials.blocks, towers_, tiling_.shared_bytes,
                  GradientKernel<kTf32>{tiling_.layout, rollout_, update, batch, partials});
    launch_blocks(executor, int(ceil_div(weights_.count, ReduceKernel::kWidth)) + 1, 1,
                  ReduceKernel::kSharedBytes,
                  ReduceKernel{weights_, partials, towers_, update, batch.size, rollout_.report,
                               squares_.data(), verdict_.data()});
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
  Scratch<float> partials_, squares_;
  Scratch<Verdict> verdict_;
};

std::unique_ptr<Learner> Learner::make(const Executor& executor, Network& any,
                                       const Rollout& rollout) {
  auto& network = static_cast<GpuNetwork&>(any);
  if (network.architecture().tf32)
    return std::make_unique<GpuLearner<true>>(executor, network, rollout);
  return std::make_unique<GpuLearner<false>>(executor, network, rollout);
}

}  // namespace pyacrl
