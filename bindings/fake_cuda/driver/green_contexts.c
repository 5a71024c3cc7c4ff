/* Green contexts. Each has a device's memory and all its multiprocessors, and its NULL stream is the primary one's. */
#include "bindings/fake_cuda/driver/driver.h"

#if CUDA_VERSION >= 12050

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource *resource, CUdevResourceType type) {
  TRY(check_device(__func__, device));
  if (type != CU_DEV_RESOURCE_TYPE_SM) return CUDA_ERROR_INVALID_RESOURCE_TYPE;
  int count = 0;
  TRY(cuDeviceGetAttribute(&count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
  *resource = (CUdevResource){.type = type, .sm.smCount = (unsigned)count};
  return CUDA_SUCCESS;
}

/* It makes one group. */
CUresult cuDevSmResourceSplitByCount(CUdevResource *groups, unsigned *count, const CUdevResource *whole,
                                     CUdevResource *rest, unsigned flags, unsigned least) {
  if (least > whole->sm.smCount) return CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;
  *count = 1;
  if (groups) *groups = (CUdevResource){.type = whole->type, .sm.smCount = least};
  if (rest) *rest = (CUdevResource){.type = whole->type, .sm.smCount = whole->sm.smCount - least};
  return CUDA_SUCCESS;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *out, CUdevResource *resources, unsigned count) {
  *out = (CUdevResourceDesc)resources;
  return count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGreenCtxCreate(CUgreenCtx *out, CUdevResourceDesc resources, CUdevice device, unsigned flags) {
  TRY(check_call(__func__));
  CUcontext primary;
  TRY(cuDevicePrimaryCtxRetain(&primary, device));
  *out = (CUgreenCtx)green_context_of(device);
  return flags == CU_GREEN_CTX_DEFAULT_STREAM ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) { return check_call(__func__); }

CUresult cuCtxFromGreenCtx(CUcontext *out, CUgreenCtx green) {
  *out = (CUcontext)green;
  return check_call(__func__);
}

CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx green, unsigned flags, int priority) {
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  TRY(cuCtxPushCurrent((CUcontext)green));
  CUresult result = cuStreamCreateWithPriority(stream, flags, priority);
  if (!result) state_of(*stream)->green = true;
  cuCtxPopCurrent(NULL);
  return result;
}

#endif
