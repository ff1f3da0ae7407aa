// Runs envs behind the plain C interface over a batch: time limits, autoreset and their errors.
#pragma once

#include "pyacrl/env_abi.h"
#include "pyacrl/env_batch.h"

namespace pyacrl {

// All of it is borrowed.
struct Program {
  PyacrlEnvFunction reset, step;
  const void* constants;
  const std::uint64_t* state_addresses;  // [count]
  Index count;
  int time_limit;  // 0 for none
  Index observation_bytes;
  int action_choices, action_size;  // as a Rollout's
  // [action_size]. For discrete actions, the first and last choice of each component.
  const double *action_low, *action_high;
  bool float_actions;   // if any component is continuous
  bool rounds_actions;  // for a Box of integers
  Index info_size;
  std::uint8_t* masks;          // [count, action_choices], or null
  double *infos, *final_infos;  // [count, info_size]; the second holds where an episode ended
  double* tally;                // these four as an EnvState's
  std::int32_t* elapsed;
  std::uint8_t* ended;
  double* fault;
};

class ProgramDriver final : public EnvStepper {
 public:
  // Throws the exception for an env's error code, on the thread that called the driver.
  using Raise = std::function<void(Index env, std::int32_t code)>;

  ProgramDriver(const Program&, Raise);

  // A null `mask` means every env. The others' observations stay as they are.
  void reset(const Executor&, const std::uint8_t* mask, void* observations);
  void step(const Executor&, const Step&) override;
  void step_span(const Step&, Index first, int count) override;
  bool has_failed() const override { return has_failed_.load(std::memory_order_relaxed); }
  void raise_failure() override;

 private:
  void check(const Step&, Index env) const;
  const void* action(const Step&, Index env);
  bool invoke(PyacrlEnvFunction, Index env, void* observations, PyacrlEnvCall&);
  void restart(Index env, void* observations);
  void advance(const Step&, Index env, PyacrlEnvCall&);

  Program program_;
  Raise raise_;
  std::vector<float> clipped_;
  std::vector<std::int32_t> codes_;
  std::atomic<bool> has_failed_{false};
  StepCost reset_cost_;
};

}  // namespace pyacrl
