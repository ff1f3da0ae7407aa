#include "learn/learner.h"

#include "learn/epoch.h"
#include "learn/optimizer.h"
#include "learn/step_count.h"

namespace pyacrl {

Learner::Learner(Network& network, const Rollout& rollout)
    : rollout_(rollout), network_(network), epoch_(std::make_unique<Epoch>()) {}

Learner::~Learner() = default;

void Learner::update(const Executor& executor, const Update& update) {
  PrivateStepCount count(executor, update.optimizer);
  run_epochs(executor, {update, count.optimizer(), update.selection});
}

Index Learner::run_epochs(const Executor& executor, const Update& update) {
  // The host cannot read a GPU's report, so there each kernel checks it.
  if (!kOnGrid && is_halted(*rollout_.report)) return 0;
  Index samples = 0;
  for (Index epoch = 0; epoch < update.epochs; ++epoch) {
    epoch_->prepare(executor, rollout_, update, epoch);
    for (Index i = 0; i < epoch_->batches(); ++i) {
      const Batch batch = epoch_->batch(i);
      compute_gradient(executor, update, batch);
      samples += batch.size;
      if (executor.interrupted() || !step(executor, update, batch)) return samples;
    }
  }
  return samples;
}

void Learner::iterate(const Executor& executor, const Envs& envs, Statistics& statistics,
                      double gamma, double lambda, const Update& settings) {
  begin_rollout(executor, rollout_);
  network_.refresh(executor);
  collect(executor, network_, rollout_, envs);
  if (executor.interrupted()) return;
  statistics.count_episodes(executor, gamma, nullptr);
  statistics.compute_advantages(executor, gamma, lambda, nullptr);
  update(executor, settings);
}

}  // namespace pyacrl
