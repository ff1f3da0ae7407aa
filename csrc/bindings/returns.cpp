#include "bindings/bindings.h"
#include "returns/gae.h"

namespace pyacrl {
namespace {

template <class T>
void gae(int steps, int envs, double gamma, double lambda, int threads, py::handle rewards,
         py::handle values, py::handle last_values, py::handle terminated, py::handle truncated,
         py::handle final_values, py::handle advantages, py::handle returns, int horizon,
         bool from_the_start) {
  require(steps >= 0 && envs >= 0, "sizes must not be negative");
  require(truncated.is_none() == final_values.is_none(), "truncated and final_values go together");
  const Index size = Index(steps) * envs;
  Arrays call;
  const Gae<T> job{steps,
                   envs,
                   T(gamma),
                   T(lambda),
                   call.get<const T>(rewards, "rewards", size),
                   call.get<const T>(values, "values", size),
                   call.get<const T>(last_values, "last_values", envs),
                   call.get<const std::uint8_t>(terminated, "terminated", size),
                   call.optional<const std::uint8_t>(truncated, "truncated", size),
                   call.optional<const T>(final_values, "final_values", size),
                   nullptr,
                   call.get<T>(advantages, "out[0]", size),
                   call.get<T>(returns, "out[1]", size),
                   horizon,
                   from_the_start};
  call.require_distinct_outputs(2);
  run_native(call, threads, [&](const Executor& executor) { compute_gae(executor, job); });
}

}  // namespace

void bind_returns(py::module_& module) {
  module.def("gae32", gae<float>);
  module.def("gae64", gae<double>);
}

}  // namespace pyacrl
