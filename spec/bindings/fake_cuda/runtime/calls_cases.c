/* What the runtime adds to the driver. */
#include "spec/bindings/fake_cuda/job.h"

CASE("the properties are where the header has them, and fill no more than the struct") {
  setenv("MOONPOOL_FAKE_BYTES", "3000000000", 1);
  struct cudaDeviceProp two[2];
  memset(two, 1, sizeof two);
  OK(cudaGetDeviceProperties(two, 1));
  EXPECT(two->totalGlobalMem == 3000000000 && two->major == 8 && two->multiProcessorCount == 108 && two->pciBusID == 1);
  EXPECT(two->l2CacheSize == 40 << 20 && two->regsPerMultiprocessor == 65536 && two->maxBlocksPerMultiProcessor == 32);
  EXPECT(((char *)&two[1])[-1] == 0 && two[1].name[0] == 1);
  EXPECT(cudaGetDeviceProperties(two, 2) == cudaErrorInvalidDevice && cudaGetLastError() == cudaErrorInvalidDevice);
  OK(cudaGetLastError());
}

CASE("cudaFree waits for work on its memory, and the driver's free by symbol does not") {
  setenv("MOONPOOL_FAKE_LAG", NEVER, 1);
  void *first = plain(MIB), *second = plain(MIB);
  OK(cudaMemsetAsync(first, 0, MIB, NULL));
  OK(cudaFree(first));
  expect_violation(NULL);
  OK(cudaMemsetAsync(second, 0, MIB, NULL));
  OK(cuMemFree((CUdeviceptr)second));
  expect_violation("has work on it");
}
