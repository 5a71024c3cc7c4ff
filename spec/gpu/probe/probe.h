/* What the probe's parts share: the driver's functions, pages and mappings, and the groups that main() can run. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdio.h>

#include "device/cuda_names.h"

#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* clang-format off */
#define EACH_FUNCTION(X) \
  X(Init) X(DeviceGetAttribute) X(DevicePrimaryCtxRetain) X(CtxSetCurrent) X(CtxSynchronize) \
  X(MemGetInfo) X(MemAlloc) X(MemFree) X(MemAllocHost) X(MemFreeHost) X(MemGetAddressRange) X(PointerGetAttribute) \
  X(MemGetAllocationGranularity) X(MemAddressReserve) X(MemAddressFree) X(MemCreate) X(MemRelease) X(MemMap) \
  X(MemUnmap) X(MemSetAccess) X(MemRetainAllocationHandle) X(MemExportToShareableHandle) \
  X(MemImportFromShareableHandle) X(IpcGetMemHandle) X(Memcpy) X(MemsetD32Async) \
  X(StreamCreate) X(StreamQuery) X(StreamSynchronize) X(StreamBeginCapture) X(StreamEndCapture) X(StreamIsCapturing) \
  X(ThreadExchangeStreamCaptureMode) X(EventCreate) X(EventRecord) X(EventQuery) X(EventSynchronize) \
  X(GraphInstantiateWithFlags) X(GraphLaunch) X(ModuleLoadData) X(ModuleGetFunction) X(LaunchKernel)
/* clang-format on */

/* They come from cuGetProcAddress, through which the fake obeys CUDA's rules and not the allocator's stricter ones. */
extern struct driver {
#define DECLARE(name) __typeof__(cu##name) *name;
  EACH_FUNCTION(DECLARE)
#undef DECLARE
  CUresult (*CtxRecordEvent)(CUcontext, CUevent);
} cu;

typedef CUmemGenericAllocationHandle handle;

extern CUcontext context;
extern bool is_fake;
extern CUmemAllocationProp usual_page; /* as moonpool makes them */
extern CUmemAllocationProp bare_page, host_page;

/* Ends the group, since what follows would mean nothing. */
#define MUST(call) must(call, #call)
void must(CUresult result, const char *call);
_Noreturn void skip(const char *why, CUresult result);

int attribute(int which);
size_t free_bytes(void);
CUdeviceptr new_range(size_t size);
CUdeviceptr new_segment(size_t size);
handle new_page(size_t size);
CUstream new_stream(void);
CUevent new_event(void);
CUresult grant(CUdeviceptr at, size_t size);
void map(CUdeviceptr at, size_t size, handle page);
void need_host_pages(void);

/* It waits. A word that cannot be read is 0. */
unsigned word_at(CUdeviceptr at);

typedef struct {
  const char *name;
  void (*run)(void);
} group;

/* Each list ends with an empty group. */
extern const group answer_groups[], cost_groups[];
