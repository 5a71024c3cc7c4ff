/* A device's properties, in the layouts of CUDA 12 and 13. */
#include <stdio.h>
#include <string.h>

#include "bindings/fake_cuda/runtime/runtime.h"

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
  known = {.uuid = uuid_of(device),                                                                   \
           .memory = this_card()->bytes,                                                              \
           .shared = SHARED_BYTES,                                                                    \
           .registers = REGISTERS,                                                                    \
           .warp = OF(WARP_SIZE),                                                                     \
           .threads = MOST_THREADS,                                                                   \
           .block = {MOST_THREADS, MOST_THREADS, OF(MAX_BLOCK_DIM_Z)},                                \
           .grid = {INT32_MAX, UINT16_MAX, UINT16_MAX},                                               \
           .major = OF(COMPUTE_CAPABILITY_MAJOR),                                                     \
           .minor = OF(COMPUTE_CAPABILITY_MINOR),                                                     \
           .texture_alignment = (size_t)OF(TEXTURE_ALIGNMENT),                                        \
           .processors = OF(MULTIPROCESSOR_COUNT),                                                    \
           .bus = OF(PCI_BUS_ID),                                                                     \
           .unified = 1,                                                                              \
           .bus_width = OF(GLOBAL_MEMORY_BUS_WIDTH),                                                  \
           .l2 = OF(L2_CACHE_SIZE),                                                                   \
           .processor_threads = OF(MAX_THREADS_PER_MULTIPROCESSOR),                                   \
           .priorities = 1,                                                                           \
           .processor_shared = (size_t)OF(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),                      \
           .processor_registers = REGISTERS,                                                          \
           .managed = 1,                                                                              \
           .concurrent_managed = 1,                                                                   \
           .cooperative = 1,                                                                          \
           .shared_on_request = (size_t)OF(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),                        \
           .processor_blocks = OF(MAX_BLOCKS_PER_MULTIPROCESSOR),                                     \
           IN_12(.clock = OF(CLOCK_RATE), .memory_clock = OF(MEMORY_CLOCK_RATE))};                    \
  snprintf(known.name, sizeof known.name, "%s", this_card()->name);                                   \
  memset(out, 0, whole_size);                                                                         \
  memcpy(out, &known, offsetof(__typeof__(known), processor_blocks) + sizeof known.processor_blocks); \
  return CUDA_SUCCESS

static CUresult describe_device_12(void *out, int device) { DESCRIBE(KEEP, 1032); }

static CUresult describe_device_13(void *out, int device) { DESCRIBE(DROP, 1008); }

/* clang-format off */
QUERY(cudaGetDeviceProperties, (void *out, int device), describe_device_13(out, device))
QUERY(cudaGetDeviceProperties_v2, (void *out, int device), describe_device_12(out, device))
/* clang-format on */
