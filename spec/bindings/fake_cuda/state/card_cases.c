/* What a card's name sets. The limits of an SM are those of the CUDA programming guide. */
#include "spec/bindings/fake_cuda/job.h"

int nvmlDeviceGetName(uintptr_t handle, char *name, unsigned room);
int nvmlDeviceGetCudaComputeCapability(uintptr_t handle, int *major, int *minor);

static struct cudaDeviceProp properties_of(const char *card) {
  struct cudaDeviceProp properties;
  setenv("MOONPOOL_FAKE_CARD", card, 1);
  OK(cudaGetDeviceProperties(&properties, 0));
  return properties;
}

CASE("a T4 is a T4 to NVML before CUDA starts, and to the runtime, the driver and its kernels") {
  char name[32];
  int major, minor, value;
  setenv("MOONPOOL_FAKE_CARD", "t4", 1);
  unsetenv("MOONPOOL_FAKE_BYTES");
  EXPECT(!nvmlDeviceGetName(1, name, sizeof name) && !strcmp(name, "Tesla T4"));
  EXPECT(!nvmlDeviceGetCudaComputeCapability(1, &major, &minor) && major == 7 && minor == 5);
  struct cudaDeviceProp card = properties_of("t4");
  EXPECT(!strcmp(card.name, "Tesla T4") && card.major == 7 && card.minor == 5 && card.multiProcessorCount == 40);
  EXPECT(card.totalGlobalMem == (size_t)(14.56 * 1024) * MIB && card.maxThreadsPerMultiProcessor == 1024);
  EXPECT(card.sharedMemPerBlockOptin == 64 << 10 && card.sharedMemPerMultiprocessor == 64 << 10);
  EXPECT(!cuDeviceGetName(name, sizeof name, 0) && !strcmp(name, "Tesla T4"));
  EXPECT(!cuFuncGetAttribute(&value, CU_FUNC_ATTRIBUTE_BINARY_VERSION, NULL) && value == 75);
  struct cudaFuncAttributes kernel;
  EXPECT(!cudaFuncGetAttributes(&kernel, NULL) && kernel.binaryVersion == 75);
}

CASE("an H100 of another size is still an H100") {
  setenv("MOONPOOL_FAKE_BYTES", "1073741824", 1);
  struct cudaDeviceProp card = properties_of("H100");
  EXPECT(card.major == 9 && card.multiProcessorCount == 132 && card.totalGlobalMem == 1024 * MIB);
  EXPECT(card.sharedMemPerBlockOptin == 227 << 10 && card.sharedMemPerMultiprocessor == 228 << 10);
}

CASE("a card without a name is an A100, and all of it is free") {
  struct cudaDeviceProp card = properties_of("");
  size_t free_bytes, total_bytes;
  EXPECT(card.major == 8 && card.minor == 0 && card.multiProcessorCount == 108);
  EXPECT(!cudaMemGetInfo(&free_bytes, &total_bytes) && free_bytes == total_bytes);
}

static CUresult describe_tiles(cuuint64_t row_bytes) {
  CUtensorMap map;
  return cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, plain(MIB), (cuuint64_t[]){64, 64}, &row_bytes,
                                (cuuint32_t[]){16, 16}, (cuuint32_t[]){1, 1}, 0, 0, 0, 0);
}

CASE("an H100 has clusters, and tensor maps of rows that are aligned") {
  setenv("MOONPOOL_FAKE_CARD", "h100", 1);
  EXPECT(describe_tiles(64) == CUDA_SUCCESS && describe_tiles(72) == CUDA_ERROR_INVALID_VALUE);
  int clusters;
  cudaLaunchAttribute pairs = {.id = cudaLaunchAttributeClusterDimension, .val.clusterDim = {2, 1, 1}};
  OK(cudaOccupancyMaxActiveClusters(&clusters, NULL, &(cudaLaunchConfig_t){.attrs = &pairs, .numAttrs = 1}));
  EXPECT(clusters == 132 / 2);
}

CASE("an A100 has no tensor maps") { EXPECT(describe_tiles(64) == CUDA_ERROR_NOT_SUPPORTED); }
