#include "runtime/device.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#endif

namespace pyacrl {

#ifdef __CUDACC__

__global__ void probe_kernel() {}

namespace {

std::string dotted(int major, int minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string cuda_version(int code) { return dotted(code / 1000, code % 1000 / 10); }

// Loads a kernel on the card, which is where a missing image or a failed JIT shows.
cudaError_t load_probe(int ordinal) {
  int previous = 0;
  cudaError_t status = cudaGetDevice(&previous);
  if (status == cudaSuccess && ordinal != previous) status = cudaSetDevice(ordinal);
  if (status != cudaSuccess) return status;
  cudaFuncAttributes attributes;
  status = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (ordinal != previous) cudaSetDevice(previous);
  return status;
}

std::string explain_architecture(int ordinal) {
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal);
  std::string built;
  for (const int each : {__CUDA_ARCH_LIST__})
    built += (built.empty() ? "" : ", ") + dotted(each / 100, each % 100 / 10);
  return "the card has compute capability " + dotted(major, minor) +
         ", and pyacrl's kernels were built for " + built;
}

std::string explain(cudaError_t status, int ordinal) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  switch (status) {
    case cudaErrorNoDevice:
    case cudaErrorInvalidDevice: return "there is no CUDA card " + std::to_string(ordinal);
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction: return explain_architecture(ordinal);
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
      return "the NVIDIA driver supports CUDA " + cuda_version(driver) +
             ", and pyacrl was built with CUDA " + cuda_version(CUDART_VERSION);
    case cudaErrorInvalidPtx:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return explain_architecture(ordinal) + "; the driver could not compile them for it";
    default: return std::string("CUDA could not use the card: ") + cudaGetErrorString(status);
  }
}

}  // namespace

std::optional<std::string> check_device(int ordinal) {
  const cudaError_t status = load_probe(ordinal);
  if (status == cudaSuccess) return std::nullopt;
  std::string reason = explain(status, ordinal);
  cudaGetLastError();  // or the next launch would report this failure again
  return reason;
}

#else

std::optional<std::string> check_device(int) { return std::nullopt; }

#endif

}  // namespace pyacrl
