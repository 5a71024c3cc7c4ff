/* The memory that kernels take as they load. */
#include "spec/bindings/fake_cuda/job.h"

static cudaError_t launch_one(const void *kernel) {
  return cudaLaunchKernel(kernel, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, NULL);
}

static size_t free_bytes(void) {
  size_t bytes, total;
  OK(cudaMemGetInfo(&bytes, &total));
  return bytes;
}

CASE("a kernel takes memory at its first launch on each device, and on a full one that launch fails") {
  static const char kernels[2];
  setenv("MOONPOOL_FAKE_KERNEL_BYTES", "2097152", 1);
  size_t at_first = free_bytes();
  for (int times = 0; times < 2; times++) OK(launch_one(&kernels[0]));
  EXPECT(free_bytes() == at_first - 2 * MIB);
  void *rest = plain(free_bytes());
  OK(launch_one(&kernels[0]));
  EXPECT(launch_one(&kernels[1]) == cudaErrorMemoryAllocation);
  OK(cudaFree(rest));
  OK(launch_one(&kernels[1]));
  OK(cudaSetDevice(1));
  OK(launch_one(&kernels[0]));
  EXPECT(free_bytes() == at_first - 2 * MIB);
}

CASE("the kernels of modules are told apart by module and name") {
  setenv("MOONPOOL_FAKE_KERNEL_BYTES", "1000", 1);
  size_t at_first = free_bytes();
  for (int modules = 0; modules < 2; modules++) {
    CUmodule module;
    CUfunction kernel;
    OK(cuModuleLoadData(&module, ""));
    for (int launches = 0; launches < 3; launches++) {
      OK(cuModuleGetFunction(&kernel, module, launches == 1 ? "add" : "mul"));
      OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    }
  }
  EXPECT(free_bytes() == at_first - 4000);
}
