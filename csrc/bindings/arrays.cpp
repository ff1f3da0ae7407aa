#include "bindings/arrays.h"

#include <pybind11/numpy.h>

#include <string>

#include "runtime/thread_pool.h"

namespace pyacrl {
namespace {

// The start of DLPack's DLManagedTensor.
struct DlTensor {
  static constexpr int kCpu = 1, kCuda = 2, kPinned = 3;
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

[[noreturn]] void refuse(const char* name, const std::string& reason) {
  throw py::value_error(std::string(name) + " " + reason);
}

// `kind` is NumPy's letter.
DType find_dtype(const char* name, char kind, Index bytes) {
  const int width = bytes == 1 ? 0 : bytes == 2 ? 1 : bytes == 4 ? 2 : bytes == 8 ? 3 : -1;
  if (kind == 'b') return DType::boolean;
  if (kind == 'f' && width >= 1) return DType(int(DType::f16) + width - 1);
  if (kind == 'i' && width >= 0) return DType(int(DType::i8) + width);
  if (kind == 'u' && width >= 0) return DType(int(DType::u8) + width);
  refuse(name, "has an unsupported dtype");
}

py::object torch_function(const char* module, const char* name) {
  const py::str key(module);
  const auto loaded = py::reinterpret_steal<py::object>(PyImport_GetModule(key.ptr()));
  if (!loaded) throw py::type_error("expected a NumPy array or a torch tensor");
  return loaded.attr(name);
}

std::atomic<unsigned long> main_thread;

}  // namespace

void watch_main_thread() {
  const auto find = [] {
    main_thread =
        py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  };
  find();
  py::module_::import("os").attr("register_at_fork")(py::arg("after_in_child") =
                                                         py::cpp_function(find));
}

Array::Array(py::handle source, const char* name) {
  bool contiguous = true;
  if (py::isinstance<py::array>(source)) {
    const auto array = py::reinterpret_borrow<py::array>(source);
    const py::dtype type = array.dtype();
    if (type.byteorder() == '>') refuse(name, "must be in native byte order");
    owner = array;
    data = const_cast<void*>(array.data());
    dtype = find_dtype(name, type.kind(), type.itemsize());
    size = array.size();
    device = -1;
    writable = array.writeable();
    contiguous = array.flags() & py::array::c_style;
  } else {
    // An unconsumed capsule keeps the tensor's memory alive.
    owner = torch_function("torch.utils.dlpack", "to_dlpack")(source);
    const auto* tensor = static_cast<DlTensor*>(PyCapsule_GetPointer(owner.ptr(), "dltensor"));
    if (!tensor) throw py::error_already_set();
    const int place = tensor->device_type;
    if (place != DlTensor::kCpu && place != DlTensor::kCuda && place != DlTensor::kPinned)
      refuse(name, "must be on the CPU or on a CUDA device");
    data = static_cast<char*>(tensor->data) + tensor->byte_offset;
    dtype = find_dtype(name, tensor->code < 7 ? "iuf???b"[tensor->code] : '?', tensor->bits / 8);
    device = place == DlTensor::kCuda ? tensor->device_id : -1;
    writable = true;
    size = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; size *= tensor->shape[axis--])
      contiguous &= !tensor->strides || tensor->shape[axis] == 1 || tensor->strides[axis] == size;
  }
  if (size == 0) return;
  if (!contiguous) refuse(name, "must be contiguous");
  if (!data || std::uintptr_t(data) & (size_of(dtype) - 1))
    refuse(name, "must be aligned in memory");
}

bool Array::overlaps(const Array& other) const {
  const auto begin = std::uintptr_t(data), other_begin = std::uintptr_t(other.data);
  return begin < other_begin + other.size * size_of(other.dtype) &&
         other_begin < begin + size * size_of(dtype);
}

DType parse_dtype(const std::string& name) {
  const py::dtype type(name);
  return find_dtype("an observation", type.kind(), type.itemsize());
}

Arrays Arrays::beside(const Array& like, const char* name) {
  Arrays arrays;
  arrays.adopt_device(like, name);
  return arrays;
}

void Arrays::adopt_device(const Array& array, const char* name) {
  if ((array.device >= 0) != kModuleUsesCuda || array.device != device_.value_or(array.device))
    refuse(name, "is on the wrong device");
  device_ = array.device;
}

void* Arrays::take(Array array, const char* name, DType dtype, Index size, bool writes) {
  if (array.dtype != dtype) refuse(name, "has the wrong dtype");
  if (array.size != size)
    refuse(name, "has " + std::to_string(array.size) + " elements, not " + std::to_string(size));
  if (writes && !array.writable) refuse(name, "is read-only");
  adopt_device(array, name);
  return held_.emplace_back(std::move(array)).data;
}

void Arrays::require_distinct_outputs(std::size_t count) const {
  for (std::size_t output = held_.size() - count; output < held_.size(); ++output)
    for (std::size_t other = 0; other < output; ++other)
      require(!held_[output].overlaps(held_[other]), "an output shares memory with another array");
}

void Arrays::require_same_device(const Arrays& other) const {
  require(device_ == other.device_, "these objects are on different devices");
}

Executor Arrays::executor(int threads) const {
  require(threads >= 1, "threads must be at least 1");
  Executor executor{.threads = std::min(threads, thread_limit), .run_on_pool = run_on_pool};
  executor.device = device_.value_or(-1);
  if (executor.device >= 0) {
    const py::object stream = torch_function("torch.cuda", "current_stream")(executor.device);
    executor.stream = reinterpret_cast<void*>(stream.attr("cuda_stream").cast<std::uintptr_t>());
  }
  return executor;
}

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// At exit, Python ends a daemon thread by unwinding from inside the restore. That would release
// the callers' arrays without the GIL, so the thread sleeps until the process ends instead.
void retake_gil(PyThreadState* state) {
  struct SleepIfUnwound {
    bool has_gil = false;
    ~SleepIfUnwound() {
      while (!has_gil) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } guard;
  PyEval_RestoreThread(state);
  guard.has_gil = true;
}

bool poll_signals() {
  // Only the main thread runs handlers, and only it is sure to outlive the interpreter's exit.
  if (PyThread_get_thread_ident() != main_thread) return false;
  const py::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

}  // namespace pyacrl
