/* cuBLAS and cuBLASLt: a routine is a kernel on the handle's stream. Their workspaces are the caller's. */
#include <string.h>

#include "bindings/fake_cuda/libraries/libraries.h"

enum { ALLOC_FAILED = 3, INVALID_VALUE = 7, MAPPING_ERROR = 11, EXECUTION_FAILED = 13 };

/* clang-format off */
OPENS(cublasCreate_v2) DESTROYS(cublasDestroy_v2)
SETS(cublasSetStream_v2, stream) GETS(cublasGetStream_v2, stream)
SETS(cublasSetMathMode, math_mode) GETS(cublasGetMathMode, math_mode)
SETS(cublasSetPointerMode_v2, pointer_mode) GETS(cublasGetPointerMode_v2, pointer_mode)
ACCEPTS(cublasSetWorkspace_v2) ACCEPTS(cublasSetSmCountTarget)

#define IN_REALS(X, name) X(cublasS##name) X(cublasD##name)
#define IN_COMPLEX(X, name) X(cublasC##name) X(cublasZ##name)
#define IN_EACH_TYPE(X, name) IN_REALS(X, name) IN_COMPLEX(X, name)
#define ROUTINE(name) IN_EACH_TYPE(LAUNCHES, name)
#define REAL_ROUTINE(name) IN_REALS(LAUNCHES, name)
#define COMPLEX_ROUTINE(name) IN_COMPLEX(LAUNCHES, name)

ROUTINE(gemm_v2) ROUTINE(gemmBatched) ROUTINE(gemmStridedBatched) ROUTINE(gemv_v2)
ROUTINE(trsm_v2) ROUTINE(trsmBatched) ROUTINE(getrfBatched) ROUTINE(getriBatched)
LAUNCHES(cublasGemmEx) LAUNCHES(cublasGemmBatchedEx) LAUNCHES(cublasGemmStridedBatchedEx) LAUNCHES(cublasSgemmEx)

/* MAGMA, which is a part of PyTorch, uses the rest of the BLAS. */
ROUTINE(axpy_v2) ROUTINE(copy_v2) ROUTINE(scal_v2) ROUTINE(swap_v2) ROUTINE(trmv_v2) ROUTINE(trsv_v2) ROUTINE(trmm_v2)
ROUTINE(symv_v2) ROUTINE(symm_v2) ROUTINE(syr_v2) ROUTINE(syr2_v2) ROUTINE(syrk_v2) ROUTINE(syr2k_v2) ROUTINE(geam)
REAL_ROUTINE(ger_v2) COMPLEX_ROUTINE(gerc_v2) COMPLEX_ROUTINE(geru_v2)
LAUNCHES(cublasCsscal_v2) LAUNCHES(cublasZdscal_v2)
COMPLEX_ROUTINE(hemv_v2) COMPLEX_ROUTINE(hemm_v2) COMPLEX_ROUTINE(her_v2) COMPLEX_ROUTINE(her2_v2)
COMPLEX_ROUTINE(herk_v2) COMPLEX_ROUTINE(her2k_v2)

/* A routine with a result, which the host reads at once if it is in the host's memory. */
#define GIVES(name, size, value, ...) \
  EXPORT(name, const library_object *handle, __VA_ARGS__, uintptr_t result) { \
    if (result && !on_device(result)) memcpy((void *)result, (int64_t[2]){value}, size); \
    return LAUNCH_ON(handle->stream); \
  }
#define DOT(name, size) GIVES(name, size, 0, SKIP_4, SKIP)
#define NORM(name, size) GIVES(name, size, 0, SKIP, SKIP, SKIP)
#define FINDS_FIRST(name) GIVES(name, sizeof(int), count > 0, int count, SKIP, SKIP)

DOT(cublasSdot_v2, 4) DOT(cublasDdot_v2, 8) DOT(cublasCdotu_v2, 8) DOT(cublasCdotc_v2, 8)
DOT(cublasZdotu_v2, 16) DOT(cublasZdotc_v2, 16) LAUNCHES(cublasDotEx)
NORM(cublasSnrm2_v2, 4) NORM(cublasDnrm2_v2, 8) NORM(cublasScnrm2_v2, 4) NORM(cublasDznrm2_v2, 8)
NORM(cublasSasum_v2, 4) NORM(cublasDasum_v2, 8) NORM(cublasScasum_v2, 4) NORM(cublasDzasum_v2, 8)
FINDS_FIRST(cublasIsamax_v2) FINDS_FIRST(cublasIdamax_v2) FINDS_FIRST(cublasIcamax_v2) FINDS_FIRST(cublasIzamax_v2)

/* Their result says which parameter was wrong. */
#define SOLVES_BY_LU(name) GIVES(name, sizeof(int), 0, SKIP_4, SKIP_4)
#define FACTORS_QR(name) GIVES(name, sizeof(int), 0, SKIP_4, SKIP)
#define SOLVES_LEAST_SQUARES(name) GIVES(name, sizeof(int), 0, SKIP_4, SKIP_4)
IN_EACH_TYPE(SOLVES_BY_LU, getrsBatched) IN_EACH_TYPE(FACTORS_QR, geqrfBatched)
IN_EACH_TYPE(SOLVES_LEAST_SQUARES, gelsBatched)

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

/* ---- Copies, of columns that are `from_step` and `to_step` elements apart ---- */

#define COLUMNS int element_bytes, uintptr_t from, int from_step, uintptr_t to, int to_step, CUstream stream

static int copy_columns(int rows, int columns, COLUMNS) {
  if (rows < 0 || columns < 0 || element_bytes < 1 || from_step < 1 || to_step < 1) return INVALID_VALUE;
  size_t unit = (size_t)element_bytes, size = (size_t)rows * unit, count = (size_t)columns;
  if (from_step == rows && to_step == rows && count) {
    size *= count;
    count = 1;
  }
  CUresult failure = ensure_context();
  for (size_t i = 0; i < count && !failure; i++)
    failure = AS_JOB(cuMemcpyAsync(to + i * (size_t)to_step * unit, from + i * (size_t)from_step * unit, size, stream));
  return failure ? MAPPING_ERROR : 0;
}

#define COPIES(direction)                                                                    \
  EXPORT(cublas##direction##MatrixAsync, int rows, int columns, COLUMNS) {                   \
    return copy_columns(rows, columns, element_bytes, from, from_step, to, to_step, stream); \
  }                                                                                          \
  EXPORT(cublas##direction##VectorAsync, int count, COLUMNS) {                               \
    return copy_columns(1, count, element_bytes, from, from_step, to, to_step, stream);      \
  }

/* clang-format off */
COPIES(Set) COPIES(Get)
    /* clang-format on */
