#include "bindings/bindings.h"
#include "rollout/scales.h"

namespace pyacrl {

const void* take_observations(Arrays& call, const Encoding& encoding, py::handle source,
                              Index& count) {
  Array array(source, "observations");
  count = array.size / encoding.size;
  return call.take(std::move(array), "observations", encoding.dtype, count * encoding.size, false);
}

namespace {

using namespace py::literals;

std::unique_ptr<BoundEncoding> make_encoding(const std::string& dtype, int size, int classes,
                                             Index start, py::handle moments, py::handle scale,
                                             int threads, py::handle like) {
  Encoding encoding{parse_dtype(dtype), size, classes, start, nullptr, nullptr};
  require(size > 0 && classes >= 0, "size must be positive and classes not negative");
  require(classes == 0 || (encoding.dtype == DType::i64 && size == 1),
          "an observation with classes must be one int64");
  require(moments.is_none() == scale.is_none(), "give both moments and scale, or neither");
  Arrays arrays = Arrays::beside(Array(like, "like"), "like");
  if (!moments.is_none()) {
    encoding.mean = arrays.get<const double>(moments, "moments", 1 + 2 * encoding.size) + 1;
    encoding.scale = arrays.get<const double>(scale, "scale", encoding.size);
  }
  return std::make_unique<BoundEncoding>(BoundEncoding{std::move(arrays), threads, encoding});
}

void encode_observations(const BoundEncoding& bound, py::handle observations, py::handle features) {
  Arrays call = Arrays::beside(bound.arrays);
  const Encoding& encoding = bound.encoding;
  Index count;
  const void* from = take_observations(call, encoding, observations, count);
  float* to = call.get<float>(features, "features", count * encoding.features());
  run_native(call, bound.threads,
             [&](const Executor& executor) { encode(executor, encoding, from, count, to); });
}

void set_observation_scale(py::handle moments, py::handle scale) {
  Arrays call;
  const Index size = Array(scale, "scale").size;
  const auto* from = call.get<const double>(moments, "moments", 1 + 2 * size);
  auto* to = call.get<double>(scale, "scale", size);
  run_native(call, 1,
             [&](const Executor& executor) { rescale_observations(executor, from, size, to); });
}

void set_reward_scale(py::handle moments, py::handle scale) {
  Arrays call;
  const auto* from = call.get<const double>(moments, "moments", 3);
  auto* to = call.get<float>(scale, "scale", 1);
  run_native(call, 1, [&](const Executor& executor) { rescale_rewards(executor, from, to); });
}

}  // namespace

void bind_encoding(py::module_& module) {
  py::class_<BoundEncoding>(module, "Encoding", py::module_local())
      .def(py::init(&make_encoding), py::kw_only(), "dtype"_a, "size"_a, "classes"_a, "start"_a,
           "moments"_a = py::none(), "scale"_a = py::none(), "threads"_a, "like"_a)
      .def("encode", encode_observations);
  module.def("rescale_observations", set_observation_scale);
  module.def("rescale_rewards", set_reward_scale);
}

}  // namespace pyacrl
