#include "envs/program_driver.h"

#include <cmath>
#include <limits>

#include "pyacrl/parallel.h"

namespace pyacrl {
namespace {

// Until they are measured: too many threads for a quick env lose less than too few for a slow one.
constexpr double kGuessedNanoseconds = 10'000;

}  // namespace

ProgramDriver::ProgramDriver(const Program& program, Raise raise)
    : EnvStepper(kGuessedNanoseconds),
      program_(program),
      raise_(std::move(raise)),
      clipped_(program.float_actions ? program.count * program.action_size : 0),
      codes_(program.count),
      reset_cost_(kGuessedNanoseconds) {}

void ProgramDriver::reset(const Executor& executor, const std::uint8_t* mask, void* observations) {
  for_each_span(executor, program_.count, reset_cost_, [&](Index first, int count) {
    for (Index env = first; env < first + count; ++env)
      if (!mask || mask[env]) restart(env, observations);
  });
  raise_failure();
}

void ProgramDriver::step(const Executor& executor, const Step& step) {
  for (Index env = 0; !step.sampled && env < program_.count; ++env) check(step, env);
  if (has_fault(program_.fault)) return;
  for_each_span(executor, program_.count, cost,
                [&](Index first, int count) { step_span(step, first, count); });
  raise_failure();
}

void ProgramDriver::step_span(const Step& step, Index first, int count) {
  for (Index env = first; env < first + count; ++env) {
    PyacrlEnvCall call{};
    if (program_.ended[env])
      restart(env, step.observations);
    else
      advance(step, env, call);
    step.terminated[env] = call.terminated != 0;
    step.truncated[env] = call.truncated != 0;
    if (step.rewards64)
      step.rewards64[env] = call.reward;
    else
      step.rewards32[env] = float(call.reward);
  }
}

void ProgramDriver::raise_failure() {
  if (!has_failed()) return;
  has_failed_ = false;
  const auto first = std::ranges::find_if(codes_, [](std::int32_t code) { return code != 0; });
  const std::int32_t code = *first;
  std::ranges::fill(codes_, 0);
  raise_(first - codes_.begin(), code);
}

void ProgramDriver::check(const Step& step, Index env) const {
  if (program_.ended[env]) {  // an autoreset ignores the action
    if (step.autoreset == Autoreset::disabled) flag_fault(program_.fault, env, Fault::needs_reset);
    return;
  }
  bool is_legal = true;
  for (Index k = 0, at = env * program_.action_size; k < program_.action_size; ++k, ++at) {
    if (!program_.float_actions) {
      const double choice = double(static_cast<const std::int64_t*>(step.actions)[at]);
      is_legal &= choice >= program_.action_low[k] && choice <= program_.action_high[k];
    } else {
      is_legal &= is_finite(static_cast<const float*>(step.actions)[at]);
    }
  }
  if (!is_legal) flag_fault(program_.fault, env, Fault::action);
}

const void* ProgramDriver::action(const Step& step, Index env) {
  const Index at = env * program_.action_size;
  if (!program_.float_actions) return static_cast<const std::int64_t*>(step.actions) + at;
  for (int k = 0; k < program_.action_size; ++k) {
    const double raw = static_cast<const float*>(step.actions)[at + k];
    // A broken policy's NaN is the audit's to report, and must not be blamed on the env.
    const double wanted = !is_finite(raw) ? 0 : program_.rounds_actions ? std::nearbyint(raw) : raw;
    clipped_[at + k] = float(std::clamp(wanted, program_.action_low[k], program_.action_high[k]));
  }
  return &clipped_[at];
}

bool ProgramDriver::invoke(PyacrlEnvFunction function, Index env, void* observations,
                           PyacrlEnvCall& call) {
  const Program& program = program_;
  call.state = reinterpret_cast<void*>(program.state_addresses[env]);
  call.observation = static_cast<char*>(observations) + env * program.observation_bytes;
  if (program.masks) call.action_mask = program.masks + env * program.action_choices;
  if (program.info_size) {
    call.info = program.infos + env * program.info_size;
    std::fill_n(call.info, program.info_size, std::numeric_limits<double>::quiet_NaN());
  }
  const std::int32_t code = function(program.constants, &call);
  if (code == 0) return true;
  if (!codes_[env]) codes_[env] = code;
  program.ended[env] = 1;  // it may be half-way through a step, so it takes no other
  has_failed_.store(true, std::memory_order_relaxed);
  return false;
}

void ProgramDriver::restart(Index env, void* observations) {
  PyacrlEnvCall call{};
  program_.elapsed[env] = 0;
  program_.ended[env] = 0;
  invoke(program_.reset, env, observations, call);
}

void ProgramDriver::advance(const Step& step, Index env, PyacrlEnvCall& call) {
  const Program& program = program_;
  call.action = action(step, env);
  if (!invoke(program.step, env, step.observations, call)) return;
  std::int32_t& elapsed = program.elapsed[env];
  elapsed += elapsed < std::numeric_limits<std::int32_t>::max();
  call.truncated |= program.time_limit && elapsed >= program.time_limit;
  if (!call.terminated && !call.truncated) return;
  program.ended[env] = 1;
  const Index bytes = program.observation_bytes, infos = env * program.info_size;
  tally_episode(program.tally, env, program.infos + infos, program.info_size, elapsed);
  if (step.autoreset != Autoreset::same_step) return;
  std::memcpy(static_cast<char*>(step.final_observations) + env * bytes,
              static_cast<char*>(step.observations) + env * bytes, bytes);
  std::copy_n(program.infos + infos, program.info_size, program.final_infos + infos);
  restart(env, step.observations);
}

}  // namespace pyacrl
