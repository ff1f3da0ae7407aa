// The fused engine: acting and learning for plain MLPs, in place on a module's own parameters.
#pragma once

#include <memory>
#include <vector>

#include "pyacrl/env_batch.h"
#include "rollout/rollout.h"

namespace pyacrl {

// Four borrowed float32 arrays of one shape. `gradient` is the last minibatch's, before clipping.
struct Parameter {
  float *value = nullptr, *gradient = nullptr, *first_moment = nullptr, *second_moment = nullptr;
};

// Rows [first_row, first_row + rows) of a layer. The log standard deviations are a piece of the
// head that has a bias and no weight.
struct Piece {
  int first_row, rows;
  Parameter weight, bias;
};

struct Layer {
  int inputs, outputs;
  std::vector<Piece> pieces;
};

// Where a head's outputs start, or -1 for one that it lacks.
struct HeadRows {
  int policy = -1, value = -1, log_std = -1;
};

// Hidden layers, then a head. Separate networks are two towers and a shared trunk is one.
struct Tower {
  std::vector<Layer> layers;
  HeadRows head;
};

enum class Activation { tanh, relu };

struct Network {
  std::vector<Tower> towers;  // the one with the policy comes first
  Activation activation;
  bool tf32;  // GPU products may round their inputs to 10 bits
};

struct LossSettings {
  bool use_ratio;  // PPO's surrogate, or else -log pi * A
  bool normalize_advantage;
  float clip_range_vf;  // infinity for none
  float ent_coef, vf_coef;
};

struct OptimizerSettings {
  bool adam;  // or else RMSprop
  double beta1, beta2, eps, max_grad_norm;
  double* steps;
};

// What changes between iterations is read from memory, so that a captured graph sees it change.
struct Schedule {
  double learning_rate, clip_range;
};

struct Update {
  Index epochs, batch_size;
  double kl_limit;
  Selection selection;
  LossSettings loss;
  OptimizerSettings optimizer;
  const Schedule* schedule;
};

struct Forward {
  const void* observations;
  Index count;
  float* outputs;              // [count, policy outputs], or null
  float* values;               // [count], or null
  const std::uint8_t* needed;  // rows outside this mask may be left unwritten; null for all
};

class Mlp {
 public:
  // Throws std::length_error if this back end cannot hold the network.
  static std::unique_ptr<Mlp> make(const Executor&, const Network&, const Rollout&);
  virtual ~Mlp() = default;

  // Copies the parameters into the kernels' layout. Call it whenever others may have changed them.
  virtual void refresh(const Executor&) = 0;
  virtual void forward(const Executor&, const Forward&) = 0;
  // Fills row `step` of actions, log_probs and values from that row's observations.
  virtual void act(const Executor&, Index step) = 0;
  // Fills the whole rollout. `observations` goes in as its first row and comes out as the next's.
  virtual void collect(const Executor&, EnvBatch&, void* observations,
                       void* final_observations) = 0;
  virtual void update(const Executor&, const Update&) = 0;
};

// The fused engine's verdict on one minibatch, for a gradient that autograd computed. `measured` is
// the five mean loss terms and the gradient's norm. `plan` gets {taken, gradient scale, first gain,
// second gain, rate, unbias}; a step that is not taken has a plan that changes nothing.
inline constexpr int kPlanSize = 6;
void plan_step(const Executor&, const Rollout&, const Update&, const float* measured, float* plan);

// How row `step` of a rollout is exchanged with a batch of envs.
inline Step rollout_step(const Rollout& rollout, Index step, void* observations,
                         void* final_observations) {
  const Index row = step * rollout.envs;
  return {Autoreset::same_step,   true,    rollout.actions_at(row), observations,
          final_observations,     nullptr, rollout.rewards + row,   rollout.terminated + row,
          rollout.truncated + row};
}

}  // namespace pyacrl
