/* The driver's functions by name. Jobs find them this way and the allocator does not, so these follow CUDA's rules. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "bindings/fake_cuda/driver/driver.h"
#include "bindings/fake_cuda/state/unimplemented.h"

/* The calls for which the allocator's rules are stricter than CUDA's. */
/* clang-format off */
#define EACH_CALL(X) \
  X(cuMemAlloc, (CUdeviceptr *a, size_t b), (a, b)) \
  X(cuMemFree, (CUdeviceptr a), (a)) \
  X(cuMemAddressReserve, (CUdeviceptr *a, size_t b, size_t c, CUdeviceptr d, uint64_t e), (a, b, c, d, e)) \
  X(cuMemAddressFree, (CUdeviceptr a, size_t b), (a, b)) \
  X(cuMemCreate, (CUmemGenericAllocationHandle *a, size_t b, const CUmemAllocationProp *c, uint64_t d), (a, b, c, d)) \
  X(cuMemRelease, (CUmemGenericAllocationHandle a), (a)) \
  X(cuMemMap, (CUdeviceptr a, size_t b, size_t c, CUmemGenericAllocationHandle d, uint64_t e), (a, b, c, d, e)) \
  X(cuMemSetAccess, (CUdeviceptr a, size_t b, const CUmemAccessDesc *c, size_t d), (a, b, c, d)) \
  X(cuMemUnmap, (CUdeviceptr a, size_t b), (a, b)) \
  X(cuEventDestroy, (CUevent a), (a)) \
  X(cuEventRecord, (CUevent a, CUstream b), (a, b)) \
  X(cuEventRecordWithFlags, (CUevent a, CUstream b, unsigned c), (a, b, c)) \
  X(cuEventQuery, (CUevent a), (a)) \
  X(cuEventSynchronize, (CUevent a), (a)) \
  X(cuStreamWaitEvent, (CUstream a, CUevent b, unsigned c), (a, b, c)) \
  X(cuCtxSynchronize, (void), ())
#define DEFINE(name, parameters, arguments) \
  static CUresult for_job_##name parameters { return AS_JOB(name arguments); }
#define LIST(name, parameters, arguments) {#name, (void *)for_job_##name},

EACH_CALL(DEFINE)
static const struct { const char *name; void *function; } for_job[] = {EACH_CALL(LIST)};
/* clang-format on */

/* Of these, a newer version has other parameters and the fake has only the older. */
static bool has_changed(const char *name, int version) {
  return version >= 13000 && (!strcmp(name, "cuCtxSynchronize") || !strcmp(name, "cuCtxGetDevice"));
}

static void *find(const char *name, int version) {
  for (size_t i = 0; i < MP_COUNT(for_job); i++) {
    if (!strcmp(for_job[i].name, name)) return for_job[i].function;
  }
  char versioned[128];
  bool third = version >= 12030 && driver_version() >= 12030 && !strcmp(name, "cuStreamGetCaptureInfo");
  snprintf(versioned, sizeof versioned, "%s_v%d", name, third ? 3 : 2);
  void *function = has_function(driver_version(), versioned) ? implementation_of(versioned) : NULL;
  return function ? function : implementation_of(name);
}

/* A name that is not implemented resolves too: PyTorch refuses to start otherwise, and it does no harm uncalled. */
CUresult cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  *out = has_changed(name, version) ? NULL : find(name, version);
  if (!*out) *out = stub_for(name);
  if (!has_function(driver_version(), name)) *out = NULL;
  if (status) *status = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

/* NVIDIA's libraries reach the driver's private functions this way. NVRTC asks, and does without. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
  Dl_info caller;
  bool quiet = dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libnvrtc");
  *table = NULL;
  return quiet ? CUDA_ERROR_NOT_SUPPORTED : (CUresult)fail_unimplemented("cuGetExportTable");
}
