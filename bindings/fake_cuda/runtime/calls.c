/* The runtime's calls for devices, memory, streams, events and graphs. */
#include <dlfcn.h>

#include "bindings/fake_cuda/runtime/runtime.h"

/* ---- On the path of every tensor: these take no lock ---- */

EXPORT(cudaGetDevice, int *device) {
  *device = current_device();
  return set_last_error(ensure_started());
}

EXPORT(cudaSetDevice, int device) { return set_last_error(select_device(device)); }

EXPORT(cudaStreamIsCapturing, CUstream stream, CUstreamCaptureStatus *status) {
  CUresult ready = ensure_context();
  capture_id(ready ? NULL : state_of(stream), status);
  return set_last_error(ready);
}

EXPORT(cudaThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}

/* ---- Errors, and the driver's functions ---- */

EXPORT(cudaGetLastError, void) { return read_last_error(true); }

EXPORT(cudaPeekAtLastError, void) { return read_last_error(false); }

EXPORT_AS(const char *, cudaGetErrorName, CUresult code) { return runtime_error_name(code); }

EXPORT_AS(const char *, cudaGetErrorString, CUresult code) {
  const char *text;
  cuGetErrorString(code, &text);
  return text;
}

/* clang-format off */
QUERY(cudaGetDriverEntryPointByVersion, (const char *name, void **out, int version, uint64_t flags,
                                         CUdriverProcAddressQueryResult *status),
      cuGetProcAddress(name, out, version, flags, status))
QUERY(cudaGetDriverEntryPoint, (const char *name, void **out, uint64_t flags, CUdriverProcAddressQueryResult *status),
      cuGetProcAddress(name, out, 12000, flags, status))
/* clang-format on */

/* ---- Devices ---- */

EXPORT(cudaDriverGetVersion, int *version) { return cuDriverGetVersion(version); }

/* The job's own runtime is loaded but never called, and its name gives the major version. */
EXPORT(cudaRuntimeGetVersion, int *version) {
  void *older = dlopen("libcudart.so.12", RTLD_LAZY | RTLD_NOLOAD);
  *version = older ? 12080 : 13000;
  if (older) dlclose(older);
  return 0;
}

EXPORT(cudaGetDeviceCount, int *count) {
  CUresult ready = ensure_started();
  *count = ready ? 0 : driver->device_count;
  return set_last_error(ready);
}

static CUresult set_peer(int peer, bool enabled) {
  TRY(check_device(__func__, peer));
  return enabled ? cuCtxEnablePeerAccess(context_of(peer), 0) : cuCtxDisablePeerAccess(context_of(peer));
}

/* clang-format off */
QUERY(cudaDeviceGetAttribute, (int *value, CUdevice_attribute which, int device),
      cuDeviceGetAttribute(value, which, device))
QUERY(cudaDeviceGetPCIBusId, (char *id, int room, int device), cuDeviceGetPCIBusId(id, room, device))
QUERY(cudaDeviceCanAccessPeer, (int *can, int user, int owner), cuDeviceCanAccessPeer(can, user, owner))
CALL(cudaDeviceEnablePeerAccess, (int peer), set_peer(peer, true))
CALL(cudaDeviceDisablePeerAccess, (int peer), set_peer(peer, false))
CALL(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), cuCtxGetStreamPriorityRange(least, greatest))
CALL(cudaDeviceSynchronize, (void), cuCtxSynchronize())
CALL(cudaProfilerStart, (void), CUDA_SUCCESS)
CALL(cudaProfilerStop, (void), CUDA_SUCCESS)
/* clang-format on */

/* ---- Memory ---- */

enum { MEMORY_TYPE_MANAGED = 3 };

/* How cudaPointerAttributes begins, in CUDA 12 and 13 alike. */
typedef struct {
  unsigned type;
  int device;
  CUdeviceptr on_device, on_host;
} pointer_attributes;

static CUresult describe_pointer(pointer_attributes *info, CUdeviceptr pointer) {
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                      CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void *out[] = {&info->type, &info->device, &info->on_device, &info->on_host};
  TRY(cuPointerGetAttributes(MP_COUNT(out), attributes, out, pointer));
  if (info->type == CU_MEMORYTYPE_DEVICE && info->on_host) info->type = MEMORY_TYPE_MANAGED;
  return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *out, size_t size) {
  *out = 0;
  return size ? cuMemAlloc(out, size) : CUDA_SUCCESS;
}

