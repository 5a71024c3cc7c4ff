/* The CUDA back end: the driver API, opened at run time so that the library loads without a GPU. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "device/cuda_names.h"
#include "device/driver.h"
#include "device/nvml.h"
#include "moonpool.h"
#include "support/clock.h"
#include "support/error.h"

/* clang-format off */
#define EACH_FUNCTION(X) \
  X(cuInit) X(cuGetErrorName) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceTotalMem) \
  X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxSynchronize) \
  X(cuThreadExchangeStreamCaptureMode) X(cuStreamIsCapturing) X(cuMemGetInfo) X(cuMemAlloc) X(cuMemFree) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize) \
  X(cuStreamWaitEvent) X(cuDeviceGetAttribute) X(cuMemGetAllocationGranularity) X(cuMemAddressReserve) \
  X(cuMemAddressFree) X(cuMemCreate) X(cuMemRelease) X(cuMemMap) X(cuMemSetAccess) X(cuMemUnmap) \
  X(cuDeviceCanAccessPeer)

/* Only a spill, a sleep and `doctor` need these, so a stand-in for the driver that lacks them still serves a job. */
#define EACH_OPTIONAL_FUNCTION(X) \
  X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemcpyDtoH) X(cuMemcpyHtoD) X(cuDriverGetVersion) X(cuDeviceGetName)
/* clang-format on */

/* cuda.h renames some functions to NAME_v2 by macro, so a name is expanded before it is quoted. */
#define QUOTE(name) #name
#define DECLARE(name) __typeof__(name) *name;
#define DESCRIBE(name) {QUOTE(name), (void **)&api.name},

static struct {
  EACH_FUNCTION(DECLARE)
  EACH_OPTIONAL_FUNCTION(DECLARE)
  CUresult (*record_context)(CUcontext, CUevent); /* cuCtxRecordEvent: in neither driver nor header before 12.5 */
  CUresult (*get_uuid)(CUuuid *, CUdevice);       /* cuDeviceGetUuid_v2, which tells MIG instances apart */
} api;

static _Atomic(CUcontext) contexts[MP_MAX_DEVICES];
static CUmemAllocationProp page_properties[MP_MAX_DEVICES];
static size_t granularities[MP_MAX_DEVICES];

enum { POLL_US = 50 };

/* The errors after which cuda.h says that the context or the process cannot go on, and the two uncorrectable hardware
 * errors. */
static bool is_sticky(int code) {
  switch (code) {
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case MP_CUDA_ERROR_CONTAINED:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case MP_CUDA_ERROR_TENSOR_MEMORY_LEAK:
    case MP_CUDA_ERROR_MPS_CLIENT_TERMINATED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
      return true;
    default:
      return false;
  }
}

static void describe_failure(const char *call, CUresult code) {
  const char *name = NULL, *text = NULL;
  api.cuGetErrorName(code, &name);
  api.cuGetErrorString(code, &text);
  mp_set_error("%s failed: %s (%s, %d)", call, text ? text : "unknown error", name ? name : "no name", (int)code);
}

static mp_outcome outcome_of(const char *call, CUresult code) {
  if (code == CUDA_SUCCESS) return MP_DRIVER_OK;
  if (code == CUDA_ERROR_NOT_READY) return MP_DRIVER_NOT_READY;
  describe_failure(call, code);
  if (code == CUDA_ERROR_OUT_OF_MEMORY) return MP_DRIVER_NO_MEMORY;
  if (code == CUDA_ERROR_NOT_SUPPORTED) return MP_DRIVER_UNSUPPORTED;
  if (code == CUDA_ERROR_DEINITIALIZED) return MP_DRIVER_SHUTDOWN;
  return is_sticky((int)code) ? MP_DRIVER_STICKY : MP_DRIVER_FAILED;
}

/* What a call changed about its thread, to be put back. */
typedef struct {
  bool pushed, relaxed;
  CUstreamCaptureMode mode;
} thread_state;

/* A context takes hundreds of MiB, so it is made by the first call that needs one. */
static CUresult retain_context(int device) {
  CUdevice handle;
  CUcontext context;
  CUresult code = api.cuDeviceGet(&handle, device);
  if (code == CUDA_SUCCESS) code = api.cuDevicePrimaryCtxRetain(&context, handle);
  if (code == CUDA_SUCCESS) contexts[device] = context;
  return code;
}

/* The calling thread may have no context, or another device's. The mode is relaxed for every call, because a capture in
 * global mode bars unsafe calls on all devices, and the allocator holds back only on the device that is capturing. */
