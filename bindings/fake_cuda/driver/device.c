/* What a device says about itself. */
#include <stdio.h>

#include "bindings/fake_cuda/driver/driver.h"

#define IS(name, value)            \
  case CU_DEVICE_ATTRIBUTE_##name: \
    return value

int attribute_of(int device, CUdevice_attribute attribute) {
  const card_facts *card = this_card();
  int reserved_shared_bytes = card->capability >= 80 ? 1024 : 0;
  switch ((int)attribute) {
    IS(COMPUTE_CAPABILITY_MAJOR, card->capability / 10);
    IS(COMPUTE_CAPABILITY_MINOR, card->capability % 10);
    IS(MULTIPROCESSOR_COUNT, card->processors);
    IS(WARP_SIZE, 32);
    IS(MAX_BLOCK_DIM_Z, 64);
    IS(MAX_GRID_DIM_X, INT32_MAX);
    IS(MAX_THREADS_PER_MULTIPROCESSOR, card->processor_threads);
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR, card->processor_blocks);
    IS(MAX_SHARED_MEMORY_PER_BLOCK, SHARED_BYTES);
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, card->processor_shared_bytes - reserved_shared_bytes);
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, card->processor_shared_bytes);
    IS(RESERVED_SHARED_MEMORY_PER_BLOCK, reserved_shared_bytes);
    IS(CLUSTER_LAUNCH, card->capability >= 90);
    IS(L2_CACHE_SIZE, card->l2_bytes);
    IS(CLOCK_RATE, 1410000);
    IS(MEMORY_CLOCK_RATE, 1593000);
    IS(GLOBAL_MEMORY_BUS_WIDTH, 5120);
    IS(TEXTURE_ALIGNMENT, 512);
    IS(PCI_BUS_ID, installed_ordinal(device));
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
      return MOST_THREADS;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return UINT16_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return REGISTERS;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case MP_CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case MP_CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return can_map;
    case MP_CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID: /* The machine has no NUMA. */
      return -1;
    default:
      return 0;
  }
}

CUuuid uuid_of(int device) {
  CUuuid uuid;
  installed_uuid(installed_ordinal(device), uuid.bytes);
  return uuid;
}

CUresult cuDriverGetVersion(int *version) {
  *version = driver_version();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  TRY(check_call(__func__));
  *count = driver->device_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return check_device(__func__, ordinal);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  TRY(check_device(__func__, device));
  *bytes = this_card()->bytes;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  TRY(check_device(__func__, device));
  if (!has_attribute(driver_version(), (int)attribute)) return CUDA_ERROR_INVALID_VALUE;
  *value = attribute_of(device, attribute);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
  TRY(check_device(__func__, device));
  snprintf(name, (size_t)room, "%s", this_card()->name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device) {
  TRY(check_device(__func__, device));
  snprintf(id, (size_t)room, "0000:%02X:00.0", (unsigned)installed_ordinal(device));
  return CUDA_SUCCESS;
}

EXPORT(cuDeviceGetUuid_v2, CUuuid *uuid, CUdevice device) {
  TRY(check_device("cuDeviceGetUuid", device));
  *uuid = uuid_of(device);
  return CUDA_SUCCESS;
}
