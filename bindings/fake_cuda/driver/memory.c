/* Device memory: plain segments, pages and mappings, and what a pointer leads to. */
#include "bindings/fake_cuda/driver/driver.h"
#include "bindings/fake_cuda/fake_cuda.h"
#include "bindings/fake_cuda/state/unimplemented.h"

/* A library of the job's, such as vLLM's allocator, calls by symbol too, and has only CUDA's rules to keep. */
static void restore_rules(const bool *outer) { mp_fake_for_job = *outer; }
#define UNDER_CALLERS_RULES()                                                          \
  __attribute__((cleanup(restore_rules), unused)) bool outer_rules_ = mp_fake_for_job; \
  mp_fake_for_job = mp_fake_for_job || is_job_library(__builtin_return_address(0))

/* A copy would take an address beyond that for the host's. */
static bool fits_below_host(uintptr_t address, size_t size) { return on_device(address + size - 1); }

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  if (mp_fake_for_job) fake_cuda_note_size_read();
  *total_bytes = this_card()->bytes;
  return result_of(driver->available(driver, device, free_bytes));
}

static CUresult allocate(int device, CUdeviceptr *pointer, size_t size) {
  uintptr_t address = 0;
  overhead_part *part = begin_allocation(device, false);
  mp_outcome outcome = driver->alloc(driver, device, size, &address);
  end_allocation(part, device, outcome == MP_DRIVER_NO_MEMORY);
  *pointer = address;
  if (outcome || fits_below_host(address, size)) return result_of(outcome);
  (void)AS_JOB(driver->free(driver, device, address));
  return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  TRY(check_unsafe_call(__func__));
  return allocate(device, pointer, size);
}

/* The job may free from any context, and counts on the call to wait for the device. The allocator may do neither. */
CUresult cuMemFree(CUdeviceptr pointer) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  TRY(check_unsafe_call(__func__));
  if (!on_device(pointer) && host_memory_at(pointer, 1) == MANAGED) return free_managed(device, pointer);
  mp_fake_place place = mp_fake_locate(gpu, pointer);
  if (place.imported) return CUDA_ERROR_INVALID_VALUE;
  if (mp_fake_for_job) {
    if (!place.plain || place.base != pointer) return CUDA_ERROR_INVALID_VALUE;
    device = place.device;
    TRY(result_of(driver->synchronize(driver, device)));
  }
  TRY(result_of(driver->free(driver, device, pointer)));
  remove_export(place.physical);
  return CUDA_SUCCESS;
}

static bool is_capturing(CUstream stream) { return state_of(stream) && state_of(stream)->capture; }

