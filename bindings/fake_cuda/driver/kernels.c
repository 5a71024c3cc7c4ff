/* Modules and kernels. No code runs, and a launch is only work on its stream. */
#include "bindings/fake_cuda/driver/driver.h"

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

static _Thread_local uint64_t launches;

uint64_t fake_cuda_launches(void) { return launches; }

CUresult run_kernel(CUstream stream) {
  launches++;
  stream_state *state = state_of(stream);
  if (state && state->capture) return capture_work(state, (operation){KERNEL});
  if (work_is_async) mp_fake_launch(gpu, stream_device(stream), (uintptr_t)stream, 0, 0);
  return CUDA_SUCCESS;
}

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
  const int values[CU_FUNC_ATTRIBUTE_MAX] = {[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = MOST_THREADS,
                                             [CU_FUNC_ATTRIBUTE_NUM_REGS] = KERNEL_REGISTERS,
                                             [CU_FUNC_ATTRIBUTE_PTX_VERSION] = this_card()->capability,
                                             [CU_FUNC_ATTRIBUTE_BINARY_VERSION] = this_card()->capability,
                                             [CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = SHARED_BYTES};
  *value = (size_t)attribute < MP_COUNT(values) ? values[attribute] : 0;
  return check_call(__func__);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction kernel, int threads, size_t shared) {
  *blocks = BLOCKS_AT_ONCE;
  return check_call(__func__);
}

/* Triton and CUTLASS ask before they launch clusters of blocks. */
CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction kernel, const CUlaunchConfig *launch) {
  unsigned blocks = 1;
  for (unsigned i = 0; i < launch->numAttrs; i++) {
    const CUlaunchAttributeValue *value = &launch->attrs[i].value;
    if (launch->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      blocks = value->clusterDim.x * value->clusterDim.y * value->clusterDim.z;
  }
  if (!blocks) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  *clusters = (int)((unsigned)this_card()->processors / blocks);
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
