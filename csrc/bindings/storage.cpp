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

const void* BoundStorage::observations(Arrays& call, py::handle source, Index& count) const {
  Array array(source, "observations");
  const Encoding& encoding = rollout.encoding;
  count = array.size / encoding.size;
  return call.take(std::move(array), "observations", encoding.dtype, count * encoding.size, false);
}

namespace {

std::unique_ptr<BoundStorage> make_storage(int steps, int envs, int classes, Index start,
                                           int action_choices, int action_size, int threads,
                                           const py::dict& named) {
  const Index samples = Index(steps) * envs;
  require(steps > 0 && envs > 0 && samples <= std::numeric_limits<std::int32_t>::max(),
          "bad rollout size");
  require(classes >= 0 && action_choices >= 0 && action_size > 0, "bad space sizes");
  auto storage = std::make_unique<BoundStorage>();
  storage->threads = threads;
  Arrays& arrays = storage->arrays;
  Rollout& rollout = storage->rollout;
  rollout.steps = steps;
  rollout.envs = envs;
  rollout.action_choices = action_choices;
  rollout.action_size = action_size;
  const auto bind = [&]<class T>(T*& field, const char* name, Index size) {
    field = arrays.get<T>(named[name], name, size);
  };

  Array observations(named["observations"], "observations");
  Encoding& encoding = rollout.encoding;
  encoding.dtype = classes > 0 ? DType::i64 : observations.dtype;
  encoding.size = classes > 0 ? 1 : std::max<Index>(observations.size / samples, 1);
  encoding.classes = classes;
  encoding.start = start;
  rollout.observations = arrays.take(std::move(observations), "observations", encoding.dtype,
                                     samples * encoding.size, true);
  rollout.actions =
      arrays.take(Array(named["actions"], "actions"), "actions",
                  action_choices > 0 ? DType::i64 : DType::f32, samples * action_size, true);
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
  if (action_choices > 0 && action_size > 1)
    bind(rollout.component_choices, "component_choices", action_size);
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
  if (named.contains("observation_moments")) {
    bind(rollout.observation_moments, "observation_moments", 1 + 2 * encoding.size);
    bind(rollout.observation_scale, "observation_scale", encoding.size);
    encoding.mean = rollout.observation_moments + 1;
    encoding.scale = rollout.observation_scale;
  }
  if (named.contains("return_moments")) {
    bind(rollout.return_moments, "return_moments", 3);
    bind(rollout.reward_scale, "reward_scale", 1);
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
      {"actions", rollout.actions, rollout.action_choices ? DType::i64 : DType::f32,
       rollout.action_size},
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

void spoil(BoundStorage& storage, py::handle observations, py::handle values) {
  Arrays call = Arrays::beside(storage.arrays);
  Index count;
  const void* from = storage.observations(call, observations, count);
  require(count == storage.rollout.envs, "each env needs one observation");
  float* to = call.get<float>(values, "values", count);
  storage.run(
      [&](const Executor& executor) { spoil_unsound(executor, storage.rollout, from, to); });
}

void sample(BoundStorage& storage, Index step, py::handle outputs, py::handle log_stds) {
  const Rollout& rollout = storage.rollout;
  storage.row(step);
  Arrays call = Arrays::beside(storage.arrays);
  const Index size = rollout.envs * rollout.policy_outputs();
  const auto* first = call.get<const float>(outputs, "the policy's output", size);
  const auto* second =
      rollout.action_choices ? nullptr : call.get<const float>(log_stds, "log_std", size);
  storage.run(
      [&](const Executor& executor) { sample_step(executor, rollout, step, first, second); });
}

void encode_observations(BoundStorage& storage, py::handle observations, py::handle features) {
  Arrays call = Arrays::beside(storage.arrays);
  const Encoding& encoding = storage.rollout.encoding;
  Index count;
  const void* from = storage.observations(call, observations, count);
  float* to = call.get<float>(features, "features", count * encoding.features());
  run_native(call, storage.threads,
             [&](const Executor& executor) { encode(executor, encoding, from, count, to); });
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
  const Minibatch batch{
      epoch,
      begin,
      size,
      encoded,
      call.take(Array(observations, "observations"), "observations",
                encoded ? DType::f32 : encoding.dtype,
                size * (encoded ? encoding.features() : encoding.size), true),
      call.take(Array(actions, "actions"), "actions",
                rollout.action_choices ? DType::i64 : DType::f32, size * rollout.action_size, true),
      call.get<float>(log_probs, "log_probs", size),
      call.get<float>(values, "values", size),
      call.get<float>(advantages, "advantages", size),
      call.get<float>(returns, "returns", size),
      rollout.action_masks
          ? call.get<std::uint8_t>(action_masks, "action_masks", size * rollout.action_choices)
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

}  // namespace

void bind_storage(py::module_& module) {
  py::class_<BoundStorage>(module, "Storage", py::module_local())
      .def(py::init(&make_storage))
      .def("write", write)
      .def("audit", audit_step)
      .def("spoil_unsound", spoil)
      .def("sample", sample)
      .def("encode", encode_observations)
      .def("gather", gather_minibatch)
      .def("shuffle", shuffled_order)
      .def("begin",
           [](BoundStorage& storage) {
             storage.run(
                 [&](const Executor& executor) { begin_rollout(executor, storage.rollout); });
           })
      .def("finish",
           [](BoundStorage& storage, double gamma, double lambda) {
             storage.run([&](const Executor& executor) {
               storage.statistics->finish(executor, gamma, lambda);
             });
           })
      .def("absorb_observations", [](BoundStorage& storage) {
        storage.run(
            [&](const Executor& executor) { storage.statistics->absorb_observations(executor); });
      });
}

}  // namespace pyacrl