static CUresult copy_rows(CUdeviceptr to, size_t to_pitch, CUdeviceptr from, size_t from_pitch, size_t width,
                          size_t rows, CUstream stream) {
  if (width > to_pitch || width > from_pitch) return CUDA_ERROR_INVALID_VALUE;
  for (size_t row = 0; row < rows; row++)
    TRY(cuMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width, stream));
  return CUDA_SUCCESS;
}

static CUresult copy_to_peer(CUdeviceptr to, int target, CUdeviceptr from, int source, size_t size, CUstream stream) {
  TRY(check_device(__func__, target));
  TRY(check_device(__func__, source));
  return cuMemcpyPeerAsync(to, context_of(target), from, context_of(source), size, stream);
}

/* clang-format off */
CALL(cudaMalloc, (CUdeviceptr *out, size_t size), allocate(out, size))
CALL(cudaFree, (CUdeviceptr pointer), pointer ? cuMemFree(pointer) : CUDA_SUCCESS)
CALL(cudaMemGetInfo, (size_t *free_bytes, size_t *total_bytes), cuMemGetInfo(free_bytes, total_bytes))
QUERY(cudaPointerGetAttributes, (pointer_attributes *info, CUdeviceptr pointer), describe_pointer(info, pointer))

/* CUDA 12 and 13 differ in the parameters that follow the range, so a prefetch is no work on its stream. */
CALL(cudaMallocManaged, (CUdeviceptr *out, size_t size, unsigned flags), cuMemAllocManaged(out, size, flags))
CALL(cudaMemPrefetchAsync, (CUdeviceptr pointer, size_t size), advise_managed(pointer, size))
CALL(cudaMemPrefetchAsync_v2, (CUdeviceptr pointer, size_t size), advise_managed(pointer, size))
CALL(cudaMemAdvise, (CUdeviceptr pointer, size_t size), advise_managed(pointer, size))
CALL(cudaMemAdvise_v2, (CUdeviceptr pointer, size_t size), advise_managed(pointer, size))

CALL(cudaHostAlloc, (void **out, size_t size, unsigned flags), cuMemHostAlloc(out, size, flags))
CALL(cudaMallocHost, (void **out, size_t size), cuMemAllocHost(out, size))
CALL(cudaFreeHost, (void *address), cuMemFreeHost(address))
CALL(cudaHostRegister, (void *address, size_t size, unsigned flags), cuMemHostRegister(address, size, flags))
CALL(cudaHostUnregister, (void *address), cuMemHostUnregister(address))
CALL(cudaHostGetDevicePointer, (CUdeviceptr *out, void *address), cuMemHostGetDevicePointer(out, address, 0))

CALL(cudaMemcpy, (CUdeviceptr to, CUdeviceptr from, size_t size), cuMemcpy(to, from, size))
CALL(cudaMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, int kind, CUstream stream),
     cuMemcpyAsync(to, from, size, stream))
CALL(cudaMemcpy2DAsync, (CUdeviceptr to, size_t to_pitch, CUdeviceptr from, size_t from_pitch, size_t width,
                         size_t rows, int kind, CUstream stream),
     copy_rows(to, to_pitch, from, from_pitch, width, rows, stream))
CALL(cudaMemcpyPeer, (CUdeviceptr to, int target, CUdeviceptr from, int source, size_t size),
     copy_to_peer(to, target, from, source, size, NULL))
CALL(cudaMemcpyPeerAsync, (CUdeviceptr to, int target, CUdeviceptr from, int source, size_t size, CUstream stream),
     copy_to_peer(to, target, from, source, size, stream))
CALL(cudaMemset, (CUdeviceptr to, int byte, size_t size), cuMemsetD8(to, (unsigned char)byte, size))
CALL(cudaMemsetAsync, (CUdeviceptr to, int byte, size_t size, CUstream stream),
     cuMemsetD8Async(to, (unsigned char)byte, size, stream))

CALL(cudaIpcGetMemHandle, (CUipcMemHandle *handle, CUdeviceptr pointer), cuIpcGetMemHandle(handle, pointer))
CALL(cudaIpcOpenMemHandle, (CUdeviceptr *out, CUipcMemHandle handle, unsigned flags),
     cuIpcOpenMemHandle(out, handle, flags))
