/* The runtime's allocation in a stream's order. */
#include "bindings/fake_cuda/runtime/runtime.h"

/* clang-format off */
CALL(cudaMallocAsync, (CUdeviceptr *out, size_t size, CUstream stream), cuMemAllocAsync(out, size, stream))
CALL(cudaFreeAsync, (CUdeviceptr pointer, CUstream stream), cuMemFreeAsync(pointer, stream))
/* clang-format on */
