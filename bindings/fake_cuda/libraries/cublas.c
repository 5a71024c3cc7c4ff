/* cuBLAS and cuBLASLt: a product is a kernel on the handle's stream. Their workspaces are the caller's. */
#include "bindings/fake_cuda/libraries/libraries.h"

enum { ALLOC_FAILED = 3, EXECUTION_FAILED = 13 };

/* clang-format off */
OPENS(cublasCreate_v2) DESTROYS(cublasDestroy_v2)
SETS(cublasSetStream_v2, stream) GETS(cublasGetStream_v2, stream)
SETS(cublasSetMathMode, math_mode) GETS(cublasGetMathMode, math_mode)
SETS(cublasSetPointerMode_v2, pointer_mode) GETS(cublasGetPointerMode_v2, pointer_mode)
ACCEPTS(cublasSetWorkspace_v2) ACCEPTS(cublasSetSmCountTarget)

#define IN_EACH_TYPE(name) \
  LAUNCHES(cublasS##name) LAUNCHES(cublasD##name) LAUNCHES(cublasC##name) LAUNCHES(cublasZ##name)

IN_EACH_TYPE(gemm_v2) IN_EACH_TYPE(gemmBatched) IN_EACH_TYPE(gemmStridedBatched) IN_EACH_TYPE(gemv_v2)
IN_EACH_TYPE(trsm_v2) IN_EACH_TYPE(trsmBatched)
LAUNCHES(cublasGemmEx) LAUNCHES(cublasGemmBatchedEx) LAUNCHES(cublasGemmStridedBatchedEx) LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSdot_v2) LAUNCHES(cublasDdot_v2) LAUNCHES(cublasDotEx)
LAUNCHES(cublasCdotu_v2) LAUNCHES(cublasCdotc_v2) LAUNCHES(cublasZdotu_v2) LAUNCHES(cublasZdotc_v2)

OPENS(cublasLtCreate) DESTROYS(cublasLtDestroy)
CREATES(cublasLtMatmulDescCreate) DESTROYS(cublasLtMatmulDescDestroy) ACCEPTS(cublasLtMatmulDescSetAttribute)
CREATES(cublasLtMatrixLayoutCreate) DESTROYS(cublasLtMatrixLayoutDestroy) ACCEPTS(cublasLtMatrixLayoutSetAttribute)
CREATES(cublasLtMatmulPreferenceCreate) DESTROYS(cublasLtMatmulPreferenceDestroy)
ACCEPTS(cublasLtMatmulPreferenceSetAttribute)

/* cublasLtMatmulHeuristicResult_t */
typedef struct { uint64_t algorithm[8]; size_t workspace_bytes; int status; float waves; int reserved[4]; } heuristic;
/* clang-format on */

EXPORT(cublasLtMatmulAlgoGetHeuristic, SKIP_4, SKIP, SKIP, SKIP, int room, heuristic *results, int *count) {
  *count = room > 0;
  if (*count) *results = (heuristic){.waves = 1};
  return 0;
}

EXPORT(cublasLtMatmul, SKIP_4, SKIP_4, SKIP_4, SKIP, SKIP, SKIP, CUstream stream) { return LAUNCH_ON(stream); }