CALL(cudaIpcCloseMemHandle, (CUdeviceptr pointer), cuIpcCloseMemHandle(pointer))

/* ---- Streams and events ---- */

CALL(cudaStreamCreate, (CUstream *out), cuStreamCreate(out, 0))
CALL(cudaStreamCreateWithFlags, (CUstream *out, unsigned flags), cuStreamCreate(out, flags))
CALL(cudaStreamCreateWithPriority, (CUstream *out, unsigned flags, int priority),
     cuStreamCreateWithPriority(out, flags, priority))
CALL(cudaStreamDestroy, (CUstream stream), cuStreamDestroy(stream))
CALL(cudaStreamGetPriority, (CUstream stream, int *priority), cuStreamGetPriority(stream, priority))
CALL(cudaStreamGetFlags, (CUstream stream, unsigned *flags), cuStreamGetFlags(stream, flags))
CALL(cudaStreamGetId, (CUstream stream, unsigned long long *id), cuStreamGetId(stream, id))
CALL(cudaStreamQuery, (CUstream stream), cuStreamQuery(stream))
CALL(cudaStreamSynchronize, (CUstream stream), cuStreamSynchronize(stream))
CALL(cudaStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags), cuStreamWaitEvent(stream, event, flags))
CALL(cudaLaunchHostFunc, (CUstream stream, CUhostFn function, void *argument),
     cuLaunchHostFunc(stream, function, argument))

CALL(cudaEventCreate, (CUevent *out), cuEventCreate(out, 0))
CALL(cudaEventCreateWithFlags, (CUevent *out, unsigned flags), cuEventCreate(out, flags))
QUERY(cudaEventDestroy, (CUevent event), cuEventDestroy(event))
CALL(cudaEventRecord, (CUevent event, CUstream stream), cuEventRecord(event, stream))
CALL(cudaEventRecordWithFlags, (CUevent event, CUstream stream, unsigned flags),
     cuEventRecordWithFlags(event, stream, flags))
QUERY(cudaEventQuery, (CUevent event), cuEventQuery(event))
QUERY(cudaEventSynchronize, (CUevent event), cuEventSynchronize(event))
QUERY(cudaEventElapsedTime, (float *ms, CUevent start, CUevent end), elapsed_ms(ms, start, end))
CALL(cudaIpcGetEventHandle, (CUipcEventHandle *handle, CUevent event), cuIpcGetEventHandle(handle, event))
CALL(cudaIpcOpenEventHandle, (CUevent *out, CUipcEventHandle handle), cuIpcOpenEventHandle(out, handle))

/* ---- Graphs. Without a suffix, cudaStreamGetCaptureInfo is that of CUDA 13. ---- */

CALL(cudaStreamBeginCapture, (CUstream stream, CUstreamCaptureMode mode), cuStreamBeginCapture(stream, mode))
CALL(cudaStreamEndCapture, (CUstream stream, CUgraph *out), cuStreamEndCapture(stream, out))
CALL(cudaStreamGetCaptureInfo, (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *out,
                                const void **dependencies, const void **edges, size_t *count),
     describe_capture(stream, status, id, out, dependencies, edges, count))
CALL(cudaStreamGetCaptureInfo_v2, (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *out,
                                   const void **dependencies, size_t *count),
     describe_capture(stream, status, id, out, dependencies, NULL, count))
CALL(cudaGraphGetNodes, (CUgraph made, CUgraphNode *nodes, size_t *count), cuGraphGetNodes(made, nodes, count))
CALL(cudaGraphInstantiate, (CUgraphExec *out, CUgraph made), cuGraphInstantiateWithFlags(out, made, 0))
CALL(cudaGraphInstantiateWithFlags, (CUgraphExec *out, CUgraph made), cuGraphInstantiateWithFlags(out, made, 0))
CALL(cudaGraphLaunch, (CUgraphExec executable, CUstream stream), cuGraphLaunch(executable, stream))
QUERY(cudaGraphDestroy, (CUgraph made), cuGraphDestroy(made))
QUERY(cudaGraphExecDestroy, (CUgraphExec executable), cuGraphExecDestroy(executable))
/* clang-format on */
