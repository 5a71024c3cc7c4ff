/* The fake GPU as a job meets it, through the prototypes of the toolkit's own runtime header. */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#include "bindings/fake_cuda/fake_cuda.h"
#include "spec/support/harness.h"

#define NEVER "1000000000000"

static inline void *plain(size_t size) {
  void *block;
  OK(cudaMalloc(&block, size));
  return block;
}

static inline void *try_malloc(void *unused) { return (void *)(uintptr_t)cudaMalloc(&unused, 1); }

static inline void map_new_page(int device, CUdeviceptr address) {
  CUmemAllocationProp page = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                              .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                              .location = {CU_MEM_LOCATION_TYPE_DEVICE, device},
                              .allocFlags.gpuDirectRDMACapable = 1};
  CUmemGenericAllocationHandle handle;
  OK(cuMemCreate(&handle, 2 * MIB, &page, 0));
  OK(cuMemMap(address, 2 * MIB, 0, handle, 0));
  OK(cuMemSetAccess(address, 2 * MIB, &(CUmemAccessDesc){page.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
}

/* One page that only its own device may use. */
static inline char *mapped(int device) {
  CUdeviceptr address;
  OK(cudaSetDevice(device));
  OK(cuMemAddressReserve(&address, 2 * MIB, 0, 0, 0));
  map_new_page(device, address);
  return (char *)address;
}

static inline cudaStream_t new_stream(void) {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

static inline cudaEvent_t recorded_on(cudaStream_t stream) {
  cudaEvent_t event;
  OK(cudaEventCreate(&event));
  OK(cudaEventRecord(event, stream));
  return event;
}

static inline void launch(cudaStream_t stream) {
  OK(cudaLaunchKernel(NULL, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream));
}

static inline char byte_at(const void *address) {
  char byte = -1;
  OK(cudaMemcpy(&byte, address, 1, cudaMemcpyDeviceToHost));
  return byte;
}

/* With NULL, that there was none. */
static inline void expect_violation(const char *words) {
  char first[256];
  size_t count = fake_cuda_violations(first, sizeof first);
  if (words ? !strstr(first, words) : count != 0) fail_case(__FILE__, __LINE__, count ? first : words);
}
