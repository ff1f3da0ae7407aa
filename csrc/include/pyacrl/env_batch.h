// A batch of environments as its callers see it. It borrows all of its state from them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "pyacrl/step_cost.h"

namespace pyacrl {

// An env's keywords or reset options, in the order that its description lists them.
struct Numbers {
  static constexpr int kCapacity = 8;
  double values[kCapacity] = {};
  PYACRL_HD double operator[](int i) const { return values[i]; }
};

struct EnvDescription {
  using Defaults = std::vector<std::pair<std::string, double>>;
  std::string id;
  int max_episode_steps;  // 0 for none
  std::vector<double> observation_low = {}, observation_high = {};
  int observation_classes = 0;  // above 0: an observation is one int64 below this, not float32s
  std::vector<double> action_low = {}, action_high = {};  // empty for discrete actions
  Defaults keywords = {}, reset_options = {};
};

struct EnvState {
  Index count;
  int time_limit;          // 0 for none
  double* variables;       // [state size, count]
  std::uint64_t* streams;  // [count, Pcg64::kWords]
  std::int32_t* elapsed;   // [count]
  std::uint8_t* ended;     // [count]: the episode is over and the env is not yet reset
  double* fault;
  double* tally;  // [count, 1 + 2 * numbers in an info]; see `tally_episode`
};

// Adds an episode's last info, in which NaN is an absent number, to its env's row of `tally`. A row
// holds the steps within which an episode must begin to count, then each number's sum and count.
PYACRL_HD void tally_episode(double* tally, Index env, const double* info, Index size, int length) {
  double* row = tally + env * (1 + 2 * size);
  for (Index k = 0; k < size && row[0] > 0; ++k) {
    if (info[k] != info[k]) continue;
    row[1 + 2 * k] += info[k];
    row[2 + 2 * k] += 1;
  }
  row[0] -= length;
}

enum class Autoreset { next_step, same_step, disabled };

struct Step {
  Autoreset autoreset;
  // Actions that a policy sampled are clipped to the action space; a user's are checked instead.
  bool sampled;
  const void* actions;  // int64 [count] or float32 [count, action size]
  void* observations;
  void* final_observations;  // same_step only; holds where an episode ended
  double* rewards64;         // one of these two is set
  float* rewards32;
  std::uint8_t* terminated;
  std::uint8_t* truncated;
  double* final_variables = nullptr;  // same_step only, if wanted: the state where an episode ended
};

// All that a rollout needs of envs.
class EnvStepper {
 public:
  explicit EnvStepper(double guessed_nanoseconds) : cost(guessed_nanoseconds) {}
  virtual ~EnvStepper() = default;

  // Changes nothing if it flags a fault.
  virtual void step(const Executor&, const Step&) = 0;
  // Steps up to kSpan envs on the calling thread with sampled actions. CPU back ends only.
  virtual void step_span(const Step&, Index first, int count) = 0;
  // A span cannot throw, so an env's own error waits until all threads are done.
  virtual bool has_failed() const { return false; }
  virtual void raise_failure() {}

  StepCost cost;
};

class EnvBatch : public EnvStepper {
 public:
  using EnvStepper::EnvStepper;

  // `seeds` is [count, 2], low word first. A null `mask` means every env.
  virtual void seed(const Executor&, const std::uint64_t* seeds, const std::uint8_t* mask) = 0;
  virtual void reset(const Executor&, const Numbers& options, const std::uint8_t* mask,
                     void* observations) = 0;
};

struct EnvType {
  EnvDescription description;
  int state_size, action_choices, action_size;
  int observation_size, observation_classes;
  bool step_draws;  // whether `step` takes random numbers
  std::function<std::unique_ptr<EnvBatch>(const Numbers& keywords, const EnvState&)> make;
  int info_size = 0;
};

}  // namespace pyacrl
