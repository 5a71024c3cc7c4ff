/* The host memory that CUDA knows. It is ordinary memory, and an entry that says whether it is pinned or managed. */
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "bindings/fake_cuda/driver/driver.h"

typedef struct {
  uintptr_t address;
  size_t size;
  host_memory kind;
  int device;
} region;

static void *regions; /* a tsearch tree, in which regions that overlap are equal */

static int compare(const void *left, const void *right) {
  const region *a = left, *b = right;
  return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

host_memory host_memory_at(uintptr_t address, size_t size) {
  LISTS_LOCKED();
  region **found = tfind(&(region){address, 1}, &regions, compare);
  return found && size <= (*found)->address + (*found)->size - address ? (*found)->kind : PAGEABLE;
}

int host_memory_device(uintptr_t address) {
  LISTS_LOCKED();
  region **found = tfind(&(region){address, 1}, &regions, compare);
  return found ? (*found)->device : 0;
}

bool is_pinned(uintptr_t address) {
  host_memory kind = host_memory_at(address, 1);
  return kind == PINNED || kind == REGISTERED;
}

bool discard_pinned(uintptr_t address, size_t size) {
  LISTS_LOCKED();
  region **found = tfind(&(region){address, 1}, &regions, compare);
  return found && (*found)->kind == PINNED && (*found)->address == address && (*found)->size == size &&
         !madvise((void *)address, size, MADV_DONTNEED);
}

static CUresult add(region wanted) {
  wanted.device = current_device();
  LISTS_LOCKED();
  if (tfind(&wanted, &regions, compare)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  region *made = malloc(sizeof *made);
  if (made) *made = wanted;
  if (made && tsearch(made, &regions, compare)) return CUDA_SUCCESS;
  free(made);
  return CUDA_ERROR_OUT_OF_MEMORY;
}

/* Returns the size of the region that began at `address`, or 0. */
static size_t take(void *address, host_memory kind) {
  LISTS_LOCKED();
  region **found = tfind(&(region){(uintptr_t)address, 1}, &regions, compare), *old = found ? *found : NULL;
  if (!old || old->address != (uintptr_t)address || old->kind != kind) return 0;
  size_t size = old->size;
  tdelete(old, &regions, compare);
  free(old);
  return size;
}

CUresult allocate_on_host(void **out, size_t size, host_memory kind) {
  void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (bytes == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult result = add((region){(uintptr_t)bytes, size, kind});
  if (result) {
    munmap(bytes, size);
  } else {
    *out = bytes;
  }
  return result;
}

CUresult free_on_host(void *address, host_memory kind) {
  size_t size = take(address, kind);
  return size && !munmap(address, size) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostAlloc(void **out, size_t size, unsigned flags) {
  IN_CONTEXT();
  TRY(check_unsafe_call(__func__));
  *out = NULL;
  return size ? allocate_on_host(out, size, PINNED) : CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **out, size_t size) { return cuMemHostAlloc(out, size, 0); }

CUresult cuMemFreeHost(void *address) {
  IN_CONTEXT();
  return address ? free_on_host(address, PINNED) : CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
  IN_CONTEXT();
  return address && size ? add((region){(uintptr_t)address, size, REGISTERED}) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostUnregister(void *address) {
  IN_CONTEXT();
  return take(address, REGISTERED) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *out, void *address, unsigned flags) {
  IN_CONTEXT();
  *out = (uintptr_t)address;
  return is_pinned(*out) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