static CUresult enter(int device, thread_state *v) {
  *v = (thread_state){.mode = CU_STREAM_CAPTURE_MODE_RELAXED};
  CUcontext current = NULL;
  CUresult code = contexts[device] ? CUDA_SUCCESS : retain_context(device);
  if (code == CUDA_SUCCESS) code = api.cuCtxGetCurrent(&current);
  if (code == CUDA_SUCCESS && current != contexts[device]) {
    code = api.cuCtxPushCurrent(contexts[device]);
    v->pushed = code == CUDA_SUCCESS;
  }
  if (code == CUDA_SUCCESS) {
    code = api.cuThreadExchangeStreamCaptureMode(&v->mode);
    v->relaxed = code == CUDA_SUCCESS;
  }
  return code;
}

static CUresult leave(thread_state *v, CUresult code) {
  CUcontext popped;
  if (v->relaxed) api.cuThreadExchangeStreamCaptureMode(&v->mode);
  if (v->pushed) api.cuCtxPopCurrent(&popped);
  return code;
}

#define IN_CONTEXT(device, call)                                     \
  __extension__({                                                    \
    thread_state v;                                                  \
    CUresult entered = enter(device, &v);                            \
    leave(&v, entered == CUDA_SUCCESS ? (CUresult)(call) : entered); \
  })
#define CALL(device, name, ...) outcome_of(#name, IN_CONTEXT(device, api.name(__VA_ARGS__)))

static bool supports(CUdevice handle, CUdevice_attribute attribute) {
  int value = 0;
  return api.cuDeviceGetAttribute(&value, attribute, handle) == CUDA_SUCCESS && value;
}

/* Pages can be shared with other processes and with network cards wherever the device allows, since that cannot be
 * added to a page later. */
