#include "mlp/mlp.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "runtime/step_count.h"

namespace pyacrl {
namespace {

struct BoundMlp : Bound {
  py::object storage_owner;
  BoundStorage* storage;
  bool has_policy = false;
  std::unique_ptr<Mlp> mlp;

  template <class Work>
  void run_on_storage(const Work& work) {
    const Exclusive exclusive(storage->busy);
    run(work);
  }
};

// (value, gradient, first moment, second moment).
Parameter to_parameter(Arrays& arrays, const py::tuple& four, Index size) {
  return {arrays.get<float>(four[0], "a parameter", size),
          arrays.get<float>(four[1], "a gradient", size),
          arrays.get<float>(four[2], "a first moment", size),
          arrays.get<float>(four[3], "a second moment", size)};
}

// Appends (weight or None, bias) to a layer and returns its first row.
int add_piece(Arrays& arrays, Layer& layer, py::handle source, Index rows) {
  const auto pair = source.cast<py::tuple>();
  require(rows > 0 && rows < 1 << 24, "a layer must have between 1 and 2^24 outputs");
  Piece piece{layer.outputs, int(rows), {}, to_parameter(arrays, pair[1].cast<py::tuple>(), rows)};
  if (!pair[0].is_none())
    piece.weight = to_parameter(arrays, pair[0].cast<py::tuple>(), rows * layer.inputs);
  layer.pieces.push_back(piece);
  layer.outputs += piece.rows;
  return piece.first_row;
}

// (hidden layers, policy head, value head, log_std), each of the last three possibly None.
Tower to_tower(Arrays& arrays, const Rollout& rollout, const py::tuple& parts) {
  require(rollout.encoding.features() < 1 << 24, "observations must have under 2^24 features");
  Tower tower;
  Layer layer{int(rollout.encoding.features()), 0, {}};
  for (const py::handle hidden : parts[0]) {
    const py::object bias = hidden[py::int_(1)][py::int_(0)];
    add_piece(arrays, layer, hidden, Array(bias, "a bias").size);
    tower.layers.push_back(layer);
    layer = {layer.outputs, 0, {}};
  }
  const bool has_policy = !parts[1].is_none();
  if (has_policy) tower.head.policy = add_piece(arrays, layer, parts[1], rollout.policy_outputs());
  if (!parts[2].is_none()) tower.head.value = add_piece(arrays, layer, parts[2], 1);
  require(layer.outputs > 0, "a tower needs a head");
  if (has_policy && rollout.action_choices == 0)
    tower.head.log_std =
        add_piece(arrays, layer, py::make_tuple(py::none(), parts[3]), rollout.action_size);
  tower.layers.push_back(layer);
  return tower;
}

std::unique_ptr<BoundMlp> make_mlp(const py::object& storage, const std::vector<py::tuple>& towers,
                                   bool relu, bool tf32) {
  auto bound = std::make_unique<BoundMlp>();
  bound->storage_owner = storage;
  bound->storage = &storage.cast<BoundStorage&>();
  bound->threads = bound->storage->threads;
  bound->arrays = Arrays::beside(bound->storage->arrays);
  require(towers.size() == 1 || towers.size() == 2, "a network has one tower or two");
  const Rollout& rollout = bound->storage->rollout;
  Network network{{}, relu ? Activation::relu : Activation::tanh, tf32};
  for (const py::tuple& tower : towers)
    network.towers.push_back(to_tower(bound->arrays, rollout, tower));
  bound->has_policy = network.towers[0].head.policy >= 0;
  bound->run([&](const Executor& executor) { bound->mlp = Mlp::make(executor, network, rollout); });
  return bound;
}

void forward(BoundMlp& bound, py::handle observations, py::handle outputs, py::handle values,
             py::handle needed) {
  Arrays call = Arrays::beside(bound.arrays);
  Forward job{};
  job.observations = bound.storage->observations(call, observations, job.count);
  job.outputs =
      call.optional<float>(outputs, "outputs", job.count * bound.storage->rollout.policy_outputs());
  job.values = call.optional<float>(values, "values", job.count);
  job.needed = call.optional<const std::uint8_t>(needed, "needed", job.count);
  bound.run([&](const Executor& executor) { bound.mlp->forward(executor, job); });
}

void act(BoundMlp& bound, Index step) {
  require(bound.has_policy, "this network has no policy");
  bound.storage->row(step);
  bound.run_on_storage([&](const Executor& executor) { bound.mlp->act(executor, step); });
}

// Checks a rollout's arguments, and returns the work of collecting it.
auto collecting(BoundMlp& bound, Arrays& call, BoundEnvs& envs, py::handle observations,
                py::handle final_observations) {
  const Rollout& rollout = bound.storage->rollout;
  require(bound.has_policy, "this network has no policy");
  require(envs.state.count == rollout.envs && envs.observation_size() == rollout.encoding.size &&
              rollout.encoding.dtype == envs.observation_dtype() &&
              envs.type->action_choices == rollout.action_choices &&
              envs.type->action_size == rollout.action_size,
          "the envs do not fit the storage");
  bound.arrays.require_same_device(envs.arrays);
  void* current = envs.observations(call, observations, "observations");
  void* final = envs.observations(call, final_observations, "final_observations");
  return [&bound, &envs, current, final](const Executor& executor) {
    const Exclusive exclusive(envs.busy);
    bound.mlp->collect(executor, *envs.batch, current, final);
  };
}

void collect(BoundMlp& bound, BoundEnvs& envs, py::handle observations,
             py::handle final_observations) {
  Arrays call = Arrays::beside(bound.arrays);
  bound.run_on_storage(collecting(bound, call, envs, observations, final_observations));
}

// `optimizer` is (adam, beta1, beta2, eps, max_grad_norm, steps, schedule).
Update to_update(Arrays& call, const py::tuple& optimizer, double kl_limit) {
  Update update{};
  update.kl_limit = kl_limit;
  update.optimizer = {optimizer[0].cast<bool>(),   optimizer[1].cast<double>(),
                      optimizer[2].cast<double>(), optimizer[3].cast<double>(),
                      optimizer[4].cast<double>(), call.get<double>(optimizer[5], "steps", 1)};
  update.schedule = call.records<Schedule>(optimizer[6], "schedule", 1);
  return update;
}

// `settings` is a FusedUpdate.
auto updating(BoundMlp& bound, Arrays& call, const py::tuple& optimizer, py::handle rows,
              const py::tuple& settings) {
  require(settings.size() == 8, "an update has eight settings");
  Update job = to_update(call, optimizer, settings[2].cast<double>());
  job.epochs = settings[0].cast<Index>();
  job.batch_size = settings[1].cast<Index>();
  require(job.batch_size > 0, "batch_size must be positive");
  job.selection = bound.storage->select(call, rows);
  require(job.selection.count <= bound.storage->rollout.samples(), "rows lists too many samples");
  job.loss = {settings[3].cast<bool>(), settings[4].cast<bool>(), settings[5].cast<float>(),
              settings[6].cast<float>(), settings[7].cast<float>()};
  return [&bound, job](const Executor& executor) {
    count_steps_atomically(executor, job,
                           [&](const Update& own) { bound.mlp->update(executor, own); });
  };
}

void update(BoundMlp& bound, const py::tuple& optimizer, py::handle rows,
            const py::args& settings) {
  Arrays call = Arrays::beside(bound.arrays);
  bound.run_on_storage(updating(bound, call, optimizer, rows, settings));
}

// A whole iteration in one call, so that threads which each run their own seldom need the GIL.
void iterate(BoundMlp& bound, BoundEnvs& envs, py::handle observations,
             py::handle final_observations, double gamma, double lambda, const py::tuple& optimizer,
             const py::tuple& settings) {
  Arrays call = Arrays::beside(bound.arrays);
  const auto collect = collecting(bound, call, envs, observations, final_observations);
  const auto update = updating(bound, call, optimizer, py::none(), settings);
  bound.run_on_storage([&](const Executor& executor) {
    begin_rollout(executor, bound.storage->rollout);
    bound.mlp->refresh(executor);
    collect(executor);
    if (executor.interrupted()) return;
    bound.storage->statistics->finish(executor, gamma, lambda);
    update(executor);
  });
}

void plan(BoundStorage& storage, const py::tuple& optimizer, double kl_limit, py::handle measured,
          py::handle out) {
  Arrays call = Arrays::beside(storage.arrays);
  const Update job = to_update(call, optimizer, kl_limit);
  const float* from = call.get<const float>(measured, "measured", kPlanSize);
  float* to = call.get<float>(out, "plan", kPlanSize);
  storage.run([&](const Executor& executor) {
    count_steps_atomically(executor, job, [&](const Update& own) {
      plan_step(executor, storage.rollout, own, from, to);
    });
  });
}

}  // namespace

void bind_mlp(py::module_& module) {
  module.def("plan_step", plan);
  py::class_<BoundMlp>(module, "Mlp", py::module_local())
      .def(py::init(&make_mlp))
      .def("refresh",
           [](BoundMlp& bound) {
             bound.run([&](const Executor& executor) { bound.mlp->refresh(executor); });
           })
      .def("forward", forward)
      .def("act", act)
      .def("collect", collect)
      .def("update", update)
      .def("iterate", iterate);
}

}  // namespace pyacrl
