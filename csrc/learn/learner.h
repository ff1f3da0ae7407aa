// Trains a network on a rollout, in place on the module's own parameters.
#pragma once

#include "learn/settings.h"
#include "rollout/collect.h"
#include "rollout/statistics.h"

namespace pyacrl {

struct Batch;
class Epoch;

class Learner {
 public:
  // Throws std::length_error if this back end cannot hold the network together with its loss.
  static std::unique_ptr<Learner> make(const Executor&, Network&, const Rollout&);
  virtual ~Learner();

  // Every epoch's minibatches. The network must be fresh, and stays so.
  void update(const Executor&, const Update&);
  // A rollout and its update in one call, so that threads which each run their own seldom need the
  // GIL. It normalises nothing.
  void iterate(const Executor&, const Envs&, Statistics&, double gamma, double lambda,
               const Update&);

  // `update` in parts, for ranks that add up what each part gives before they take the next.
  // Writes the BatchSums of up to `most` minibatches, and returns how many minibatches there are.
  Index begin_epoch(const Executor&, const Update&, Index epoch, BatchSums* sums, Index most);
  // Leaves this rank's share of a minibatch's gradient in the parameters, and of its loss in
  // `terms`.
  void differentiate(const Executor&, const Update&, Index minibatch, const BatchSums*,
                     float* terms);
  // False if it is known that the update has stopped.
  bool descend(const Executor&, const Update&, const BatchSums*, float* terms);

 protected:
  Learner(Network&, const Rollout&);

  // Returns how many samples it took gradients of.
  virtual Index run_epochs(const Executor&, const Update&);
  // Leaves the minibatch's gradient in the parameters, and measures its norm and the loss terms.
  // Ranks are given those in `terms`, which is null otherwise.
  virtual void compute_gradient(const Executor&, const Update&, const Batch&, float* terms) = 0;
  // Measures the same from a gradient that is in the parameters already, and from `terms`.
  virtual void take_gradient(const Executor&, const Update&, const Batch&, float* terms) = 0;
  // Moves the weights down that gradient. False if it is known that the update has stopped.
  virtual bool step(const Executor&, const Update&, const Batch&) = 0;

  const Rollout rollout_;

 private:
  Network& network_;
  std::unique_ptr<Epoch> epoch_;
};

}  // namespace pyacrl
