// Kernel launches on the executor's device and stream, or their stand-in on the host.
#pragma once

#include <stdexcept>
#include <string>

#include "pyacrl/executor.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#endif

namespace pyacrl {

inline constexpr int kBlockThreads = 128;

template <class Body>
PYACRL_KERNEL inline void run_thread(Index block, int thread, Index count, const Body& body) {
  const Index i = block * kBlockThreads + thread;
  if (i < count) body(i);
}

#ifdef __CUDACC__

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this failure again
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(const Executor& executor) : wanted_(executor.device) {
    check_cuda(cudaGetDevice(&previous_), "name the current device");
    if (wanted_ != previous_) check_cuda(cudaSetDevice(wanted_), "select the device");
  }
  ~DeviceGuard() {
    // A destructor cannot throw; a failure here surfaces in the next checked call.
    if (wanted_ != previous_) cudaSetDevice(previous_);
  }

 private:
  int wanted_, previous_ = 0;
};

inline cudaStream_t stream_of(const Executor& executor) {
  return static_cast<cudaStream_t>(executor.stream);
}

inline void* allocate_on_device(const Executor& executor, std::size_t bytes) {
  const DeviceGuard guard(executor);
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, bytes), "allocate working memory");
  check_cuda(cudaMemsetAsync(memory, 0, bytes, stream_of(executor)), "clear working memory");
  return memory;
}

inline void copy_to_device(const Executor& executor, void* to, const void* from,
                           std::size_t bytes) {
  const DeviceGuard guard(executor);
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_of(executor)), "copy");
  check_cuda(cudaStreamSynchronize(stream_of(executor)), "finish a copy");
}

inline void free_on_device(void* memory) {
  // Python's collector may free an old object while this thread captures a graph. The relaxed mode
  // keeps that from spoiling the capture. Failure means that the process is already exiting.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (cudaFree(memory) != cudaSuccess) cudaGetLastError();
  cudaThreadExchangeStreamCaptureMode(&mode);
}

template <class Body>
__global__ void __launch_bounds__(kBlockThreads) for_each_kernel(Index count, Body body) {
  run_thread(blockIdx.x, threadIdx.x, count, body);
}

#endif

template <class Body>
void for_each([[maybe_unused]] const Executor& executor, Index count, double, const Body& body) {
  const Index blocks = ceil_div(count, kBlockThreads);
  if (blocks == 0) return;
#ifdef __CUDACC__
  const DeviceGuard guard(executor);
  for_each_kernel<<<unsigned(blocks), kBlockThreads, 0, stream_of(executor)>>>(count, body);
  check_cuda(cudaGetLastError(), "launch a kernel");
#else
  // Backwards, so that a body which leans on the order of threads fails here too.
  for (Index block = blocks - 1; block >= 0; --block)
    for (int thread = kBlockThreads - 1; thread >= 0; --thread)
      run_thread(block, thread, count, body);
#endif
}

}  // namespace pyacrl
