#pragma once

#include "bindings/arrays.h"
#include "rollout/collect.h"
#include "rollout/statistics.h"

namespace pyacrl {

// A Python-visible object that borrows arrays and serves one thread at a time.
struct Bound {
  Arrays arrays;
  int threads = 1;
  std::atomic<bool> busy{false};

  template <class Work>
  void run(const Work& work) {
    const Exclusive exclusive(busy);
    run_native(arrays, threads, work);
  }
};

struct BoundEnvType {
  EnvType type;
  Arrays arrays = {};  // the table, if it has one
};

// Envs of any kind, as far as stepping them goes.
struct BoundEnvs : Bound {
  struct Shape {
    Index count, observation_size;
    DType observation_dtype;
    int action_choices, action_size;
    DType action_dtype;
    int state_size;  // 0 if the state is opaque
  } shape;
  const double* fault;
  std::unique_ptr<EnvStepper> batch;

  // Room for one observation of each env.
  void* observations(Arrays& call, py::handle source, const char* name) const {
    return call.take(Array(source, name), name, shape.observation_dtype,
                     shape.count * shape.observation_size, true);
  }
};

// It has no state of its own, so any number of threads may use it.
struct BoundEncoding {
  Arrays arrays;
  int threads;
  Encoding encoding;
};

// Any number of observations, as stored; sets `count`.
const void* take_observations(Arrays& call, const Encoding&, py::handle source, Index& count);

struct BoundNetwork : Bound {
  std::unique_ptr<Network> network;
};

struct BoundStorage : Bound {
  Rollout rollout{};
  std::unique_ptr<Statistics> statistics;

  // Where row `step` starts.
  Index row(Index step) const {
    require(step >= 0 && step < rollout.steps, "step is outside the rollout");
    return step * rollout.envs;
  }
  Selection select(Arrays& call, py::handle rows) const;
  // Throws unless the network reads these observations, and any policy of its gives these actions.
  void require_fit(const BoundNetwork&) const;
  // Checks the arguments of collecting a rollout.
  Envs take_envs(Arrays& call, const BoundNetwork&, BoundEnvs&, py::handle observations,
                 py::handle final_observations) const;

  template <class Work>
  void run_with(BoundNetwork& network, const Work& work) {
    const Exclusive exclusive(network.busy);
    run(work);
  }
};

void bind_env_types(py::module_&);
void bind_envs(py::module_&);
void bind_programs(py::module_&);
void bind_returns(py::module_&);
void bind_encoding(py::module_&);
void bind_network(py::module_&);
void bind_storage(py::module_&);
void bind_learner(py::module_&);

}  // namespace pyacrl
