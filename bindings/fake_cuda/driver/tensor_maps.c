/* The descriptors through which kernels copy tiles, from capability 9.0 on. No kernel reads one, so they are checked
 * against the bounds in cuda.h and left empty. */
#include <string.h>

#include "bindings/fake_cuda/driver/driver.h"

enum { MAP_ALIGNMENT = 64, TENSOR_ALIGNMENT = 16, MOST_DIMENSIONS = 5, LARGEST_BOX = 256, LARGEST_STEP = 8 };

static bool is_place(const CUtensorMap *map, const void *address) {
  return map && (uintptr_t)map % MAP_ALIGNMENT == 0 && (uintptr_t)address % TENSOR_ALIGNMENT == 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  TRY(check_call(__func__));
  if (this_card()->capability < 90) return CUDA_ERROR_NOT_SUPPORTED;
  if (!is_place(map, address) || !rank || rank > MOST_DIMENSIONS) return CUDA_ERROR_INVALID_VALUE;
  for (cuuint32_t i = 0; i < rank; i++) {
    if (!sizes[i] || sizes[i] > 1ULL << 32 || !box[i] || box[i] > LARGEST_BOX || !steps[i] || steps[i] > LARGEST_STEP)
      return CUDA_ERROR_INVALID_VALUE;
    if (i && (strides[i - 1] % TENSOR_ALIGNMENT || strides[i - 1] >= 1ULL << 40)) return CUDA_ERROR_INVALID_VALUE;
  }
  memset(map, 0, sizeof *map);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address) {
  TRY(check_call(__func__));
  return is_place(map, address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
