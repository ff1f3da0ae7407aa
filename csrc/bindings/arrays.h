// The boundary: turns NumPy arrays and torch tensors into checked pointers, and calls without the
// GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <string>
#include <vector>

#include "net/encoding.h"

namespace pyacrl {

namespace py = pybind11;

// Each extension module defines this.
extern const bool kModuleUsesCuda;

struct Array {
  py::object owner;
  void* data;
  DType dtype;
  Index size;
  int device;
  bool writable;

  Array(py::handle source, const char* name);
  bool overlaps(const Array& other) const;
};

// From a name of NumPy's, such as "float32".
DType parse_dtype(const std::string& name);

template <class T>
constexpr DType dtype_of() {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, float>) return DType::f32;
  if constexpr (std::is_same_v<Plain, double>) return DType::f64;
  if constexpr (std::is_same_v<Plain, std::int32_t>) return DType::i32;
  if constexpr (std::is_same_v<Plain, std::uint8_t>) return DType::boolean;
  return DType::i64;  // also for uint64 words, which torch handles poorly
}

// A set of arrays on one device. It keeps them alive for as long as it lives.
class Arrays {
 public:
  Arrays() { held_.reserve(8); }
  // More arrays for a call on an object that holds `others`.
  static Arrays beside(const Arrays& others) {
    Arrays arrays;
    arrays.device_ = others.device_;
    return arrays;
  }

  // No arrays yet, on the device of `like`.
  static Arrays beside(const Array& like, const char* name);

  void* take(Array array, const char* name, DType dtype, Index size, bool writes);

  // A const T is only read.
  template <class T>
  T* get(py::handle source, const char* name, Index size) {
    return static_cast<T*>(
        take(Array(source, name), name, dtype_of<T>(), size, !std::is_const_v<T>));
  }
  template <class T>
  T* optional(py::handle source, const char* name, Index size) {
    return source.is_none() ? nullptr : get<T>(source, name, size);
  }
  // An array of a struct of doubles.
  template <class T>
  T* records(py::handle source, const char* name, Index count) {
    return reinterpret_cast<T*>(
        get<double>(source, name, count * Index(sizeof(T) / sizeof(double))));
  }

  // Throws if one of the last `count` arrays overlaps any other.
  void require_distinct_outputs(std::size_t count) const;
  void require_same_device(const Arrays& other) const;
  Executor executor(int threads) const;

 private:
  void adopt_device(const Array&, const char* name);

  std::vector<Array> held_;
  std::optional<int> device_;
};

void require(bool condition, const char* message);

// Marks an object as in use, so that a second Python thread gets an error and not a data race.
class Exclusive {
 public:
  explicit Exclusive(std::atomic<bool>& busy) : busy_(busy) {
    if (busy.exchange(true)) throw std::runtime_error("this object is in use by another thread");
  }
  ~Exclusive() { busy_.store(false); }

 private:
  std::atomic<bool>& busy_;
};

void watch_main_thread();
bool poll_signals();
void retake_gil(PyThreadState*);

// Runs work(executor) without the GIL, then raises whatever a signal handler raised meanwhile.
template <class Work>
void run_native(const Arrays& arrays, int threads, const Work& work) {
  Executor executor = arrays.executor(threads);
  Interrupt interrupt(poll_signals);
  executor.interrupt = &interrupt;
  std::exception_ptr failure;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work(executor);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  retake_gil(state);
  if (interrupt.raised()) throw py::error_already_set();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pyacrl
