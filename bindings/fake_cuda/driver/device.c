/* What a device says about itself: the driver's attributes and the runtime's properties. */
#include <stdio.h>
#include <string.h>

#include "state.h"

enum { PROCESSORS = 108, REGISTERS = 65536, SHARED_BYTES_ON_REQUEST = 163 << 10, SHARED_BYTES_IN_ALL = 164 << 10 };

#define IS(name, value)            \
  case CU_DEVICE_ATTRIBUTE_##name: \
    return value

static int attribute_of(int device, CUdevice_attribute attribute) {
  switch ((int)attribute) {
    IS(COMPUTE_CAPABILITY_MAJOR, CAPABILITY / 10);
    IS(COMPUTE_CAPABILITY_MINOR, CAPABILITY % 10);
    IS(MULTIPROCESSOR_COUNT, PROCESSORS);
    IS(WARP_SIZE, 32);
    IS(MAX_BLOCK_DIM_Z, 64);
    IS(MAX_GRID_DIM_X, INT32_MAX);
    IS(MAX_THREADS_PER_MULTIPROCESSOR, 2 * MOST_THREADS);
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32);
    IS(MAX_SHARED_MEMORY_PER_BLOCK, SHARED_BYTES);
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, SHARED_BYTES_ON_REQUEST);
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, SHARED_BYTES_IN_ALL);
    IS(L2_CACHE_SIZE, 40 << 20);
    IS(CLOCK_RATE, 1410000);
    IS(MEMORY_CLOCK_RATE, 1593000);
    IS(GLOBAL_MEMORY_BUS_WIDTH, 5120);
    IS(TEXTURE_ALIGNMENT, 512);
    IS(PCI_BUS_ID, device);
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

static CUuuid uuid_of(int device) {
  CUuuid uuid = {"moonpool fake"};
  uuid.bytes[sizeof uuid.bytes - 1] = (char)device;
  return uuid;
}

/* cudaDeviceProp, as far as its last field that is not zero here. IN_12 marks the fields that CUDA 13 dropped. */
/* clang-format off */
#define PROPERTIES(IN_12) struct { \
  char name[256]; CUuuid uuid; char luid[8]; unsigned luid_mask; \
  size_t memory, shared; int registers, warp; size_t pitch; int threads, block[3], grid[3]; IN_12(int clock;) \
  size_t constant_memory; int major, minor; size_t texture_alignment, pitch_alignment; IN_12(int overlap;) \
  int processors; IN_12(int timeout;) int integrated, maps_host; IN_12(int compute_mode, linear_texture;) \
  int texture_limits[24], surface_limits[14]; size_t surface_alignment; \
  int concurrent, ecc, bus, slot, domain, tcc, engines, unified; IN_12(int memory_clock;) \
  int bus_width, l2, persisting_l2, processor_threads, priorities, global_l1, local_l1; \
  size_t processor_shared; int processor_registers, managed, on_board, board, host_atomics; IN_12(int double_ratio;) \
  int pageable, concurrent_managed, preemption, host_pointers, cooperative; IN_12(int cooperative_devices;) \
  size_t shared_on_request; int host_tables, direct_managed, processor_blocks; }
/* clang-format on */
#define KEEP(...) __VA_ARGS__
#define DROP(...)

#define OF(name) attribute_of(device, CU_DEVICE_ATTRIBUTE_##name)
#define DESCRIBE(IN_12, whole_size)                                                                   \
  TRY(check_device(__func__, device));                                                                \
  PROPERTIES(IN_12)                                                                                   \
  known = {.name = DEVICE_NAME,                                                                       \
           .uuid = uuid_of(device),                                                                   \
           .memory = capacity_bytes,                                                                  \
           .shared = SHARED_BYTES,                                                                    \
           .registers = REGISTERS,                                                                    \
           .warp = OF(WARP_SIZE),                                                                     \
           .threads = MOST_THREADS,                                                                   \
           .block = {MOST_THREADS, MOST_THREADS, OF(MAX_BLOCK_DIM_Z)},                                \
           .grid = {INT32_MAX, UINT16_MAX, UINT16_MAX},                                               \
           .major = CAPABILITY / 10,                                                                  \
           .minor = CAPABILITY % 10,                                                                  \
           .texture_alignment = (size_t)OF(TEXTURE_ALIGNMENT),                                        \
           .processors = PROCESSORS,                                                                  \
           .bus = device,                                                                             \
           .unified = 1,                                                                              \
           .bus_width = OF(GLOBAL_MEMORY_BUS_WIDTH),                                                  \
           .l2 = OF(L2_CACHE_SIZE),                                                                   \
           .processor_threads = OF(MAX_THREADS_PER_MULTIPROCESSOR),                                   \
           .priorities = 1,                                                                           \
           .processor_shared = SHARED_BYTES_IN_ALL,                                                   \
           .processor_registers = REGISTERS,                                                          \
           .cooperative = 1,                                                                          \
           .shared_on_request = SHARED_BYTES_ON_REQUEST,                                              \
           .processor_blocks = OF(MAX_BLOCKS_PER_MULTIPROCESSOR),                                     \
           IN_12(.clock = OF(CLOCK_RATE), .memory_clock = OF(MEMORY_CLOCK_RATE))};                    \
  memset(out, 0, whole_size);                                                                         \
  memcpy(out, &known, offsetof(__typeof__(known), processor_blocks) + sizeof known.processor_blocks); \
  return CUDA_SUCCESS

CUresult describe_device_12(void *out, int device) { DESCRIBE(KEEP, 1032); }

CUresult describe_device_13(void *out, int device) { DESCRIBE(DROP, 1008); }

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
  *bytes = capacity_bytes;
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
  snprintf(name, (size_t)room, DEVICE_NAME);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device) {
  TRY(check_device(__func__, device));
  snprintf(id, (size_t)room, "0000:%02X:00.0", (unsigned)device);
  return CUDA_SUCCESS;
}

EXPORT(cuDeviceGetUuid_v2, CUuuid *uuid, CUdevice device) {
  *uuid = uuid_of(device);
  return check_device("cuDeviceGetUuid", device);
}
