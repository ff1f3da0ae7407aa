#include "learn/learner.h"

#include <stdexcept>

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
    epoch_->prepare(executor, rollout_, update, epoch, false);
    for (Index i = 0; i < epoch_->batches(); ++i) {
      const Batch batch = epoch_->batch(i);
      if (!kOnGrid && batch.samples() == 0) continue;  // its sequences are all filler steps
      compute_gradient(executor, update, batch, nullptr);
      samples += kOnGrid ? batch.size : batch.samples();
      if (executor.interrupted() || !step(executor, update, batch)) return samples;
    }
  }
  return samples;
}

Index Learner::begin_epoch(const Executor& executor, const Update& update, Index epoch,
                           BatchSums* sums, Index most) {
  epoch_->prepare(executor, rollout_, update, epoch, true);
  copy_bytes(executor, sums, epoch_->sums(), least(epoch_->batches(), most) * sizeof(BatchSums));
  return epoch_->batches();
}

void Learner::differentiate(const Executor& executor, const Update& update, Index minibatch,
                            const BatchSums* sums, float* terms) {
  if (minibatch < 0 || minibatch >= epoch_->batches())
    throw std::invalid_argument("this epoch has no such minibatch");
  Batch batch = epoch_->batch(minibatch);
  batch.sums = sums, batch.is_counted = true;
  compute_gradient(executor, update, batch, terms);
}

bool Learner::descend(const Executor& executor, const Update& update, const BatchSums* sums,
                      float* terms) {
  const Batch batch{nullptr, 0, sums, true};
  take_gradient(executor, update, batch, terms);
  return step(executor, update, batch);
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
