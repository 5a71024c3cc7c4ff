/* Launching kernels through the runtime, with the calls that nvcc writes. */
#include "bindings/fake_cuda/runtime/runtime.h"

typedef struct {
  unsigned x, y, z;
} dim3;

/* How cudaLaunchConfig_t begins. */
typedef struct {
  dim3 grid, block;
  size_t shared;
  CUstream stream;
} configuration;

/* How cudaFuncAttributes begins, in CUDA 12 and 13 alike. */
typedef struct {
  size_t shared, constant, local;
  int threads, registers, ptx_version, binary_version, cache_mode, dynamic_shared, carveout, clusters[6];
} kernel_attributes;

/* The arguments of one launch may launch kernels themselves. */
enum { MOST_NESTED = 8 };
static _Thread_local struct {
  configuration stack[MOST_NESTED];
  unsigned depth;
} pushed;

EXPORT(__cudaGetKernel, const void **kernel, const void *host_function) {
  *kernel = host_function;
  return 0;
}

EXPORT(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, CUstream stream) {
  pushed.stack[pushed.depth++ % MOST_NESTED] = (configuration){grid, block, shared, stream};
  return 0;
}

EXPORT(__cudaPopCallConfiguration, dim3 *grid, dim3 *block, size_t *shared, CUstream *stream) {
  const configuration *top = &pushed.stack[--pushed.depth % MOST_NESTED];
  *grid = top->grid;
  *block = top->block;
  *shared = top->shared;
  *stream = top->stream;
  return 0;
}

static int launch(CUstream stream, const void *kernel) {
  CUresult result = ensure_context();
  return set_last_error(result ? result : launch_kernel(stream, kernel));
}

#define LAUNCHER(name)                                                                                  \
  EXPORT(name, void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, CUstream stream) { \
    return launch(stream, kernel);                                                                      \
  }

LAUNCHER(cudaLaunchKernel)
LAUNCHER(cudaLaunchCooperativeKernel)
LAUNCHER(__cudaLaunchKernel)

EXPORT(cudaLaunchKernelExC, const configuration *given, const void *kernel) { return launch(given->stream, kernel); }

EXPORT(cudaFuncSetAttribute, void) { return set_last_error(ensure_context()); }

EXPORT(cudaFuncSetCacheConfig, void) { return set_last_error(ensure_context()); }

EXPORT(cudaFuncGetAttributes, kernel_attributes *attributes, const void *kernel) {
  kernel_build build = build_of(kernel);
  *attributes = (kernel_attributes){.threads = MOST_THREADS,
                                    .registers = KERNEL_REGISTERS,
                                    .ptx_version = build.ptx_version,
                                    .binary_version = build.binary_version,
                                    .dynamic_shared = SHARED_BYTES};
  return set_last_error(ensure_context());
}

EXPORT(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int *blocks) {
  *blocks = BLOCKS_AT_ONCE;
  return set_last_error(ensure_context());
}

/* cudaLaunchConfig_t has its attributes at the same offsets as CUlaunchConfig. */
CALL(cudaOccupancyMaxActiveClusters, (int *clusters, CUfunction kernel, const CUlaunchConfig *given),
     cuOccupancyMaxActiveClusters(clusters, kernel, given))

EXPORT(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int *blocks) {
  return export_cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks);
}
