// The driver's functions that the binding needs. They are found through the runtime, so nothing links the driver.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>

#include "common.hpp"

namespace moonpool_torch {

inline void *find_driver_function(const char *name) {
  void *function = nullptr;
#if CUDART_VERSION >= 12050
  C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
#else
  C10_CUDA_CHECK(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr));
#endif
  TORCH_CHECK(function, "moonpool: the NVIDIA driver is too old: it has no ", name);
  return function;
}

#define MP_FUNCTION(name) decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find_driver_function(#name))

// They are found together, before the first use, since destructors call some. A job that shares nothing needs none.
struct SharingDriver {
  MP_FUNCTION(cuGetErrorName);
  MP_FUNCTION(cuMemAddressFree);
  MP_FUNCTION(cuMemAddressReserve);
  MP_FUNCTION(cuMemExportToShareableHandle);
  MP_FUNCTION(cuMemGetAddressRange);
  MP_FUNCTION(cuMemGetAllocationGranularity);
  MP_FUNCTION(cuMemGetAllocationPropertiesFromHandle);
  MP_FUNCTION(cuMemImportFromShareableHandle);
  MP_FUNCTION(cuMemMap);
  MP_FUNCTION(cuMemRelease);
  MP_FUNCTION(cuMemRetainAllocationHandle);
  MP_FUNCTION(cuMemSetAccess);
  MP_FUNCTION(cuMemUnmap);
};

inline const SharingDriver &driver() {
  static const SharingDriver functions;
  return functions;
}

inline constexpr char plain_memory_advice[] =
    "With PYTORCH_ALLOC_CONF=expandable_segments:False the sender uses plain memory, which CUDA's own IPC shares.";

inline void check_sharing(const char *function, CUresult code) {
  if (code == CUDA_SUCCESS) return;
  const char *name = nullptr;
  driver().cuGetErrorName(code, &name);
  TORCH_CHECK(false, "moonpool: a tensor in mapped memory cannot be shared: ", function, " failed (",
              name ? name : "no name", ", ", int{code}, "). ", plain_memory_advice);
}

#define MP_DRIVER_CHECK(function, ...) check_sharing(#function, driver().function(__VA_ARGS__))

inline CUmemAllocationProp properties_of(CUmemGenericAllocationHandle page) {
  CUmemAllocationProp properties{};
  MP_DRIVER_CHECK(cuMemGetAllocationPropertiesFromHandle, &properties, page);
  return properties;
}

inline CUcontext current_context() {
  static MP_FUNCTION(cuCtxGetCurrent);
  CUcontext current = nullptr;
  cuCtxGetCurrent(&current);
  return current;
}

// cudaSetDevice would displace a green context, so it is called only on a thread that has none.
inline void ensure_context(int device) {
  if (!current_context()) C10_CUDA_CHECK(cudaSetDevice(device));
}

// It may be another process's memory, or another allocator's.
inline bool is_plain(const void *ptr) {
  static MP_FUNCTION(cuPointerGetAttribute);
  int plain = 0;
  auto attribute = CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
  return !cuPointerGetAttribute(&plain, attribute, reinterpret_cast<CUdeviceptr>(ptr)) && plain;
}

// Gives the thread the device's context, and keeps its calls from invalidating a capture in global mode.
class DriverScope {
 public:
  // The guard alone leaves a new thread with no context, if the device is the default one.
  explicit DriverScope(DeviceIndex device) : on_device_(device) { ensure_context(device); }

 private:
  c10::cuda::CUDAGuard on_device_;
  c10::cuda::CUDAStreamCaptureModeGuard relaxed_{cudaStreamCaptureModeRelaxed};
};

}  // namespace moonpool_torch
