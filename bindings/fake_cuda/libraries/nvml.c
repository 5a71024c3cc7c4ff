/* NVML, with which PyTorch counts devices and words its OOM message. As with the real one, CUDA is not started. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

static bool is_device(uintptr_t handle) { return handle - 1 < (uintptr_t)installed_devices(); }

/* All that this process holds there, with its context. */
static uint64_t used_bytes_of(uintptr_t handle) {
  for (int device = 0; process_stage == RUNNING && device < driver->device_count; device++) {
    if (installed_ordinal(device) != (int)handle - 1) continue;
    mp_fake_collect_exports(gpu);
    mp_fake_reading reading = mp_fake_read(gpu, device);
    return reading.used_bytes + reading.charged_bytes;
  }
  return 0;
}

EXPORT(nvmlDeviceGetComputeRunningProcesses, uintptr_t handle, unsigned *count, process_info *processes) {
  if (!is_device(handle)) return INVALID_ARGUMENT;
  bool fits = *count > 0;
  *count = 1;
  if (fits) *processes = (process_info){(unsigned)getpid(), used_bytes_of(handle)};
  return fits ? 0 : INSUFFICIENT_SIZE;
}

/* nvmlMemory_t */
typedef struct {
  uint64_t total, free, used;
} memory_info;

EXPORT(nvmlDeviceGetMemoryInfo, uintptr_t handle, memory_info *out) {
  if (!is_device(handle) || !out) return INVALID_ARGUMENT;
  uint64_t total = this_card()->bytes, used = used_bytes_of(handle);
  *out = (memory_info){total, total - used, used};
  return 0;
}

/* nvmlMemory_v2_t. The card's size is the one that CUDA reports, which leaves out what the driver reserves. */
typedef struct {
  unsigned version;
  uint64_t total, reserved, free, used;
} memory_info_v2;

EXPORT(nvmlDeviceGetMemoryInfo_v2, uintptr_t handle, memory_info_v2 *out) {
  memory_info info;
  if (!out || export_nvmlDeviceGetMemoryInfo(handle, &info)) return INVALID_ARGUMENT;
  *out = (memory_info_v2){out->version, info.total, 0, info.free, info.used};
  return 0;
}

EXPORT(nvmlDeviceGetName, uintptr_t handle, char *name, unsigned room) {
  if (!is_device(handle) || !name) return INVALID_ARGUMENT;
  return (unsigned)snprintf(name, room, "%s", this_card()->name) < room ? 0 : INSUFFICIENT_SIZE;
}

EXPORT(nvmlDeviceGetCudaComputeCapability, uintptr_t handle, int *major, int *minor) {
  if (!is_device(handle) || !major || !minor) return INVALID_ARGUMENT;
  *major = this_card()->capability / 10;
  *minor = this_card()->capability % 10;
  return 0;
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
