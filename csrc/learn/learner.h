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

 protected:
  Learner(Network&, const Rollout&);

  // Returns how many samples it took gradients of.
  virtual Index run_epochs(const Executor&, const Update&);
  // Leaves the minibatch's gradient in the parameters, and measures its norm and the loss terms.
  virtual void compute_gradient(const Executor&, const Update&, const Batch&) = 0;
  // Moves the weights down that gradient. False if it is known that the update has stopped.
  virtual bool step(const Executor&, const Update&, const Batch&) = 0;

  const Rollout rollout_;

 private:
  Network& network_;
  std::unique_ptr<Epoch> epoch_;
};

}  // namespace pyacrl
