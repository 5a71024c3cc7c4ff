/* The memory that is held outside the allocator: contexts, and what other code takes from the driver. */
#include "bindings/fake_cuda/state/overhead.h"
#include "spec/bindings/fake_cuda/job.h"

int nvmlDeviceGetMemoryInfo(uintptr_t handle, uint64_t total_free_used[3]);

typedef struct {
  uint64_t bytes, bytes_at_peak, refusals;
} part;

static part part_of(int device, const char *wanted) {
  const char *name;
  part found;
  for (int at = 0; !fake_cuda_overhead(device, at, &name, &found.bytes, &found.bytes_at_peak, &found.refusals); at++) {
    if (!strcmp(name, wanted)) return found;
  }
  return (part){0};
}

static uint64_t used_by_nvml(int index) {
  uint64_t info[3];
  EXPECT(!nvmlDeviceGetMemoryInfo((uintptr_t)index + 1, info) && info[0] == info[1] + info[2]);
  return info[2];
}

CASE("a context is charged once, and only on a device that gets one") {
  size_t free_bytes, total_bytes;
  struct cudaDeviceProp properties;
  setenv("MOONPOOL_FAKE_CARD", "t4", 1);
  OK(cudaGetDeviceProperties(&properties, 0));
  for (int times = 0; times < 2; times++) OK(cudaSetDevice(1));
  launch(NULL);
  EXPECT(!cudaMemGetInfo(&free_bytes, &total_bytes) && total_bytes - free_bytes == 141 * MIB);
  EXPECT(used_by_nvml(0) == 0 && used_by_nvml(1) == 141 * MIB && part_of(1, "context").bytes == 141 * MIB);
}

CASE("NVML finds a context on the device that CUDA_VISIBLE_DEVICES names") {
  setenv("MOONPOOL_FAKE_CONTEXT_BYTES", "1000", 1);
  setenv("CUDA_VISIBLE_DEVICES", "1", 1);
  OK(cudaSetDevice(0));
  EXPECT(used_by_nvml(0) == 0 && used_by_nvml(1) == 1000);
}

CASE("a card that is too small for a context gets none") {
  CUcontext context;
  setenv("MOONPOOL_FAKE_CARD", "h100", 1);
  setenv("MOONPOOL_FAKE_BYTES", "104857600", 1);
  EXPECT(cudaSetDevice(0) == cudaErrorMemoryAllocation);
  EXPECT(cuDevicePrimaryCtxRetain(&context, 0) == CUDA_ERROR_OUT_OF_MEMORY && part_of(0, "context").refusals == 2);
}

CASE("memory from the driver counts under its caller's file until it is freed") {
  void *block = plain(6 * MIB), *refused;
  mapped(0);
  EXPECT(part_of(0, "fake_cuda_cases").bytes == 8 * MIB);
  OK(cudaFree(block));
  EXPECT(cudaMalloc(&refused, (size_t)1 << 44) == cudaErrorMemoryAllocation);
  part own = part_of(0, "fake_cuda_cases");
  EXPECT(own.bytes == 2 * MIB && own.bytes_at_peak == 8 * MIB && own.refusals == 1);
}

CASE("a page that is released while it is mapped counts until it is unmapped") {
  CUmemGenericAllocationHandle handle;
  char *page = mapped(0);
  OK(cuMemRetainAllocationHandle(&handle, page));
  for (int references = 0; references < 2; references++) OK(cuMemRelease(handle));
  EXPECT(part_of(0, "fake_cuda_cases").bytes == 2 * MIB);
  OK(cuMemUnmap((CUdeviceptr)page, 2 * MIB));
  EXPECT(part_of(0, "fake_cuda_cases").bytes == 0);
}

CASE("memory in a stream's order counts too, and its free waits for the stream") {
  setenv("MOONPOOL_FAKE_LAG", NEVER, 1);
  cudaStream_t stream = new_stream();
  void *block;
  OK(cudaMallocAsync(&block, 4 * MIB, stream));
  OK(cudaMemsetAsync(block, 0, 4 * MIB, stream));
  EXPECT(part_of(0, "fake_cuda_cases").bytes == 4 * MIB);
  EXPECT(cudaFreeAsync((char *)block + 512, stream) == cudaErrorInvalidValue);
  OK(cudaFreeAsync(block, stream));
  EXPECT(part_of(0, "fake_cuda_cases").bytes == 0);
  expect_violation(NULL);
}
