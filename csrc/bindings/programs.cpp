// Envs behind the plain C interface.
#include "bindings/bindings.h"
#include "envs/program_driver.h"

namespace pyacrl {
namespace {

using namespace py::literals;

struct BoundProgramEnvs : BoundEnvs {
  py::object raise;
  ProgramDriver& driver() { return static_cast<ProgramDriver&>(*batch); }
};

std::unique_ptr<BoundProgramEnvs> make_envs(std::uintptr_t reset, std::uintptr_t step,
                                            std::uintptr_t constants, int count, int time_limit,
                                            int threads, Index observation_size,
                                            const std::string& observation_dtype,
                                            int action_choices, int action_size, bool float_actions,
                                            bool rounds_actions, int info_size,
                                            const py::dict& named, py::object raise) {
  require(reset && step, "a program needs the addresses of its reset and its step");
  require(count > 0 && time_limit >= 0, "count must be positive and time_limit not negative");
  require(observation_size > 0 && action_choices >= 0 && action_size > 0 && info_size >= 0,
          "bad space sizes");
  auto envs = std::make_unique<BoundProgramEnvs>();
  envs->threads = threads;
  envs->raise = std::move(raise);
  Program program{};
  const auto bind = [&]<class T>(T*& field, const char* name, Index size) {
    field = envs->arrays.get<T>(named[name], name, size);
  };
  const DType dtype = parse_dtype(observation_dtype);
  program.reset = reinterpret_cast<PyacrlEnvFunction>(reset);
  program.step = reinterpret_cast<PyacrlEnvFunction>(step);
  program.constants = reinterpret_cast<const void*>(constants);
  program.count = count;
  program.time_limit = time_limit;
  program.observation_bytes = observation_size * size_of(dtype);
  program.action_choices = action_choices;
  program.action_size = action_size;
  program.float_actions = float_actions;
  program.rounds_actions = rounds_actions;
  program.info_size = info_size;
  bind(program.state_addresses, "state_addresses", count);
  bind(program.action_low, "action_low", action_size);
  bind(program.action_high, "action_high", action_size);
  if (named.contains("masks")) bind(program.masks, "masks", Index(count) * action_choices);
  bind(program.infos, "infos", Index(count) * info_size);
  bind(program.final_infos, "final_infos", Index(count) * info_size);
  bind(program.tally, "tally", Index(count) * (1 + 2 * info_size));
  bind(program.elapsed, "elapsed", count);
  bind(program.ended, "ended", count);
  bind(program.fault, "fault", 1);
  envs->shape = {count,
                 observation_size,
                 dtype,
                 action_choices,
                 action_size,
                 float_actions ? DType::f32 : DType::i64,
                 0};
  envs->fault = program.fault;
  const auto raise_in_python = [raise = py::handle(envs->raise)](Index env, std::int32_t code) {
    const py::gil_scoped_acquire gil;
    raise(env, code);
  };
  envs->batch = std::make_unique<ProgramDriver>(program, raise_in_python);
  return envs;
}

void reset(BoundProgramEnvs& envs, py::handle mask, py::handle observations) {
  Arrays call = Arrays::beside(envs.arrays);
  const auto* chosen = call.optional<const std::uint8_t>(mask, "mask", envs.shape.count);
  void* out = envs.observations(call, observations, "observations");
  envs.run([&](const Executor& executor) { envs.driver().reset(executor, chosen, out); });
}

}  // namespace

void bind_programs(py::module_& module) {
  py::class_<BoundProgramEnvs, BoundEnvs>(module, "ProgramEnvs", py::module_local())
      .def(py::init(&make_envs), py::kw_only(), "reset"_a, "step"_a, "constants"_a, "count"_a,
           "time_limit"_a, "threads"_a, "observation_size"_a, "observation_dtype"_a,
           "action_choices"_a, "action_size"_a, "float_actions"_a, "rounds_actions"_a,
           "info_size"_a, "arrays"_a, "raise_error"_a)
      .def("reset", reset);
}

}  // namespace pyacrl
