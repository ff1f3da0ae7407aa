// Compiled once per back end, under that back end's module name.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "runtime/device.h"
#include "runtime/thread_pool.h"

#ifdef PYACRL_MODULE_USES_CUDA
const bool pyacrl::kModuleUsesCuda = true;
#else
const bool pyacrl::kModuleUsesCuda = false;
#endif

namespace {

// Best first. Asked of the baseline module, before a faster one is loaded.
pybind11::list supported_instruction_sets() {
  pybind11::list names;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512cd") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    names.append("avx512");
  if (avx2) names.append("avx2");
#endif
  names.append("baseline");
  return names;
}

}  // namespace

PYBIND11_MODULE(PYACRL_MODULE_NAME, module) {
  using namespace pyacrl;
  watch_main_thread();
  module.def("supported_instruction_sets", supported_instruction_sets);
  module.def("check_device", check_device, py::arg("ordinal"));
  module.def(
      "limit_threads", [](int most) { thread_limit = std::clamp(most, 1, kMaxThreads); },
      py::arg("most"));
#define PYACRL_QUOTED(name) #name,
  const auto as_tuple = [](std::initializer_list<const char*> names) {
    py::list list;
    for (const char* name : names) list.append(name);
    return py::tuple(list);
  };
  module.attr("FAULTS") = as_tuple({PYACRL_FAULTS(PYACRL_QUOTED)});
  module.attr("FAULT_CAUSES") = kFaultCauses;
  module.attr("REPORT") = as_tuple({PYACRL_REPORT(PYACRL_QUOTED)});
  bind_envs(module);
  bind_returns(module);
  bind_encoding(module);
  bind_network(module);
  bind_storage(module);
  bind_learner(module);
}