static size_t plan_pages(int device, CUdevice handle) {
  CUmemAllocationProp *page = &page_properties[device];
  *page = (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
  if (supports(handle, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
    page->requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
  page->allocFlags.gpuDirectRDMACapable = supports(handle, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  size_t granularity = 0;
  if (!supports(handle, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) return 0;
  return api.cuMemGetAllocationGranularity(&granularity, page, CU_MEM_ALLOC_GRANULARITY_MINIMUM) ? 0 : granularity;
}

static mp_card card_of(CUdevice handle) {
  mp_card card = {""};
  CUuuid uuid;
  if (!api.get_uuid || api.get_uuid(&uuid, handle)) return card;
  for (size_t at = 0; at < sizeof uuid.bytes; at++) snprintf(card.uuid + 2 * at, 3, "%02x", (uint8_t)uuid.bytes[at]);
  return card;
}

static mp_outcome cuda_open(mp_driver *self, int device, mp_device_facts *facts) {
  CUdevice handle;
  mp_outcome outcome = outcome_of("cuDeviceGet", api.cuDeviceGet(&handle, device));
  if (!outcome) outcome = outcome_of("cuDeviceTotalMem", api.cuDeviceTotalMem(&facts->capacity_bytes, handle));
  if (!outcome) facts->granularity = granularities[device] = plan_pages(device, handle);
  if (!outcome) facts->card = card_of(handle);
  return outcome;
}

static mp_outcome cuda_available(mp_driver *self, int device, size_t *free_bytes) {
  size_t total;
  return CALL(device, cuMemGetInfo, free_bytes, &total);
}

static mp_outcome cuda_serves_peer(mp_driver *self, int device, int peer, bool *reachable) {
  CUdevice owner, user;
  int can = 0;
  mp_outcome outcome = outcome_of("cuDeviceGet", api.cuDeviceGet(&owner, device));
  if (!outcome) outcome = outcome_of("cuDeviceGet", api.cuDeviceGet(&user, peer));
  if (!outcome) outcome = outcome_of("cuDeviceCanAccessPeer", api.cuDeviceCanAccessPeer(&can, user, owner));
  *reachable = can;
  return outcome;
}

static mp_outcome cuda_alloc(mp_driver *self, int device, size_t size, uintptr_t *address) {
  if (self->host_alloc) return outcome_of("cudaMalloc", IN_CONTEXT(device, self->host_alloc((void **)address, size)));
  CUdeviceptr pointer = 0;
  mp_outcome outcome = CALL(device, cuMemAlloc, &pointer, size);
  *address = pointer;
  return outcome;
}

static mp_outcome cuda_free(mp_driver *self, int device, uintptr_t address) {
  if (self->host_free) return outcome_of("cudaFree", IN_CONTEXT(device, self->host_free((void *)address)));
  return CALL(device, cuMemFree, address);
}

/* Some drivers, such as WSL2's, say that they can map memory and then refuse, with codes that say little. */
static mp_outcome refusable_outcome_of(const char *call, CUresult code) {
  bool refused = code == CUDA_ERROR_UNKNOWN || code == CUDA_ERROR_NOT_READY || code == CUDA_ERROR_NOT_PERMITTED ||
                 code == CUDA_ERROR_NOT_SUPPORTED;
  if (!refused) return outcome_of(call, code);
  describe_failure(call, code);
  return MP_DRIVER_UNSUPPORTED;
}

static mp_outcome mapping_outcome_of(const char *call, CUresult code) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  mp_outcome outcome = refusable_outcome_of(call, code);
  if (outcome == MP_DRIVER_UNSUPPORTED && !atomic_flag_test_and_set(&warned))
    fprintf(stderr, "moonpool: the driver will not map memory, so plain segments are used: %s\n",
            moonpool_last_error());
  return outcome;
}

#define MAPPING_CALL(device, name, ...) mapping_outcome_of(#name, IN_CONTEXT(device, api.name(__VA_ARGS__)))

static mp_outcome cuda_reserve(mp_driver *self, int device, size_t size, uintptr_t *address) {
  CUdeviceptr pointer = 0;
  CUresult code = IN_CONTEXT(device, api.cuMemAddressReserve(&pointer, size, granularities[device], 0, 0));
  *address = pointer;
  return refusable_outcome_of("cuMemAddressReserve", code);
}

static mp_outcome cuda_unreserve(mp_driver *self, int device, uintptr_t address, size_t size) {
  return CALL(device, cuMemAddressFree, address, size);
}

static mp_outcome cuda_page_create(mp_driver *self, int device, size_t size, uint64_t *page) {
  CUmemGenericAllocationHandle handle = 0;
  mp_outcome outcome = MAPPING_CALL(device, cuMemCreate, &handle, size, &page_properties[device], 0);
  *page = handle;
  return outcome;
}

static mp_outcome cuda_page_release(mp_driver *self, int device, uint64_t page) {
  return CALL(device, cuMemRelease, page);
}

static mp_outcome cuda_map(mp_driver *self, int device, uintptr_t address, size_t size, uint64_t page) {
  return MAPPING_CALL(device, cuMemMap, address, size, 0, page, 0);
}

static mp_outcome cuda_set_access(mp_driver *self, int device, uintptr_t address, size_t size, uint64_t devices) {
  CUmemAccessDesc grants[MP_MAX_DEVICES];
  size_t count = 0;
  for (int user = 0; user < MP_MAX_DEVICES; user++) {
    if (!(devices >> user & 1)) continue;
    grants[count++] = (CUmemAccessDesc){.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = user},
                                        .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  }
  return MAPPING_CALL(device, cuMemSetAccess, address, size, grants, count);
}

static mp_outcome cuda_unmap(mp_driver *self, int device, uintptr_t address, size_t size) {
  return CALL(device, cuMemUnmap, address, size);
}

/* `unknown` if the driver is older than the attribute. */
static int attribute_of(int device, int attribute, int unknown) {
  CUdevice handle;
  int value = 0;
  return api.cuDeviceGet(&handle, device) || api.cuDeviceGetAttribute(&value, attribute, handle) ? unknown : value;
}

/* A machine without NUMA gives -1. */
static int numa_node_of(int device) {
  int node = attribute_of(device, MP_CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 0);
  return node < 0 ? 0 : node;
}

typedef struct {
  int location, since_version;
  int attribute; /* It can be years younger than the pages, and then only making one tells. */
  CUmemAllocationHandleType handle_types;
} host_page_kind;

/* The best first. Naming the node fails in a container without SYS_NICE, and on a node that has no CPU. */
static const host_page_kind host_page_kinds[] = {
    {MP_CU_MEM_LOCATION_TYPE_HOST_NUMA, 12020, MP_CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR},
    {MP_CU_MEM_LOCATION_TYPE_HOST_NUMA, 12020, MP_CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED},
    {MP_CU_MEM_LOCATION_TYPE_HOST, 13000, MP_CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED},
};

/* The first that works is kept, so that a full node is not mistaken for one that cannot be named. */
static _Atomic(const host_page_kind *) chosen_kinds[MP_MAX_DEVICES];

static CUmemLocation location_of(const host_page_kind *kind, int device) {
  return (CUmemLocation){.type = (CUmemLocationType)kind->location,
                         .id = kind->location == MP_CU_MEM_LOCATION_TYPE_HOST_NUMA ? numa_node_of(device) : 0};
}

static mp_outcome create_on_host(const host_page_kind *kind, int device, size_t size, uint64_t *page) {
  CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                    .requestedHandleTypes = kind->handle_types,
                                    .location = location_of(kind, device)};
  CUmemGenericAllocationHandle handle = 0;
  mp_outcome outcome = CALL(device, cuMemCreate, &handle, size, &properties, 0);
  *page = handle;
  if (!outcome) chosen_kinds[device] = kind;
  return outcome == MP_DRIVER_NOT_READY ? MP_DRIVER_FAILED : outcome;
}

static mp_outcome cuda_host_page_create(mp_driver *self, int device, size_t size, uint64_t *page) {
  if (chosen_kinds[device]) return create_on_host(chosen_kinds[device], device, size, page);
  int version = mp_cuda_version();
  mp_outcome outcome = MP_FAIL(MP_DRIVER_UNSUPPORTED, "the driver has no host pages%s",
                               version < host_page_kinds->since_version ? ", which need CUDA 12.2" : " for this card");
  for (size_t i = 0; outcome && outcome != MP_DRIVER_STICKY && i < MP_COUNT(host_page_kinds); i++) {
    const host_page_kind *kind = &host_page_kinds[i];
    if (version >= kind->since_version && attribute_of(device, kind->attribute, true))
      outcome = create_on_host(kind, device, size, page);
  }
  return outcome;
}

/* Kernels and copies do without it, so a driver that will not grant it does not cost the job its spill. */
static mp_outcome cuda_set_host_access(mp_driver *self, int device, uintptr_t address, size_t size) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  CUmemAccessDesc grant = {location_of(chosen_kinds[device], device), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUresult code = IN_CONTEXT(device, api.cuMemSetAccess(address, size, &grant, 1));
  mp_outcome outcome = outcome_of("cuMemSetAccess", code);
  if (code != CUDA_ERROR_INVALID_VALUE && code != CUDA_ERROR_NOT_SUPPORTED) return outcome;
  if (!atomic_flag_test_and_set(&warned))
    fprintf(stderr, "moonpool: the driver lets only the GPU use host pages, and not the CPU: %s\n",
            moonpool_last_error());
  return MP_DRIVER_OK;
}

static mp_outcome cuda_host_room(mp_driver *self, int device, mp_host_room *room) {
  size_t bytes;
  *room = mp_read_host_override(&bytes) && bytes ? (mp_host_room){bytes, bytes}
                                                 : mp_read_host_room("", numa_node_of(device));
  return MP_DRIVER_OK;
}

static mp_outcome cuda_backup_create(mp_driver *self, int device, size_t size, void **backup) {
  if (!api.cuMemHostAlloc || !api.cuMemFreeHost || !api.cuMemcpyDtoH || !api.cuMemcpyHtoD)
    return MP_FAIL(MP_DRIVER_UNSUPPORTED, "the driver cannot copy to host memory");
  return CALL(device, cuMemHostAlloc, backup, size, 0);
}

static mp_outcome cuda_backup_destroy(mp_driver *self, int device, void *backup) {
  return CALL(device, cuMemFreeHost, backup);
}

static mp_outcome cuda_save(mp_driver *self, int device, uintptr_t address, size_t size, void *backup) {
  return CALL(device, cuMemcpyDtoH, backup, address, size);
}

static mp_outcome cuda_restore(mp_driver *self, int device, uintptr_t address, size_t size, void *backup,
                               size_t offset) {
  return CALL(device, cuMemcpyHtoD, address, (char *)backup + offset, size);
}

static mp_outcome cuda_event_create(mp_driver *self, int device, void **event) {
  CUevent made = NULL;
  mp_outcome outcome = CALL(device, cuEventCreate, &made, CU_EVENT_DISABLE_TIMING);
  *event = outcome ? NULL : made;
  return outcome;
}

static mp_outcome cuda_event_destroy(mp_driver *self, int device, void *event) {
  return CALL(device, cuEventDestroy, event);
}

static mp_outcome cuda_record(mp_driver *self, int device, void *event, uintptr_t stream) {
  return CALL(device, cuEventRecord, event, (CUstream)stream);
}

static mp_outcome cuda_record_all(mp_driver *self, int device, void *event) {
  if (!api.record_context) return MP_FAIL(MP_DRIVER_UNSUPPORTED, "this driver has no cuCtxRecordEvent");
  return outcome_of("cuCtxRecordEvent", IN_CONTEXT(device, api.record_context(contexts[device], event)));
}

static mp_outcome cuda_wait(mp_driver *self, int device, void *event, int64_t timeout_us) {
  if (timeout_us == MP_FOREVER) return CALL(device, cuEventSynchronize, event);
  if (!timeout_us) return CALL(device, cuEventQuery, event);
  /* CUDA has no wait with a time-out. */
  for (int64_t began_ns = mp_now_ns();; mp_sleep_us(POLL_US)) {
    mp_outcome outcome = CALL(device, cuEventQuery, event);
    if (outcome != MP_DRIVER_NOT_READY || (mp_now_ns() - began_ns) / 1000 >= timeout_us) return outcome;
  }
}

static mp_outcome cuda_stream_wait(mp_driver *self, int device, uintptr_t stream, void *event) {
  return CALL(device, cuStreamWaitEvent, (CUstream)stream, event, 0);
}

static mp_outcome cuda_synchronize(mp_driver *self, int device) {
  return outcome_of("cuCtxSynchronize", IN_CONTEXT(device, api.cuCtxSynchronize()));
}

static mp_outcome cuda_is_capturing(mp_driver *self, int device, uintptr_t stream, bool *capturing) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUresult code = IN_CONTEXT(device, api.cuStreamIsCapturing((CUstream)stream, &status));
  /* This is how the legacy stream says that a blocking stream is being captured. */
  bool implicit = code == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  *capturing = implicit || status != CU_STREAM_CAPTURE_STATUS_NONE;
  return implicit ? MP_DRIVER_OK : outcome_of("cuStreamIsCapturing", code);
}

static bool load_functions(void) {
  static const struct {
    const char *name;
    void **slot;
  } functions[] = {EACH_FUNCTION(DESCRIBE)}, optional[] = {EACH_OPTIONAL_FUNCTION(DESCRIBE)};
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return MP_FAIL(false, "cannot open the NVIDIA driver: %s", dlerror());
  for (size_t i = 0; i < MP_COUNT(functions); i++) {
    *functions[i].slot = dlsym(library, functions[i].name);
    if (!*functions[i].slot) return MP_FAIL(false, "the NVIDIA driver is too old: it has no %s", functions[i].name);
  }
  for (size_t i = 0; i < MP_COUNT(optional); i++) *optional[i].slot = dlsym(library, optional[i].name);
  *(void **)&api.record_context = dlsym(library, "cuCtxRecordEvent");
  *(void **)&api.get_uuid = dlsym(library, "cuDeviceGetUuid_v2");
  return true;
}

mp_driver *mp_cuda_driver(void) {
  static mp_driver driver = {
      .open = cuda_open,
      .available = cuda_available,
      .list_processes = mp_nvml_processes,
      .serves_peer = cuda_serves_peer,
      .alloc = cuda_alloc,
      .free = cuda_free,
      .reserve = cuda_reserve,
      .unreserve = cuda_unreserve,
      .page_create = cuda_page_create,
      .page_release = cuda_page_release,
      .map = cuda_map,
      .set_access = cuda_set_access,
      .unmap = cuda_unmap,
      .host_page_create = cuda_host_page_create,
      .set_host_access = cuda_set_host_access,
      .host_room = cuda_host_room,
      .backup_create = cuda_backup_create,
      .backup_destroy = cuda_backup_destroy,
      .save = cuda_save,
      .restore = cuda_restore,
      .event_create = cuda_event_create,
      .event_destroy = cuda_event_destroy,
      .record = cuda_record,
      .record_all = cuda_record_all,
      .wait = cuda_wait,
      .stream_wait = cuda_stream_wait,
      .synchronize = cuda_synchronize,
      .is_capturing = cuda_is_capturing,
  };
  int count = 0;
  if (!load_functions() || outcome_of("cuInit", api.cuInit(0))) return NULL;
  if (outcome_of("cuDeviceGetCount", api.cuDeviceGetCount(&count))) return NULL;
  if (count < 1) return MP_FAIL(NULL, "the NVIDIA driver finds no device");
  driver.device_count = (int)mp_min((size_t)count, MP_MAX_DEVICES);
  return &driver;
}

int mp_cuda_version(void) {
  int version = 0;
  return api.cuDriverGetVersion && !api.cuDriverGetVersion(&version) ? version : 0;
}

mp_card_name mp_cuda_card_name(int device) {
  mp_card_name name = {""};
  CUdevice handle;
  bool failed = !api.cuDeviceGetName || api.cuDeviceGet(&handle, device) ||
                api.cuDeviceGetName(name.text, sizeof name.text - 1, handle);
  return failed ? (mp_card_name){"an unknown card"} : name;
}
