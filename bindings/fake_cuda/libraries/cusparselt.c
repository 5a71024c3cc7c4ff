/* cuSPARSELt, for weights that keep two of every four elements. Its descriptors are opaque structs of the caller's. */
#include <string.h>

#include "bindings/fake_cuda/libraries/libraries.h"

enum { INVALID_VALUE = 3, EXECUTION_FAILED = 6 };

typedef struct {
  size_t elements, element_bytes;
} matrix;

EXPORT(cusparseLtStructuredDescriptorInit, SKIP, matrix *out, int64_t rows, int64_t columns, SKIP, SKIP, int type) {
  *out = (matrix){(size_t)(rows * columns), data_type_bytes(type)};
  return rows < 1 || columns < 1 ? INVALID_VALUE : 0;
}

/* Half of the elements, and two bits for the place of each. */
EXPORT(cusparseLtSpMMACompressedSize2, SKIP, const matrix *sparse, size_t *compressed, size_t *buffer) {
  *compressed = sparse->elements / 2 * sparse->element_bytes + sparse->elements / 8;
  *buffer = 0;
  return 0;
}

/* There is one algorithm, and each of its settings is 0. */
EXPORT(cusparseLtMatmulAlgGetAttribute, SKIP, SKIP, SKIP, void *value, size_t size) {
  memset(value, 0, size);
  return 0;
}

EXPORT(cusparseLtSpMMACompress2, SKIP_4, SKIP, SKIP, SKIP, CUstream stream) { return LAUNCH_ON(stream); }

EXPORT(cusparseLtMatmul, SKIP_4, SKIP_4, SKIP, const CUstream *streams, int count) {
  return LAUNCH_ON(count ? *streams : NULL);
}

EXPORT(cusparseLtMatmulSearch, SKIP_4, SKIP_4, SKIP, const CUstream *streams, int count) {
  return LAUNCH_ON(count ? *streams : NULL);
}

/* clang-format off */
ACCEPTS(cusparseLtInit) ACCEPTS(cusparseLtDestroy) ACCEPTS(cusparseLtDenseDescriptorInit)
ACCEPTS(cusparseLtMatDescriptorDestroy) ACCEPTS(cusparseLtMatmulDescriptorInit)
ACCEPTS(cusparseLtMatmulDescSetAttribute)
ACCEPTS(cusparseLtMatmulAlgSelectionInit) ACCEPTS(cusparseLtMatmulAlgSetAttribute)
ACCEPTS(cusparseLtMatmulPlanInit) ACCEPTS(cusparseLtMatmulPlanDestroy)
NEEDS_NO_ROOM(cusparseLtMatmulGetWorkspace, SKIP, SKIP)
    /* clang-format on */
