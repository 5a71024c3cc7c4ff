/* Managed memory. A card evicts it to the host whenever it is short, so it is kept on the host and counts for nothing.
 */
#include "bindings/fake_cuda/driver/driver.h"

CUresult cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned flags) {
  IN_CONTEXT();
  TRY(check_unsafe_call(__func__));
  if (!size || (flags != CU_MEM_ATTACH_GLOBAL && flags != CU_MEM_ATTACH_HOST)) return CUDA_ERROR_INVALID_VALUE;
  return allocate_on_host((void **)out, size, MANAGED);
}

/* As with any memory of the device, the call waits for the work that may use it. */
CUresult free_managed(int device, CUdeviceptr pointer) {
  TRY(result_of(driver->synchronize(driver, device)));
  return free_on_host((void *)pointer, MANAGED);
}

CUresult advise_managed(CUdeviceptr pointer, size_t size) {
  IN_CONTEXT();
  return size && host_memory_at(pointer, size) == MANAGED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORT(cuMemAdvise, CUdeviceptr pointer, size_t size) { return (int)advise_managed(pointer, size); }
EXPORT(cuMemAdvise_v2, CUdeviceptr pointer, size_t size) { return (int)advise_managed(pointer, size); }
EXPORT(cuMemPrefetchAsync, CUdeviceptr pointer, size_t size) { return (int)advise_managed(pointer, size); }
EXPORT(cuMemPrefetchAsync_v2, CUdeviceptr pointer, size_t size) { return (int)advise_managed(pointer, size); }
