/* NVML, with which PyTorch counts devices and words its OOM message. As with the real one, CUDA is not started. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bindings/fake_cuda/fake_cuda.h"
#include "bindings/fake_cuda/state/state.h"

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };

/* nvmlProcessInfo_v1_t */
typedef struct {
  unsigned process;
  uint64_t used_bytes;
} process_info;

EXPORT(nvmlInit, void) { return 0; }
EXPORT(nvmlInit_v2, void) { return 0; }
EXPORT(nvmlInitWithFlags, void) { return 0; }
EXPORT(nvmlShutdown, void) { return 0; }

EXPORT(nvmlSystemGetCudaDriverVersion_v2, int *version) { return cuDriverGetVersion(version); }

EXPORT(nvmlDeviceGetCount_v2, int *count) {
  *count = installed_devices();
  return 0;
}

/* A handle is the device's ordinal plus one. */
EXPORT(nvmlDeviceGetHandleByIndex_v2, unsigned device, uintptr_t *handle) {
  *handle = (uintptr_t)device + 1;
  return device < (unsigned)installed_devices() ? 0 : INVALID_ARGUMENT;
}

EXPORT(nvmlDeviceGetHandleByPciBusId_v2, const char *id, uintptr_t *handle) {
  const char *bus = strchr(id, ':');
  return bus ? export_nvmlDeviceGetHandleByIndex_v2((unsigned)strtoul(bus + 1, NULL, 16), handle) : INVALID_ARGUMENT;
}

EXPORT(nvmlDeviceGetComputeRunningProcesses, uintptr_t handle, unsigned *count, process_info *processes) {
  uint64_t used_bytes, peak_bytes, calls;
  if (fake_cuda_reading((int)handle - 1, &used_bytes, &peak_bytes, &calls)) return INVALID_ARGUMENT;
  bool fits = *count > 0;
  *count = 1;
  if (fits) *processes = (process_info){(unsigned)getpid(), used_bytes};
  return fits ? 0 : INSUFFICIENT_SIZE;
}

/* What a device without NVLink or a fabric answers. */
EXPORT(nvmlDeviceGetNvLinkRemoteDeviceType, void) { return NOT_SUPPORTED; }
EXPORT(nvmlDeviceGetNvLinkRemotePciInfo_v2, void) { return NOT_SUPPORTED; }

/* How nvmlGpuFabricInfoV_t begins. A state of 0 says that there is no fabric. */
typedef struct {
  unsigned version;
  unsigned char cluster[16];
  unsigned status, clique;
  unsigned char state;
} fabric;

EXPORT(nvmlDeviceGetGpuFabricInfoV, uintptr_t handle, fabric *info) {
  info->state = 0;
  return 0;
}