/* As from a default pool, which keeps nothing that is freed. */
CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream) {
  IN_CONTEXT();
  if (is_capturing(stream)) return (CUresult)fail_unimplemented("cuMemAllocAsync in a capture");
  *pointer = 0;
  return size ? AS_JOB(allocate(stream_device(stream), pointer, size)) : CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
  IN_CONTEXT();
  if (is_capturing(stream)) return (CUresult)fail_unimplemented("cuMemFreeAsync in a capture");
  if (!pointer) return CUDA_SUCCESS;
  mp_fake_place place = mp_fake_locate(gpu, pointer);
  if (place.imported || !place.plain || place.base != pointer) return CUDA_ERROR_INVALID_VALUE;
  TRY(AS_JOB(result_of(mp_fake_wait_stream(gpu, stream_device(stream), (uintptr_t)stream, MP_FOREVER))));
  TRY(AS_JOB(result_of(driver->free(driver, place.device, pointer))));
  remove_export(place.physical);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr pointer) {
  IN_CONTEXT();
  mp_fake_place place = mp_fake_locate(gpu, pointer);
  if (base) *base = place.base;
  if (size) *size = place.size;
  return place.size ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/* Memory that CUDA does not know has no type, and the device -2. */
static CUresult describe_pointer(void *out, CUpointer_attribute attribute, CUdeviceptr pointer, bool *known) {
  mp_fake_place place = on_device(pointer) ? mp_fake_locate(gpu, pointer) : (mp_fake_place){0};
  bool pinned = !place.size && is_pinned(pointer), managed = !place.size && host_memory_at(pointer, 1) == MANAGED;
  if (pinned || managed) place.device = host_memory_device(pointer);
  *known = place.size || pinned || managed;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      *(CUcontext *)out = *known ? context_of(place.device) : NULL;
      break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(unsigned *)out = pinned || place.on_host ? CU_MEMORYTYPE_HOST : *known ? CU_MEMORYTYPE_DEVICE : 0;
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      *(CUdeviceptr *)out = *known ? pointer : 0;
      break;
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      *(CUdeviceptr *)out = pinned || managed ? pointer : 0;
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      *(unsigned *)out = managed;
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *(int *)out = *known ? place.device : CU_DEVICE_INVALID;
      break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      *(bool *)out = place.plain;
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      if (pinned || managed) return (CUresult)fail_unimplemented("cuPointerGetAttribute for a range on the host");
      *(uint64_t *)out = attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE ? place.span_size : place.span_base;
      break;
    default:
      return (CUresult)fail_unimplemented("cuPointerGetAttribute for this attribute");
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr pointer) {
  TRY(check_call(__func__));
  bool known;
  TRY(describe_pointer(out, attribute, pointer, &known));
  return known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr pointer) {
  TRY(check_call(__func__));
  bool known;
  for (unsigned i = 0; i < count; i++) TRY(describe_pointer(out[i], attributes[i], pointer, &known));
  return CUDA_SUCCESS;
}

/* ---- Pages and mappings ---- */

/* PyTorch's expandable segments make and drop pages during a capture without relaxing its mode. */
static CUresult check_paging(const char *function) {
  return mp_fake_for_job ? CUDA_SUCCESS : check_unsafe_call(function);
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *page,
                                       CUmemAllocationGranularity_flags flags) {
  TRY(check_call(__func__));
  mp_device_facts facts = {0};
  mp_outcome outcome = driver->open(driver, page->location.id, &facts);
  *size = facts.granularity;
  return result_of(outcome);
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  if (flags || alignment & (alignment - 1)) return CUDA_ERROR_INVALID_VALUE;
  uintptr_t address = 0;
  mp_outcome outcome = driver->reserve(driver, device, size, &address);
  *pointer = address;
  if (outcome || fits_below_host(address, size)) return result_of(outcome);
  (void)AS_JOB(driver->unreserve(driver, device, address, size));
  return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  return result_of(driver->unreserve(driver, device, pointer, size));
}

/* The one node is 0, and only a page that names it can be exported. None can be used for RDMA. */
static CUresult check_host_page(const CUmemAllocationProp *page) {
  int location = (int)page->location.type;
  if (!can_map || !has_host_location(driver_version(), location) || page->allocFlags.gpuDirectRDMACapable)
    return CUDA_ERROR_INVALID_VALUE;
  bool is_wrong =
      location == MP_CU_MEM_LOCATION_TYPE_HOST_NUMA ? page->location.id != 0 : page->requestedHandleTypes != 0;
  return is_wrong ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *page,
                     unsigned long long flags) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  TRY(check_paging(__func__));
  bool on_host = page->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
  if (page->type != CU_MEM_ALLOCATION_TYPE_PINNED) return CUDA_ERROR_INVALID_VALUE;
  if (on_host) TRY(check_host_page(page));
  if (page->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
  if (!on_host && !mp_fake_for_job && !(page->requestedHandleTypes && page->allocFlags.gpuDirectRDMACapable)) {
    mp_fake_report(gpu, "a page is made that cannot be exported, or used for RDMA");
  }
  uint64_t made = 0;
  overhead_part *part = on_host ? NULL : begin_allocation(page->location.id, true);
  mp_outcome outcome = on_host ? driver->host_page_create(driver, device, size, &made)
                               : driver->page_create(driver, page->location.id, size, &made);
  end_allocation(part, page->location.id, outcome == MP_DRIVER_NO_MEMORY);
  if (!outcome)
    mp_fake_set_page_facts(
        gpu, made, (mp_fake_page_facts){page->requestedHandleTypes, (int)page->location.type, page->location.id});
  *handle = made;
  return result_of(outcome);
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *page, CUmemGenericAllocationHandle handle) {
  IN_CONTEXT();
  mp_fake_page_facts facts = mp_fake_read_page_facts(gpu, handle);
  *page = (CUmemAllocationProp){
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .requestedHandleTypes = facts.exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
      .location = {.type = (CUmemLocationType)facts.location, .id = facts.id}};
  return facts.location ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  TRY(check_paging(__func__));
  return result_of(driver->page_release(driver, device, handle));
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  return offset ? CUDA_ERROR_NOT_SUPPORTED : result_of(driver->map(driver, device, pointer, size, handle));
}

/* The CPU can be given only pages that were made at the type of location that is named. */
static CUresult grant_to_host(int device, CUdeviceptr pointer, size_t size, int location) {
  for (CUdeviceptr at = pointer; at < pointer + size;) {
    mp_fake_place place = mp_fake_locate(gpu, at);
    if (!place.on_host || place.location != location) return CUDA_ERROR_INVALID_VALUE;
    at = place.base + place.size;
  }
  return result_of(driver->set_host_access(driver, device, pointer, size));
}

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t size, const CUmemAccessDesc *grants, size_t count) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  uint64_t devices = 0;
  for (size_t i = 0; i < count; i++) {
    if (grants[i].flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) return CUDA_ERROR_NOT_SUPPORTED;
    if (grants[i].location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
      TRY(grant_to_host(device, pointer, size, (int)grants[i].location.type));
      continue;
    }
    TRY(check_device(__func__, grants[i].location.id));
    devices |= 1ULL << grants[i].location.id;
  }
  return devices ? result_of(driver->set_access(driver, device, pointer, size, devices)) : CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *user, CUdeviceptr pointer) {
  IN_CONTEXT();
  mp_fake_place place = mp_fake_locate(gpu, pointer);
  bool is_device = user->type == CU_MEM_LOCATION_TYPE_DEVICE;
  if (!place.size || place.plain || !(is_device || has_host_location(driver_version(), (int)user->type)))
    return CUDA_ERROR_INVALID_VALUE;
  if (is_device) TRY(check_device(__func__, user->id));
  bool may = is_device ? mp_fake_can_access(gpu, user->id, pointer, 1) : place.host_access;
  *flags = may ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size) {
  IN_CONTEXT();
  UNDER_CALLERS_RULES();
  TRY(check_paging(__func__));
  return result_of(driver->unmap(driver, device, pointer, size));
}

/* ---- Sharing pages ---- */

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
  IN_CONTEXT();
  *handle = mp_fake_retain_page(gpu, (uintptr_t)address);
  return *handle ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
  IN_CONTEXT();
  if (flags || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_INVALID_VALUE;
  TRY(result_of(mp_fake_export_page(gpu, handle, out)));
  return *(int *)out < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

/* `file` is the descriptor itself, and not its address. The caller still has to close it. */
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *file,
                                        CUmemAllocationHandleType type) {
  IN_CONTEXT();
  if (!can_map || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
  *handle = (uintptr_t)file > INT32_MAX ? 0 : mp_fake_import_page(gpu, device, (int)(uintptr_t)file);
  return *handle ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
