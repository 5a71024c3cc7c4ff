/* Modules and kernels, in the driver and the runtime. No code runs, and a launch is only work on its stream. */
#include "state.h"
#include "unimplemented.h"

enum { KERNEL_REGISTERS = 32, BLOCKS_AT_ONCE = 2 };

static void *dummy_handle;

/* A handle is only a number. A module's is new at each load, and a kernel's comes from that and its name. */
static CUresult load_module(const char *function, CUmodule *module) {
  static atomic_uintptr_t modules;
  *module = (CUmodule)++modules;
  return check_call(function);
}

static CUfunction kernel_of(CUmodule module, const char *name) {
  uint64_t hash = (uintptr_t)module << 32;
  do hash = (hash ^ (unsigned char)*name) * 0x100000001b3ULL; /* FNV's prime */
  while (*name++);
  return (CUfunction)(uintptr_t)(hash | 1);
}

CUresult launch_kernel(CUstream stream, const void *kernel) {
  TRY(load_code(stream_device(stream), kernel));
  return run_kernel(stream);
}

CUresult run_kernel(CUstream stream) {
  stream_state *state = state_of(stream);
  if (state && state->capture) return capture_work(state, (operation){KERNEL});
  copy_cache_clear();
  if (work_is_async) mp_fake_launch(gpu, stream_device(stream), (uintptr_t)stream, 0, 0);
  return CUDA_SUCCESS;
}

/* ---- The driver ---- */

CUresult cuModuleLoad(CUmodule *module, const char *path) { return load_module(__func__, module); }

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return load_module(__func__, module); }

EXPORT(cuModuleLoadDataEx, CUmodule *module) { return load_module("cuModuleLoadDataEx", module); }

CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
  if (!name) return CUDA_ERROR_INVALID_VALUE;
  *kernel = kernel_of(module, name);
  return check_call(__func__);
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) {
  return check_call(__func__);
}

CUresult cuFuncSetCacheConfig(CUfunction kernel, CUfunc_cache preference) { return check_call(__func__); }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
  static const int values[CU_FUNC_ATTRIBUTE_MAX] = {[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = MOST_THREADS,
                                                    [CU_FUNC_ATTRIBUTE_NUM_REGS] = KERNEL_REGISTERS,
                                                    [CU_FUNC_ATTRIBUTE_PTX_VERSION] = CAPABILITY,
                                                    [CU_FUNC_ATTRIBUTE_BINARY_VERSION] = CAPABILITY,
                                                    [CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = SHARED_BYTES};
  *value = (size_t)attribute < MP_COUNT(values) ? values[attribute] : 0;
  return check_call(__func__);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction kernel, int threads, size_t shared) {
  *blocks = BLOCKS_AT_ONCE;
  return check_call(__func__);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
  IN_CONTEXT();
  return launch_kernel(stream, kernel);
}

CUresult cuLaunchCooperativeKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                                   CUstream stream, void **arguments) {
  IN_CONTEXT();
  return launch_kernel(stream, kernel);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction kernel, void **arguments, void **extra) {
  IN_CONTEXT();
  return launch_kernel(launch->hStream, kernel);
}

/* ---- The runtime, with the calls that nvcc writes ---- */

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

/* This runs while a library with kernels is loaded, before any of its calls. */
EXPORT_AS(void **, __cudaRegisterFatBinary, void) {
  patch_unimplemented_imports();
  return &dummy_handle;
}

EXPORT_AS(void, __cudaRegisterFatBinaryEnd, void) {}
EXPORT_AS(void, __cudaUnregisterFatBinary, void) {}
EXPORT_AS(void, __cudaRegisterFunction, void) {}
EXPORT_AS(void, __cudaRegisterVar, void) {}
EXPORT_AS(void, __cudaRegisterManagedVar, void) {}
EXPORT_AS(char, __cudaInitModule, void) { return 1; }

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

EXPORT(cudaFuncGetAttributes, kernel_attributes *attributes) {
  *attributes = (kernel_attributes){.threads = MOST_THREADS,
                                    .registers = KERNEL_REGISTERS,
                                    .ptx_version = CAPABILITY,
                                    .binary_version = CAPABILITY,
                                    .dynamic_shared = SHARED_BYTES};
  return set_last_error(ensure_context());
}

EXPORT(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int *blocks) {
  *blocks = BLOCKS_AT_ONCE;
  return set_last_error(ensure_context());
}

EXPORT(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int *blocks) {
  return export_cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks);
}
