// The three sources of dynamics: built in, a table, or a library built elsewhere.
#include <dlfcn.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "envs/built_in.h"
#include "pyacrl/plugin.h"

namespace pyacrl {
namespace {

using namespace py::literals;

py::dict describe(const BoundEnvType& bound) {
  const EnvType& type = bound.type;
  const EnvDescription& env = type.description;
  return py::dict(
      "id"_a = env.id, "max_episode_steps"_a = env.max_episode_steps,
      "state_size"_a = type.state_size, "step_draws"_a = type.step_draws,
      "action_choices"_a = type.action_choices, "observation_classes"_a = type.observation_classes,
      "observation_low"_a = env.observation_low, "observation_high"_a = env.observation_high,
      "action_low"_a = env.action_low, "action_high"_a = env.action_high,
      "keywords"_a = py::dict(py::cast(env.keywords)),
      "reset_options"_a = py::dict(py::cast(env.reset_options)));
}

py::list built_in_ids() {
  py::list ids;
  for (const EnvType& type : built_in_envs()) ids.append(type.description.id);
  return ids;
}

BoundEnvType from_id(const std::string& id) {
  for (const EnvType& type : built_in_envs())
    if (type.description.id == id) return {type};
  throw py::value_error("no such native env");
}

BoundEnvType from_table(int states, int actions, int outcomes, int feature_size,
                        py::handle start_thresholds, py::handle thresholds,
                        py::handle probabilities, py::handle rewards, py::handle next_states,
                        py::handle terminated, py::handle features) {
  require(states > 0 && actions > 0 && outcomes > 0 && feature_size >= 0 &&
              double(states) * actions * outcomes < 1e15 &&
              features.is_none() == (feature_size == 0),
          "the table's sizes are out of range");
  const Index size = Index(states) * actions * outcomes;
  BoundEnvType bound{};
  Arrays& arrays = bound.arrays;
  bound.type = tabular_env_type(
      {states, actions, outcomes, feature_size,
       arrays.get<const double>(start_thresholds, "start_thresholds", states),
       arrays.get<const double>(thresholds, "thresholds", size),
       arrays.get<const double>(probabilities, "probabilities", size),
       arrays.get<const double>(rewards, "rewards", size),
       arrays.get<const std::int32_t>(next_states, "next_states", size),
       arrays.get<const std::uint8_t>(terminated, "terminated", size),
       arrays.optional<const float>(features, "features", Index(states) * feature_size)});
  return bound;
}

// The library stays loaded, as an extension module does.
BoundEnvType from_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw py::import_error(dlerror());
  const auto interface =
      reinterpret_cast<decltype(&pyacrl_interface)>(dlsym(library, "pyacrl_interface"));
  const auto fill = reinterpret_cast<decltype(&pyacrl_env_type)>(dlsym(library, "pyacrl_env_type"));
  if (!interface || !fill) throw py::import_error(path + " holds no pyacrl env");
  if (const std::string theirs = interface(); theirs != PYACRL_INTERFACE)
    throw py::import_error(path + " was built against another version of pyacrl's headers (" +
                           theirs + ", not " PYACRL_INTERFACE "): build and install it again");
  BoundEnvType bound{};
  fill(&bound.type);
  return bound;
}

}  // namespace

void bind_env_types(py::module_& module) {
  py::class_<BoundEnvType>(module, "EnvType", py::module_local())
      .def_static("built_in_ids", built_in_ids)
      .def_static("from_id", from_id)
      .def_static("from_table", from_table)
      .def_static("from_library", from_library)
      .def("describe", describe);
}

}  // namespace pyacrl
