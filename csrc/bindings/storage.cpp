#include <limits>

#include "bindings/bindings.h"

namespace pyacrl {

Selection BoundStorage::select(Arrays& call, py::handle rows) const {
  if (rows.is_none()) return {rollout.samples(), nullptr};
  Array array(rows, "rows");
  const Index count = array.size;
  require(count > 0 && count <= std::numeric_limits<std::int32_t>::max(), "bad count of rows");
  return {count, static_cast<const std::int64_t*>(
                     call.take(std::move(array), "rows", DType::i64, count, false))};
}

void BoundStorage::require_fit(const BoundNetwork& network) const {
  const Architecture& architecture = network.network->architecture();
  const HeadRows& head = architecture.first_head();
  arrays.require_same_device(network.arrays);
  require(architecture.encoding == rollout.encoding,
          "the network and the storage have different encodings");
  require(architecture.state_size == rollout.sequences.state_size,
          "the network and the storage have states of different sizes");
  require(head.policy < 0 || (head.policy_outputs == rollout.policy_outputs() &&
                              head.means == rollout.continuous_size()),
          "the network's policy does not fit the storage's actions");
}

namespace {

using namespace py::literals;

void require_actor(const BoundStorage& storage, const BoundNetwork& network) {
  storage.require_fit(network);
  require(network.network->architecture().first_head().policy >= 0, "this network has no policy");
}

}  // namespace

Envs BoundStorage::take_envs(Arrays& call, const BoundNetwork& network, BoundEnvs& envs,
                             py::handle observations, py::handle final_observations) const {
  require_actor(*this, network);
  const BoundEnvs::Shape& shape = envs.shape;
  require(shape.count == rollout.envs && shape.observation_size == rollout.encoding.size &&
              shape.observation_dtype == rollout.encoding.dtype &&
              shape.action_choices == rollout.action_choices &&
              shape.action_size == rollout.action_size &&
              shape.action_dtype == rollout.action_dtype(),
          "the envs do not fit the storage");
  arrays.require_same_device(envs.arrays);
  return {*envs.batch, envs.observations(call, observations, "observations"),
          envs.observations(call, final_observations, "final_observations")};
}

namespace {

std::unique_ptr<BoundStorage> make_storage(const BoundEncoding& bound, int steps, int envs,
                                           int action_choices, int action_size, int threads,
                                           const py::dict& named, int sequence_length,
                                           int mixed_in) {
  const Index samples = Index(steps) * envs;
  require(steps > 0 && envs > 0 && samples <= std::numeric_limits<std::int32_t>::max(),
          "bad rollout size");
  require(action_choices >= 0 && action_size > mixed_in && mixed_in >= 0, "bad space sizes");
  auto storage = std::make_unique<BoundStorage>();
  storage->threads = threads;
  Arrays& arrays = storage->arrays = Arrays::beside(bound.arrays);
  Rollout& rollout = storage->rollout;
  rollout.steps = steps;
  rollout.envs = envs;
  rollout.action_choices = action_choices;
  rollout.action_size = action_size;
  rollout.discrete_size = action_choices > 0 ? action_size - mixed_in : 0;
  const auto bind = [&]<class T>(T*& field, const char* name, Index size) {
    field = arrays.get<T>(named[name], name, size);
  };

  const Encoding& encoding = rollout.encoding = bound.encoding;
  rollout.observations = arrays.take(Array(named["observations"], "observations"), "observations",
                                     encoding.dtype, samples * encoding.size, true);
  rollout.actions = arrays.take(Array(named["actions"], "actions"), "actions",
                                rollout.action_dtype(), samples * action_size, true);
  bind(rollout.log_probs, "log_probs", samples);
  bind(rollout.values, "values", samples);
  bind(rollout.rewards, "rewards", samples);
  bind(rollout.final_values, "final_values", samples);
  bind(rollout.advantages, "advantages", samples);
  bind(rollout.returns, "returns", samples);
  bind(rollout.terminated, "terminated", samples);
  bind(rollout.truncated, "truncated", samples);
  bind(rollout.valid, "valid", samples);
  bind(rollout.last_values, "last_values", envs);
  bind(rollout.key, "key", 1);
  rollout.carries = arrays.records<Carry>(named["carries"], "carries", envs);
  rollout.report = arrays.records<Report>(named["report"], "report", 1);
  if (rollout.discrete_size > 1)
    bind(rollout.component_choices, "component_choices", rollout.discrete_size);
  if (named.contains("scores")) {
    bind(rollout.scores, "scores", samples);
    bind(rollout.game_ends, "game_ends", samples);
  }
  if (named.contains("recurrent_state")) {
    Sequences& sequences = rollout.sequences;
    sequences.length = sequence_length;
    sequences.state_size = int(Array(named["recurrent_state"], "recurrent_state").size / envs);
    require(sequence_length > 0 && sequences.state_size > 0, "bad sequence sizes");
    bind(sequences.states, "sequence_states", rollout.sequence_count() * sequences.state_size);
    bind(sequences.episode_starts, "episode_starts", samples);
    bind(sequences.carried_states, "recurrent_state", Index(envs) * sequences.state_size);
    bind(sequences.is_mid_episode, "is_mid_episode", envs);
  }
  if (named.contains("action_masks"))
    bind(rollout.action_masks, "action_masks", samples * action_choices);
  if (named.contains("mask_table")) {
    require(rollout.action_masks && action_choices > 0, "a mask table needs room for masks");
    MaskTable& table = rollout.mask_table;
    table.states =
        std::max<Index>(Array(named["mask_table"], "mask_table").size / action_choices, 1);
    bind(table.masks, "mask_table", table.states * action_choices);
    bind(table.env_states, "env_states", envs);
  }
  storage->run(
      [&](const Executor& executor) { storage->statistics = Statistics::make(executor, rollout); });
  return storage;
}

// Copies one step's arrays, in the order of `fields` below. None leaves a field as it is.
void write(BoundStorage& storage, Index step, const py::args& sources) {
  struct Field {
    const char* name;
    void* data;
    DType dtype;
    Index width;
    const void* source = nullptr;
  };
  const Rollout& rollout = storage.rollout;
  Field fields[] = {
      {"observations", rollout.observations, rollout.encoding.dtype, rollout.encoding.size},
      {"actions", rollout.actions, rollout.action_dtype(), rollout.action_size},
      {"rewards", rollout.rewards, DType::f32, 1},
      {"terminated", rollout.terminated, DType::boolean, 1},
      {"truncated", rollout.truncated, DType::boolean, 1},
      {"values", rollout.values, DType::f32, 1},
      {"log_probs", rollout.log_probs, DType::f32, 1},
      {"final_values", rollout.final_values, DType::f32, 1},
      {"valid", rollout.valid, DType::boolean, 1}};
  require(sources.size() <= std::size(fields), "too many arrays");
  const Index row = storage.row(step);
  Arrays call = Arrays::beside(storage.arrays);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    Field& field = fields[i];
    if (!sources[i].is_none())
      field.source = call.take(Array(sources[i], field.name), field.name, field.dtype,
                               rollout.envs * field.width, false);
  }
  storage.run([&](const Executor& executor) {
    for (const Field& field : fields) {
      const Index bytes = field.width * size_of(field.dtype);
      if (field.source)
        copy_bytes(executor, static_cast<char*>(field.data) + row * bytes, field.source,
                   rollout.envs * bytes);
    }
  });
}

void audit_step(BoundStorage& storage, Index step, bool observations_only) {
  storage.row(step);
  storage.run([&](const Executor& executor) {
    audit(executor, storage.rollout, step, step + 1, observations_only);
  });
}

void invalidate(BoundStorage& storage, py::handle observations, py::handle values) {
  Arrays call = Arrays::beside(storage.arrays);
  Index count;
  const void* from = take_observations(call, storage.rollout.encoding, observations, count);
  require(count == storage.rollout.envs, "each env needs one observation");
  float* to = call.get<float>(values, "values", count);
  storage.run(
      [&](const Executor& executor) { invalidate_nonfinite(executor, storage.rollout, from, to); });
}

void sample(BoundStorage& storage, Index step, py::handle outputs, py::handle log_stds) {
  const Rollout& rollout = storage.rollout;
  storage.row(step);
  Arrays call = Arrays::beside(storage.arrays);
  const Index size = rollout.envs * rollout.policy_outputs();
  const Index spreads = rollout.envs * rollout.continuous_size();
  const auto* first = call.get<const float>(outputs, "the policy's output", size);
  const auto* second = spreads ? call.get<const float>(log_stds, "log_std", spreads) : nullptr;
  storage.run(
      [&](const Executor& executor) { sample_step(executor, rollout, step, first, second); });
}

void gather_minibatch(BoundStorage& storage, py::handle rows, Index epoch, Index begin, Index size,
                      bool encoded, py::handle observations, py::handle actions,
                      py::handle log_probs, py::handle values, py::handle advantages,
                      py::handle returns, py::handle action_masks) {
  const Rollout& rollout = storage.rollout;
  const Encoding& encoding = rollout.encoding;
  Arrays call = Arrays::beside(storage.arrays);
  const Selection selection = storage.select(call, rows);
  require(begin >= 0 && size >= 0 && size <= selection.count - begin,
          "the minibatch is outside the rollout");
  const Minibatch batch{epoch,
                        begin,
                        size,
                        encoded,
                        call.take(Array(observations, "observations"), "observations",
                                  encoded ? DType::f32 : encoding.dtype,
                                  size * (encoded ? encoding.features() : encoding.size), true),
                        call.take(Array(actions, "actions"), "actions", rollout.action_dtype(),
                                  size * rollout.action_size, true),
                        call.get<float>(log_probs, "log_probs", size),
                        call.get<float>(values, "values", size),
                        call.get<float>(advantages, "advantages", size),
                        call.get<float>(returns, "returns", size),
                        rollout.action_masks ? call.get<std::uint8_t>(action_masks, "action_masks",
                                                                      size * rollout.action_choices)
                                             : nullptr};
  storage.run([&](const Executor& executor) { gather(executor, rollout, selection, batch); });
}

void shuffled_order(BoundStorage& storage, Index epoch, py::handle order) {
  Arrays call = Arrays::beside(storage.arrays);
  const Index count = Array(order, "order").size;
  require(epoch >= 0 && count <= storage.rollout.samples(), "bad epoch or count");
  auto* to = call.get<std::int64_t>(order, "order", count);
  storage.run(
      [&](const Executor& executor) { shuffle(executor, storage.rollout, epoch, count, to); });
}

void begin(BoundStorage& storage) {
  storage.run([&](const Executor& executor) { begin_rollout(executor, storage.rollout); });
}

void count_episodes(BoundStorage& storage, double gamma, py::handle return_moments) {
  Arrays call = Arrays::beside(storage.arrays);
  double* moments = call.optional<double>(return_moments, "return_moments", 3);
  storage.run([&](const Executor& executor) {
    storage.statistics->count_episodes(executor, gamma, moments);
  });
}

void compute_advantages(BoundStorage& storage, double gamma, double lambda,
                        py::handle reward_scale) {
  Arrays call = Arrays::beside(storage.arrays);
  const float* scale = call.optional<const float>(reward_scale, "reward_scale", 1);
  storage.run([&](const Executor& executor) {
    storage.statistics->compute_advantages(executor, gamma, lambda, scale);
  });
}

void add_observations(BoundStorage& storage, py::handle moments) {
  Arrays call = Arrays::beside(storage.arrays);
  double* to = call.get<double>(moments, "moments", 1 + 2 * storage.rollout.encoding.size);
  storage.run(
      [&](const Executor& executor) { storage.statistics->add_observations(executor, to); });
}

void act_step(BoundStorage& storage, BoundNetwork& network, Index step) {
  require_actor(storage, network);
  storage.row(step);
  storage.run_with(network, [&](const Executor& executor) {
    act(executor, *network.network, storage.rollout, step);
  });
}

void collect_rollout(BoundStorage& storage, BoundNetwork& network, BoundEnvs& bound,
                     py::handle observations, py::handle final_observations) {
  Arrays call = Arrays::beside(storage.arrays);
  const Envs envs = storage.take_envs(call, network, bound, observations, final_observations);
  const Exclusive exclusive(bound.busy);
  storage.run_with(network, [&](const Executor& executor) {
    collect(executor, *network.network, storage.rollout, envs);
  });
}

}  // namespace

void bind_storage(py::module_& module) {
  py::class_<BoundStorage>(module, "Storage", py::module_local())
      .def(py::init(&make_storage), py::keep_alive<1, 2>(), "encoding"_a, py::kw_only(), "steps"_a,
           "envs"_a, "action_choices"_a, "action_size"_a, "threads"_a, "arrays"_a,
           "sequence_length"_a = 1, "mixed_in"_a = 0)
      .def("begin", begin)
      .def("write", write)
      .def("audit", audit_step)
      .def("invalidate_nonfinite", invalidate)
      .def("sample", sample)
      .def("act", act_step)
      .def("collect", collect_rollout)
      .def("count_episodes", count_episodes)
      .def("compute_advantages", compute_advantages)
      .def("add_observations", add_observations)
      .def("gather", gather_minibatch)
      .def("shuffle", shuffled_order);
}

}  // namespace pyacrl
