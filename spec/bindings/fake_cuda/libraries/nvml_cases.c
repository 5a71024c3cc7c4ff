/* NVML. The other libraries and NCCL need a job, and so are tested under PyTorch. */
#include <dlfcn.h>

#include "spec/bindings/fake_cuda/job.h"

CASE("CUDA_VISIBLE_DEVICES hides devices, and NVML, by its own name, still counts all") {
  setenv("CUDA_VISIBLE_DEVICES", "1,7,0", 1);
  int count, (*count_installed)(int *) = dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), "nvmlDeviceGetCount_v2");
  EXPECT(!cudaGetDeviceCount(&count) && count == 1);
  EXPECT(count_installed && !count_installed(&count) && count == 2);
}

CASE("two devices can read each other's memory, and have no NVLink") {
  enum { READ = 0, NVLINK = 2, STATUS_NOT_SUPPORTED = 5, INVALID_ARGUMENT = 2 };
  void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW), *cards[2];
  int (*card_at)(unsigned, void **) = dlsym(library, "nvmlDeviceGetHandleByIndex_v2");
  int status, (*ask)(void *, void *, int, int *) = dlsym(library, "nvmlDeviceGetP2PStatus");
  EXPECT(card_at && !card_at(0, &cards[0]) && !card_at(1, &cards[1]));
  EXPECT(ask && !ask(cards[0], cards[1], READ, &status) && status == 0);
  EXPECT(!ask(cards[0], cards[1], NVLINK, &status) && status == STATUS_NOT_SUPPORTED);
  EXPECT(ask(cards[0], NULL, READ, &status) == INVALID_ARGUMENT);
}
