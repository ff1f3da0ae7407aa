#include <pybind11/numpy.h>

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

// Whether `source` is a NumPy array of T that kernels can read as it is, with axes as given.
template <class T>
bool is_ready(py::handle source, const py::ssize_t* shape, py::ssize_t axes) {
  if (!py::array_t<T, py::array::c_style>::check_(source)) return false;
  const auto array = py::reinterpret_borrow<py::array>(source);
  return std::uintptr_t(array.data()) % sizeof(T) == 0 &&
         std::equal(shape, shape + axes, array.shape(), array.shape() + array.ndim());
}

bool is_fraction(py::handle number) {
  return PyFloat_Check(number.ptr()) && PyFloat_AS_DOUBLE(number.ptr()) >= 0 &&
         PyFloat_AS_DOUBLE(number.ptr()) <= 1;
}

// A small rollout takes less time than Python's checks of it. This gives the results if it has
// under `limit` samples and needs no conversion, and otherwise None, which leaves it to Python.
py::object gae_if_ready(py::handle rewards, py::handle values, py::handle last_values,
                        py::handle terminated, py::handle truncated, py::handle final_values,
                        py::handle gamma, py::handle lambda, int limit) {
  if (!py::isinstance<py::array>(values) || !is_fraction(gamma) || !is_fraction(lambda))
    return py::none();
  const auto like = py::reinterpret_borrow<py::array>(values);
  const py::ssize_t* shape = like.shape();
  if (like.ndim() != 2 || like.size() == 0 || like.size() >= limit) return py::none();
  const auto attempt = [&]<class T>(T) -> py::object {
    const bool has_cuts = !truncated.is_none() || !final_values.is_none();
    if (!is_ready<T>(values, shape, 2) || !is_ready<T>(rewards, shape, 2) ||
        !is_ready<T>(last_values, shape + 1, 1) || !is_ready<bool>(terminated, shape, 2) ||
        (has_cuts && !(is_ready<bool>(truncated, shape, 2) && is_ready<T>(final_values, shape, 2))))
      return py::none();
    const py::array_t<T> advantages({shape[0], shape[1]}), returns({shape[0], shape[1]});
    gae<T>(int(shape[0]), int(shape[1]), gamma.cast<double>(), lambda.cast<double>(), 1, rewards,
           values, last_values, terminated, truncated, final_values, advantages, returns, 0, false);
    return py::make_tuple(advantages, returns);
  };
  return like.itemsize() == 8 ? attempt(0.0) : attempt(0.0f);
}

}  // namespace

void bind_returns(py::module_& module) {
  module.def("gae_if_ready", gae_if_ready);
  module.def("gae32", gae<float>);
  module.def("gae64", gae<double>);
}

}  // namespace pyacrl
