/* NVML, with which PyTorch counts devices and words its OOM message. As with the real one, CUDA is not started. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bindings/fake_cuda/driver/driver.h"
#include "bindings/fake_cuda/state/ledger.h"
#include "bindings/fake_cuda/state/overhead.h"
#include "bindings/fake_cuda/state/state.h"

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

#define NO_INSTANCE 0xFFFFFFFFU

/* nvmlProcessInfo_v2_t */
typedef struct {
  unsigned process;
  uint64_t used_bytes;
  unsigned gpu_instance, compute_instance;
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

EXPORT(nvmlDeviceGetUUID, uintptr_t handle, char *text, unsigned room) {
  if (!is_device(handle) || !text) return INVALID_ARGUMENT;
  if (room < sizeof "GPU-01234567-0123-0123-0123-0123456789ab") return INSUFFICIENT_SIZE;
  char bytes[16];
  installed_uuid((int)handle - 1, bytes);
  text = stpcpy(text, "GPU");
  for (size_t at = 0; at < sizeof bytes; at++)
    text += snprintf(text, 4, at == 0 || (at >= 4 && at <= 10 && at % 2 == 0) ? "-%02x" : "%02x", (uint8_t)bytes[at]);
  return 0;
}

EXPORT(nvmlDeviceGetHandleByUUID, const char *uuid, uintptr_t *handle) {
  if (!uuid || !handle) return INVALID_ARGUMENT;
  char known[64];
  for (*handle = 1; !export_nvmlDeviceGetUUID(*handle, known, sizeof known); ++*handle) {
    if (!strcmp(known, uuid)) return 0;
  }
  return NOT_FOUND;
}

/* This process comes last, if it has a context there, even one that takes no memory. */
static unsigned holders_of(uintptr_t handle, holder found[MOST_HOLDERS + 1]) {
  size_t count = read_ledger(this_job(), this_machine(), (int)handle - 1, found);
  for (int device = 0; process_stage == RUNNING && device < driver->device_count; device++) {
    if (installed_ordinal(device) != (int)handle - 1) continue;
    mp_fake_collect_exports(gpu);
    mp_fake_reading reading = mp_fake_read(gpu, device);
    found[count] = (holder){(unsigned)getpid(), reading.used_bytes + reading.charged_bytes};
    return (unsigned)count + (found[count].bytes || has_context(device));
  }
  return (unsigned)count;
}

/* Each later version of the entries adds to the end of the first. */
static int list_processes(uintptr_t handle, unsigned *count, char *entries, size_t entry_bytes) {
  if (!is_device(handle) || !count || (*count && !entries)) return INVALID_ARGUMENT;
  holder found[MOST_HOLDERS + 1];
  unsigned room = *count;
  *count = holders_of(handle, found);
  if (*count > room) return INSUFFICIENT_SIZE;
  for (unsigned at = 0; at < *count; at++) {
    process_info entry = {found[at].process, found[at].bytes, NO_INSTANCE, NO_INSTANCE};
    memcpy(entries + at * entry_bytes, &entry, entry_bytes);
  }
  return 0;
}

EXPORT(nvmlDeviceGetComputeRunningProcesses, uintptr_t handle, unsigned *count, char *entries) {
  return list_processes(handle, count, entries, offsetof(process_info, gpu_instance));
}

EXPORT(nvmlDeviceGetComputeRunningProcesses_v2, uintptr_t handle, unsigned *count, char *entries) {
  return list_processes(handle, count, entries, sizeof(process_info));
}

EXPORT(nvmlDeviceGetComputeRunningProcesses_v3, uintptr_t handle, unsigned *count, char *entries) {
  return list_processes(handle, count, entries, sizeof(process_info));
}

EXPORT(nvmlDeviceGetGraphicsRunningProcesses_v3, uintptr_t handle, unsigned *count, char *entries) {
  if (!is_device(handle) || !count) return INVALID_ARGUMENT;
  return (int)(*count = 0);
}

/* nvmlMemory_t */
typedef struct {
  uint64_t total, free, used;
} memory_info;

EXPORT(nvmlDeviceGetMemoryInfo, uintptr_t handle, memory_info *out) {
  if (!is_device(handle) || !out) return INVALID_ARGUMENT;
  fake_cuda_note_size_read();
  holder found[MOST_HOLDERS + 1];
  uint64_t total = this_card()->bytes, used = 0;
  for (unsigned at = holders_of(handle, found); at > 0; at--) used += found[at - 1].bytes;
  *out = (memory_info){total, mp_excess(total, used), used};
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
  fake_cuda_note_size_read();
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

/* Devices read and write each other's memory over PCIe. */
EXPORT(nvmlDeviceGetP2PStatus, uintptr_t first, uintptr_t second, unsigned capability, int *status) {
  enum { NVLINK = 2, ATOMICS = 3, CAPABILITIES = 5, STATUS_NOT_SUPPORTED = 5 };
  if (!is_device(first) || !is_device(second) || capability >= CAPABILITIES || !status) return INVALID_ARGUMENT;
  *status = capability == NVLINK || capability == ATOMICS ? STATUS_NOT_SUPPORTED : 0;
  return 0;
}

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
