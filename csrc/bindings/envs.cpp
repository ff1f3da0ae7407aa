#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "pyacrl/pcg64.h"

namespace pyacrl {
namespace {

using namespace py::literals;

struct BoundKernelEnvs : BoundEnvs {
  const EnvType* type;
  EnvBatch& kernels() { return static_cast<EnvBatch&>(*batch); }
};

Numbers to_numbers(const std::vector<double>& values, const EnvDescription::Defaults& names) {
  require(values.size() == names.size(), "wrong number of keywords or options");
  Numbers numbers;
  std::copy(values.begin(), values.end(), numbers.values);
  return numbers;
}

std::unique_ptr<BoundKernelEnvs> make_envs(const BoundEnvType& bound,
                                           const std::vector<double>& keywords, int count,
                                           int time_limit, int threads, py::handle variables,
                                           py::handle streams, py::handle elapsed, py::handle ended,
                                           py::handle fault, py::handle tally) {
  const EnvType* type = &bound.type;
  require(count > 0 && time_limit >= 0, "count must be positive and time_limit not negative");
  auto envs = std::make_unique<BoundKernelEnvs>();
  Arrays& arrays = envs->arrays = Arrays::beside(bound.arrays);
  envs->threads = threads;
  envs->type = type;
  const EnvState state{
      count,
      time_limit,
      arrays.get<double>(variables, "variables", Index(count) * type->state_size),
      arrays.get<std::uint64_t>(streams, "streams", Index(count) * Pcg64::kWords),
      arrays.get<std::int32_t>(elapsed, "elapsed", count),
      arrays.get<std::uint8_t>(ended, "ended", count),
      arrays.get<double>(fault, "fault", 1),
      arrays.get<double>(tally, "tally", Index(count) * (1 + 2 * type->info_size))};
  envs->batch = type->make(to_numbers(keywords, type->description.keywords), state);
  const DType dtype = type->observation_classes ? DType::i64 : DType::f32;
  envs->shape = {count,
                 type->observation_size,
                 dtype,
                 type->action_choices,
                 type->action_size,
                 type->action_choices ? DType::i64 : DType::f32,
                 type->state_size};
  envs->fault = state.fault;
  return envs;
}

void seed(BoundKernelEnvs& envs, py::handle seeds, py::handle mask) {
  Arrays call = Arrays::beside(envs.arrays);
  const auto* words = call.get<const std::uint64_t>(seeds, "seeds", 2 * envs.shape.count);
  const auto* chosen = call.optional<const std::uint8_t>(mask, "mask", envs.shape.count);
  envs.run([&](const Executor& executor) { envs.kernels().seed(executor, words, chosen); });
}

void reset(BoundKernelEnvs& envs, const std::vector<double>& options, py::handle mask,
           py::handle observations) {
  Arrays call = Arrays::beside(envs.arrays);
  const Numbers numbers = to_numbers(options, envs.type->description.reset_options);
  const auto* chosen = call.optional<const std::uint8_t>(mask, "mask", envs.shape.count);
  void* out = envs.observations(call, observations, "observations");
  envs.run([&](const Executor& executor) { envs.kernels().reset(executor, numbers, chosen, out); });
}

// Returns false if a fault is known. On a GPU it stays in the fault array until someone looks.
bool step(BoundEnvs& envs, int autoreset, bool sampled, py::handle actions, py::handle observations,
          py::handle final_observations, py::handle rewards, py::handle terminated,
          py::handle truncated, py::handle final_variables) {
  require(autoreset >= 0 && autoreset <= int(Autoreset::disabled), "unknown autoreset mode");
  Arrays call = Arrays::beside(envs.arrays);
  const Index count = envs.shape.count;
  Step step{};
  step.autoreset = Autoreset(autoreset);
  step.sampled = sampled;
  if (envs.shape.action_dtype == DType::i64)
    step.actions = call.get<const std::int64_t>(actions, "actions", count * envs.shape.action_size);
  else
    step.actions = call.get<const float>(actions, "actions", count * envs.shape.action_size);
  step.observations = envs.observations(call, observations, "observations");
  if (step.autoreset == Autoreset::same_step)
    step.final_observations = envs.observations(call, final_observations, "final_observations");
  Array reward_array(rewards, "rewards");
  if (reward_array.dtype == DType::f64)
    step.rewards64 = static_cast<double*>(
        call.take(std::move(reward_array), "rewards", DType::f64, count, true));
  else
    step.rewards32 =
        static_cast<float*>(call.take(std::move(reward_array), "rewards", DType::f32, count, true));
  step.terminated = call.get<std::uint8_t>(terminated, "terminated", count);
  step.truncated = call.get<std::uint8_t>(truncated, "truncated", count);
  step.final_variables =
      call.optional<double>(final_variables, "final_variables", count * envs.shape.state_size);
  bool sound = true;
  envs.run([&](const Executor& executor) {
    envs.batch->step(executor, step);
    sound = kModuleUsesCuda || !has_fault(envs.fault);
  });
  return sound;
}

}  // namespace

void bind_envs(py::module_& module) {
  bind_env_types(module);
  py::class_<BoundEnvs>(module, "Stepper", py::module_local())
      .def("step", step, "autoreset"_a, "sampled"_a, "actions"_a, "observations"_a,
           "final_observations"_a, "rewards"_a, "terminated"_a, "truncated"_a,
           "final_variables"_a = py::none());
  py::class_<BoundKernelEnvs, BoundEnvs>(module, "Envs", py::module_local())
      .def(py::init(&make_envs), py::keep_alive<1, 2>(), "kind"_a, py::kw_only(), "keywords"_a,
           "count"_a, "time_limit"_a, "threads"_a, "variables"_a, "streams"_a, "elapsed"_a,
           "ended"_a, "fault"_a, "tally"_a)
      .def("seed", seed)
      .def("reset", reset);
  bind_programs(module);
}

}  // namespace pyacrl
