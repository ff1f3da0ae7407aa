// Kernels whose threads cooperate. A body is a series of phases, each a loop that the block shares
// and then waits for. On the host the same phases run as plain loops.
#pragma once

#include <vector>

#include "pyacrl/parallel.h"

namespace pyacrl {

inline constexpr int kTeamThreads = 256;

struct Block {
  int x, y;
  float* shared;

  PYACRL_HD void wait() const {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }

  template <class Body>
  PYACRL_HD void each(int count, const Body& body) const {
#ifdef __CUDA_ARCH__
    for (int i = threadIdx.x; i < count; i += kTeamThreads) body(i);
#else
    for (int i = count - 1; i >= 0; --i) body(i);
#endif
    wait();
  }

  template <class Test>
  PYACRL_HD bool any(int count, const Test& test) const {
    bool found = false;
    each(count, [&](int i) { found |= test(i); });
#ifdef __CUDA_ARCH__
    found = __syncthreads_or(found);
#endif
    return found;
  }
};

#ifdef __CUDACC__

template <class Body>
__global__ void __launch_bounds__(kTeamThreads, 2) block_kernel(const __grid_constant__ Body body) {
  extern __shared__ __align__(16) float shared[];
  body(Block{int(blockIdx.x), int(blockIdx.y), shared});
}

inline int device_attribute(const Executor& executor, cudaDeviceAttr attribute) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, executor.device), "describe the device");
  return value;
}

inline int shared_memory_limit(const Executor& executor) {
  return device_attribute(executor, cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

// Lets a kernel use all shared memory, and returns how many of its blocks the card runs at once.
template <class Body>
int resident_blocks(const Executor& executor, int shared_bytes) {
  thread_local int last_device = -1, last_bytes = 0, last_answer = 0;
  if (executor.device == last_device && shared_bytes == last_bytes) return last_answer;
  const DeviceGuard guard(executor);
  check_cuda(cudaFuncSetAttribute(block_kernel<Body>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  shared_memory_limit(executor)),
             "raise a kernel's shared memory");
  int each = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, block_kernel<Body>, kTeamThreads,
                                                           shared_bytes),
             "size a kernel");
  last_answer = each * device_attribute(executor, cudaDevAttrMultiProcessorCount);
  last_device = executor.device, last_bytes = shared_bytes;
  return last_answer;
}

template <class Body>
void launch_blocks(const Executor& executor, int xs, int ys, int shared_bytes, const Body& body) {
  const DeviceGuard guard(executor);
  block_kernel<<<dim3(xs, ys), kTeamThreads, shared_bytes, stream_of(executor)>>>(body);
  check_cuda(cudaGetLastError(), "launch a kernel");
}

#else

inline int shared_memory_limit(const Executor&) { return 227 * 1024; }  // an H100's

template <class Body>
int resident_blocks(const Executor&, int) {
  return 6;  // few, so that small tests make blocks take several tiles
}

template <class Body>
void launch_blocks(const Executor&, int xs, int ys, int shared_bytes, const Body& body) {
  for (int y = ys - 1; y >= 0; --y) {
    for (int x = xs - 1; x >= 0; --x) {
      // Shared memory starts out holding anything.
      std::vector<float> shared(shared_bytes / sizeof(float), __builtin_nanf(""));
      body(Block{x, y, shared.data()});
    }
  }
}

#endif

}  // namespace pyacrl
