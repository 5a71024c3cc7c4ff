/* NVML. The other libraries and NCCL need a job, and so are tested under PyTorch. */
#include <dlfcn.h>

#include "spec/bindings/fake_cuda/job.h"

CASE("CUDA_VISIBLE_DEVICES hides devices, and NVML, by its own name, still counts all") {
  setenv("CUDA_VISIBLE_DEVICES", "1,7,0", 1);
  int count, (*count_installed)(int *) = dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), "nvmlDeviceGetCount_v2");
  EXPECT(!cudaGetDeviceCount(&count) && count == 1);
  EXPECT(count_installed && !count_installed(&count) && count == 2);
}
