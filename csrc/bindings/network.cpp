#include <pybind11/stl.h>

#include "bindings/bindings.h"

namespace pyacrl {
namespace {

using namespace py::literals;

Activation to_activation(const std::string& given) {
#define PYACRL_MATCH_ACTIVATION(name, Type) \
  if (given == #name) return Activation::name;
  PYACRL_ACTIVATIONS(PYACRL_MATCH_ACTIVATION)
  throw py::value_error("there is no fused activation named " + given);
}

Cell to_cell(const std::string& given) {
#define PYACRL_MATCH_CELL(name, Type) \
  if (given == #name) return Cell::name;
  PYACRL_CELLS(PYACRL_MATCH_CELL)
  throw py::value_error("there is no fused cell named " + given);
}

Index size_of_parameter(py::handle named) {
  const Index size = Array(named["value"], "a parameter").size;
  require(size > 0, "a parameter is empty");
  return size;
}

Parameter to_parameter(Arrays& arrays, py::handle named, Index size) {
  return {arrays.get<float>(named["value"], "a parameter", size),
          arrays.optional<float>(named["gradient"], "a gradient", size),
          arrays.optional<float>(named["first_moment"], "a first moment", size),
          arrays.optional<float>(named["second_moment"], "a second moment", size)};
}

Linear to_linear(Arrays& arrays, py::handle named, Index inputs) {
  const Index outputs = size_of_parameter(named["bias"]);
  Linear linear{outputs, to_parameter(arrays, named["weight"], outputs * inputs),
                to_parameter(arrays, named["bias"], outputs)};
  if (named.contains("gain")) {
    linear.gain = to_parameter(arrays, named["gain"], outputs);
    linear.shift = to_parameter(arrays, named["shift"], outputs);
  }
  return linear;
}

// Sets `inputs` to its size.
Memory to_memory(Arrays& arrays, py::handle named, Index& inputs) {
  Memory memory{to_cell(py::str(named["cell"])), to_linear(arrays, named["input"], inputs), {}};
  inputs = memory.input.outputs / gates_of(memory.cell);
  if (!named["recurrent"].is_none())
    memory.recurrent = to_linear(arrays, named["recurrent"], inputs);
  return memory;
}

TowerParts to_parts(Arrays& arrays, const py::dict& named, Index inputs) {
  TowerParts parts;
  if (named.contains("columns")) parts.columns = named["columns"].cast<decltype(parts.columns)>();
  if (!parts.columns.empty()) inputs = Index(parts.columns.size());
  if (named.contains("memories"))
    for (const py::handle memory : named["memories"])
      parts.memories.push_back(to_memory(arrays, memory, inputs));
  for (const py::handle layer : named["hidden"])
    inputs = parts.hidden.emplace_back(to_linear(arrays, layer, inputs)).outputs;
  if (!named["policy"].is_none()) parts.policy = to_linear(arrays, named["policy"], inputs);
  if (!named["value"].is_none()) parts.value = to_linear(arrays, named["value"], inputs);
  if (!named["log_std"].is_none()) {
    const Index size = size_of_parameter(named["log_std"]);
    parts.log_std = {size, {}, to_parameter(arrays, named["log_std"], size)};
  }
  return parts;
}

std::unique_ptr<BoundNetwork> make_network(const BoundEncoding& encoding,
                                           const std::vector<py::dict>& towers,
                                           const std::string& activation, bool tf32, int threads,
                                           py::handle action_scale, py::handle action_offset) {
  auto bound = std::make_unique<BoundNetwork>();
  bound->threads = threads;
  Arrays& arrays = bound->arrays = Arrays::beside(encoding.arrays);
  require(towers.size() == 1 || towers.size() == 2, "a network has one tower or two");
  Architecture architecture{encoding.encoding, to_activation(activation), tf32};
  for (const py::dict& tower : towers)
    architecture.add_tower(to_parts(arrays, tower, encoding.encoding.features()));
  if (const HeadRows& head = architecture.first_head(); head.policy >= 0) {
    require(head.log_std >= 0 || (action_scale.is_none() && action_offset.is_none()),
            "only continuous actions can be scaled");
    architecture.scaling = {
        arrays.optional<const float>(action_scale, "action_scale", head.means),
        arrays.optional<const float>(action_offset, "action_offset", head.means)};
  }
  bound->run(
      [&](const Executor& executor) { bound->network = Network::make(executor, architecture); });
  return bound;
}

void refresh(BoundNetwork& bound) {
  bound.run([&](const Executor& executor) { bound.network->refresh(executor); });
}

void forward(BoundNetwork& bound, py::handle observations, py::handle outputs, py::handle values,
             py::handle needed, py::handle state, py::handle starts, py::handle next_state) {
  const Architecture& architecture = bound.network->architecture();
  Arrays call = Arrays::beside(bound.arrays);
  Forward job{};
  job.observations = take_observations(call, architecture.encoding, observations, job.count);
  job.outputs = call.optional<float>(outputs, "outputs",
                                     job.count * architecture.first_head().policy_outputs);
  job.values = call.optional<float>(values, "values", job.count);
  job.needed = call.optional<const std::uint8_t>(needed, "needed", job.count);
  if (const Index size = job.count * architecture.state_size; architecture.state_size > 0) {
    require(!state.is_none(), "a network with a memory needs its state");
    require(next_state.is_none() || needed.is_none(), "a next state needs every row");
    job.recall = {call.get<const float>(state, "state", size),
                  call.get<const std::uint8_t>(starts, "starts", job.count), true,
                  call.optional<float>(next_state, "next_state", size)};
  }
  bound.run([&](const Executor& executor) { bound.network->forward(executor, job); });
}

}  // namespace

void bind_network(py::module_& module) {
  py::class_<BoundNetwork>(module, "Network", py::module_local())
      .def(py::init(&make_network), py::keep_alive<1, 2>(), "encoding"_a, py::kw_only(), "towers"_a,
           "activation"_a, "tf32"_a, "threads"_a, "action_scale"_a = py::none(),
           "action_offset"_a = py::none())
      .def("refresh", refresh)
      .def("forward", forward, "observations"_a, "outputs"_a, "values"_a, "needed"_a,
           "state"_a = py::none(), "starts"_a = py::none(), "next_state"_a = py::none());
}

}  // namespace pyacrl
