#include "learn/learner.h"

#include "bindings/bindings.h"
#include "learn/plan_step.h"

namespace pyacrl {
namespace {

using namespace py::literals;

struct BoundOptimizerSettings {
  Arrays arrays;
  OptimizerSettings settings;
};

struct BoundLearner {
  BoundNetwork& network;
  BoundStorage& storage;
  std::unique_ptr<Learner> learner;
};

BoundOptimizerSettings make_optimizer_settings(bool adam, double beta1, double beta2, double eps,
                                               double max_grad_norm, py::handle steps,
                                               py::handle schedule, py::handle steering,
                                               double weight_decay, bool decoupled) {
  require(weight_decay >= 0, "weight_decay must not be negative");
  BoundOptimizerSettings bound;
  bound.settings = {
      adam,
      decoupled,
      beta1,
      beta2,
      eps,
      max_grad_norm,
      weight_decay,
      bound.arrays.get<double>(steps, "steps", 1),
      bound.arrays.records<Schedule>(schedule, "schedule", 1),
      steering.is_none() ? nullptr : bound.arrays.records<Steering>(steering, "steering", 1)};
  return bound;
}

UpdateSettings make_update_settings(Index epochs, Index batch_size, double kl_limit, bool use_ratio,
                                    bool normalize_advantage, float clip_range_vf, float ent_coef,
                                    float vf_coef) {
  require(batch_size > 0, "batch_size must be positive");
  return {epochs, batch_size, kl_limit,
          LossSettings{use_ratio, normalize_advantage, clip_range_vf, ent_coef, vf_coef}};
}

BoundLearner make_learner(BoundNetwork& network, BoundStorage& storage) {
  storage.require_fit(network);
  require(network.network->architecture().is_trainable(),
          "a network that learns needs a gradient and two moments for each parameter");
  BoundLearner bound{network, storage, nullptr};
  storage.run_with(network, [&](const Executor& executor) {
    bound.learner = Learner::make(executor, *network.network, storage.rollout);
  });
  return bound;
}

Update to_update(Arrays& call, const BoundStorage& storage, const BoundOptimizerSettings& optimizer,
                 const UpdateSettings& settings, py::handle rows) {
  storage.arrays.require_same_device(optimizer.arrays);
  const Selection selection = storage.select(call, rows);
  require(selection.count <= storage.rollout.samples(), "rows lists too many samples");
  return {settings, optimizer.settings, selection};
}

void update(BoundLearner& bound, const BoundOptimizerSettings& optimizer,
            const UpdateSettings& settings, py::handle rows) {
  Arrays call = Arrays::beside(bound.storage.arrays);
  const Update job = to_update(call, bound.storage, optimizer, settings, rows);
  bound.storage.run_with(bound.network,
                         [&](const Executor& executor) { bound.learner->update(executor, job); });
}

// Row `index` of a [minibatches, 3] table of BatchSums.
BatchSums* sums_at(Arrays& call, py::handle table, Index index, Index& rows) {
  rows = Array(table, "sums").size / BatchSums::kCount;
  require(index >= 0 && index < rows, "the table of sums has no such row");
  return call.records<BatchSums>(table, "sums", rows) + index;
}

Index begin_epoch(BoundLearner& bound, const BoundOptimizerSettings& optimizer,
                  const UpdateSettings& settings, py::handle rows, Index epoch, py::handle table) {
  Arrays call = Arrays::beside(bound.storage.arrays);
  const Update job = to_update(call, bound.storage, optimizer, settings, rows);
  Index most, count = 0;
  BatchSums* sums = sums_at(call, table, 0, most);
  bound.storage.run_with(bound.network, [&](const Executor& executor) {
    count = bound.learner->begin_epoch(executor, job, epoch, sums, most);
  });
  return count;
}

// Calls part(executor, update, sums, terms) for one minibatch of a data-parallel job.
template <class Part>
void run_part(BoundLearner& bound, const BoundOptimizerSettings& optimizer,
              const UpdateSettings& settings, Index minibatch, py::handle table, py::handle terms,
              const Part& part) {
  Arrays call = Arrays::beside(bound.storage.arrays);
  const Update job = to_update(call, bound.storage, optimizer, settings, py::none());
  Index most;
  const BatchSums* sums = sums_at(call, table, minibatch, most);
  float* own = call.get<float>(terms, "terms", kLossTerms);
  bound.storage.run_with(bound.network,
                         [&](const Executor& executor) { part(executor, job, sums, own); });
}

void differentiate(BoundLearner& bound, const BoundOptimizerSettings& optimizer,
                   const UpdateSettings& settings, Index minibatch, py::handle table,
                   py::handle terms) {
  run_part(bound, optimizer, settings, minibatch, table, terms,
           [&](const Executor& executor, const Update& job, const BatchSums* sums, float* own) {
             bound.learner->differentiate(executor, job, minibatch, sums, own);
           });
}

bool descend(BoundLearner& bound, const BoundOptimizerSettings& optimizer,
             const UpdateSettings& settings, Index minibatch, py::handle table, py::handle terms) {
  bool goes_on = false;
  run_part(bound, optimizer, settings, minibatch, table, terms,
           [&](const Executor& executor, const Update& job, const BatchSums* sums, float* own) {
             goes_on = bound.learner->descend(executor, job, sums, own);
           });
  return goes_on;
}

void iterate(BoundLearner& bound, BoundEnvs& bound_envs, py::handle observations,
             py::handle final_observations, double gamma, double lambda,
             const BoundOptimizerSettings& optimizer, const UpdateSettings& settings) {
  BoundStorage& storage = bound.storage;
  Arrays call = Arrays::beside(storage.arrays);
  const Envs envs =
      storage.take_envs(call, bound.network, bound_envs, observations, final_observations);
  const Update job = to_update(call, storage, optimizer, settings, py::none());
  const Exclusive exclusive(bound_envs.busy);
  storage.run_with(bound.network, [&](const Executor& executor) {
    bound.learner->iterate(executor, envs, *storage.statistics, gamma, lambda, job);
  });
}

void plan(BoundStorage& storage, const BoundOptimizerSettings& optimizer, double kl_limit,
          py::handle measured, py::handle out) {
  require(optimizer.settings.weight_decay == 0, "a plan has no place for weight_decay");
  storage.arrays.require_same_device(optimizer.arrays);
  Arrays call = Arrays::beside(storage.arrays);
  const float* from = call.get<const float>(measured, "measured", kPlanSize);
  float* to = call.get<float>(out, "plan", kPlanSize);
  storage.run([&](const Executor& executor) {
    plan_step(executor, storage.rollout, optimizer.settings, kl_limit, from, to);
  });
}

}  // namespace

void bind_learner(py::module_& module) {
  py::class_<BoundOptimizerSettings>(module, "OptimizerSettings", py::module_local())
      .def(py::init(&make_optimizer_settings), py::kw_only(), "adam"_a, "beta1"_a, "beta2"_a,
           "eps"_a, "max_grad_norm"_a, "steps"_a, "schedule"_a, "steering"_a = py::none(),
           "weight_decay"_a = 0.0, "decoupled"_a = false);
  py::class_<UpdateSettings>(module, "UpdateSettings", py::module_local())
      .def(py::init(&make_update_settings), py::kw_only(), "epochs"_a, "batch_size"_a, "kl_limit"_a,
           "use_ratio"_a, "normalize_advantage"_a, "clip_range_vf"_a, "ent_coef"_a, "vf_coef"_a);
  py::class_<BoundLearner>(module, "Learner", py::module_local())
      .def(py::init(&make_learner), py::keep_alive<1, 2>(), py::keep_alive<1, 3>(), "network"_a,
           "storage"_a)
      .def("update", update)
      .def("begin_epoch", begin_epoch)
      .def("differentiate", differentiate)
      .def("descend", descend)
      .def("iterate", iterate);
  module.def("plan_step", plan);
}

}  // namespace pyacrl
