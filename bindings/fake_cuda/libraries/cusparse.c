/* cuSPARSE. An operation is one kernel. Where the entries of a result depend on those of the operands, it has as many
 * as it can have, unless the host knows. */
#include "bindings/fake_cuda/libraries/libraries.h"

enum { ALLOC_FAILED = 2, INVALID_VALUE = 3, EXECUTION_FAILED = 6 };
enum { INDEX_64 = 3 };

/* Sparse or dense. A vector has one column. */
typedef struct {
  int64_t rows, columns, entries;
  size_t index_bytes, value_bytes;
} matrix;

static int create_matrix(matrix **out, int64_t rows, int64_t columns, int64_t entries, int index, int type) {
  if (rows < 0 || columns < 0 || entries < 0) return INVALID_VALUE;
  if (!(*out = malloc(sizeof **out))) return ALLOC_FAILED;
  **out = (matrix){rows, columns, entries, index == INDEX_64 ? 8 : 4, data_type_bytes(type)};
  return 0;
}

EXPORT(cusparseCreateCsr, matrix **out, int64_t rows, int64_t columns, int64_t entries, SKIP_4, int index, SKIP,
       int type) {
  return create_matrix(out, rows, columns, entries, index, type);
}

EXPORT(cusparseCreateCoo, matrix **out, int64_t rows, int64_t columns, int64_t entries, SKIP, SKIP, SKIP, int index,
       SKIP, int type) {
  return create_matrix(out, rows, columns, entries, index, type);
}

EXPORT(cusparseCreateDnMat, matrix **out, int64_t rows, int64_t columns, SKIP, SKIP, int type) {
  return create_matrix(out, rows, columns, rows * columns, 0, type);
}

EXPORT(cusparseCreateDnVec, matrix **out, int64_t size, SKIP, int type) {
  return create_matrix(out, size, 1, size, 0, type);
}

EXPORT(cusparseSpMatGetSize, const matrix *sparse, int64_t *rows, int64_t *columns, int64_t *entries) {
  *rows = sparse->rows;
  *columns = sparse->columns;
  *entries = sparse->entries;
  return 0;
}

/* clang-format off */
OPENS(cusparseCreate) DESTROYS(cusparseDestroy) SETS(cusparseSetStream, stream) GETS(cusparseGetStream, stream)
SETS(cusparseSetPointerMode, pointer_mode) GETS(cusparseGetPointerMode, pointer_mode)
DESTROYS(cusparseDestroySpMat) DESTROYS(cusparseDestroyDnMat) DESTROYS(cusparseDestroyDnVec)
ACCEPTS(cusparseCsrSetPointers) ACCEPTS(cusparseCsrSetStridedBatch) ACCEPTS(cusparseDnMatSetStridedBatch)
ACCEPTS(cusparseSpMatSetAttribute)
CREATES(cusparseCreateMatDescr) DESTROYS(cusparseDestroyMatDescr)
ACCEPTS(cusparseSetMatType) ACCEPTS(cusparseSetMatIndexBase)
ACCEPTS(cusparseSetMatFillMode) ACCEPTS(cusparseSetMatDiagType)

/* ---- Conversions ---- */

LAUNCHES(cusparseXcoo2csr) LAUNCHES(cusparseXcsr2coo) LAUNCHES(cusparseCreateIdentityPermutation)
LAUNCHES(cusparseXcoosortByRow) LAUNCHES(cusparseXcoosortByColumn) LAUNCHES(cusparseXcsrsort)

/* What the cuSPARSE of CUDA 13 answers, less a few KiB. */
#define SORTS(name, entry_bytes) \
  EXPORT(name, SKIP, SKIP, SKIP, int entries, SKIP, SKIP, size_t *size) { \
    *size = (size_t)entries * (entry_bytes); \
    return entries < 0 ? INVALID_VALUE : 0; \
  }
SORTS(cusparseXcoosort_bufferSizeExt, 16) SORTS(cusparseXcsrsort_bufferSizeExt, 20)

/* ---- Products with dense operands ---- */

LAUNCHES(cusparseSpMV) LAUNCHES(cusparseSpMM) LAUNCHES(cusparseSDDMM) LAUNCHES(cusparseSDDMM_preprocess)
    /* clang-format on */

    static int64_t rows_of(const matrix *operand, int transposed) {
  return transposed ? operand->columns : operand->rows;
}
static int64_t columns_of(const matrix *operand, int transposed) { return rows_of(operand, !transposed); }

static bool can_multiply(const matrix *a, int on_a, const matrix *b, int on_b, const matrix *product) {
  return columns_of(a, on_a) == rows_of(b, on_b) && product->rows == rows_of(a, on_a) &&
         product->columns == columns_of(b, on_b);
}

/* The entries are dealt out evenly, and the buffer says in which row each warp's share begins. */
static size_t partition_bytes(const matrix *sparse) { return ((size_t)sparse->entries / 32 + 1) * sparse->index_bytes; }

EXPORT(cusparseSpMV_bufferSize, SKIP, int on_a, SKIP, const matrix *a, const matrix *x, SKIP, const matrix *y, SKIP,
       SKIP, size_t *size) {
  *size = partition_bytes(a);
  return can_multiply(a, on_a, x, 0, y) ? 0 : INVALID_VALUE;
}

EXPORT(cusparseSpMM_bufferSize, SKIP, int on_a, int on_b, SKIP, const matrix *a, const matrix *b, SKIP, const matrix *c,
       SKIP, SKIP, size_t *size) {
  *size = partition_bytes(a);
  return can_multiply(a, on_a, b, on_b, c) ? 0 : INVALID_VALUE;
}

EXPORT(cusparseSDDMM_bufferSize, SKIP, int on_a, int on_b, SKIP, const matrix *a, const matrix *b, SKIP,
       const matrix *c, SKIP, SKIP, size_t *size) {
  *size = partition_bytes(c);
  return can_multiply(a, on_a, b, on_b, c) ? 0 : INVALID_VALUE;
}

/* ---- Sparse by sparse ---- */

/* clang-format off */
CREATES(cusparseSpGEMM_createDescr) DESTROYS(cusparseSpGEMM_destroyDescr) LAUNCHES(cusparseSpGEMM_copy)
/* clang-format on */

/* The first call of each phase asks for its size, and the second brings the buffer. */
#define PHASE                                                                                                      \
  const library_object *handle, int on_a, int on_b, SKIP, const matrix *a, const matrix *b, SKIP, matrix *c, SKIP, \
      SKIP, SKIP, size_t *size, void *buffer

    /* Each entry of A meets those in a row of B, whose rows are taken to be equally full. */
    static size_t count_products(const matrix *a, const matrix *b) {
  return b->rows ? (size_t)a->entries * (size_t)((b->entries + b->rows - 1) / b->rows) : 0;
}

EXPORT(cusparseSpGEMM_workEstimation, PHASE) {
  if (!can_multiply(a, on_a, b, on_b, c)) return INVALID_VALUE;
  if (buffer) return LAUNCH_ON(handle->stream);
  *size = (size_t)(a->entries + a->rows + 1) * a->index_bytes;
  return 0;
}

/* The default algorithm keeps every product, with its row and its column, until it has summed them. */
EXPORT(cusparseSpGEMM_compute, PHASE) {
  if (!buffer) {
    *size = (count_products(a, b) + 1) * (2 * c->index_bytes + c->value_bytes);
    return 0;
  }
  c->entries = product_entries();
  if (c->entries < 0) c->entries = (int64_t)mp_min(count_products(a, b), (size_t)c->rows * (size_t)c->columns);
  return LAUNCH_ON(handle->stream);
}

EXPORT(cusparseXcsrgeam2Nnz, const library_object *handle, int rows, int columns, SKIP, int in_a, SKIP, SKIP, SKIP,
       int in_b, SKIP_4, uintptr_t total) {
  if (rows < 0 || columns < 0 || in_a < 0 || in_b < 0) return INVALID_VALUE;
  if (LAUNCH_ON(handle->stream)) return EXECUTION_FAILED;
  int entries = (int)mp_min(mp_min((size_t)in_a + (size_t)in_b, (size_t)rows * (size_t)columns), INT32_MAX);
  store_bytes(total, &entries, sizeof entries, FAKE_CUDA_BYTES, FAKE_CUDA_KERNEL);
  return 0;
}

/* ---- Triangular solves. The analysis keeps the matrix by levels, and the right-hand sides. ---- */

static size_t analysis_bytes(const matrix *a, const matrix *sides) {
  return (size_t)(a->entries + a->rows) * (a->index_bytes + a->value_bytes) + (size_t)sides->entries * a->value_bytes;
}

EXPORT(cusparseSpSV_bufferSize, SKIP, SKIP, SKIP, const matrix *a, const matrix *x, SKIP_4, size_t *size) {
  *size = analysis_bytes(a, x);
  return a->rows == a->columns ? 0 : INVALID_VALUE;
}

EXPORT(cusparseSpSM_bufferSize, SKIP_4, const matrix *a, const matrix *b, SKIP_4, size_t *size) {
  *size = analysis_bytes(a, b);
  return a->rows == a->columns ? 0 : INVALID_VALUE;
}

/* clang-format off */
CREATES(cusparseSpSV_createDescr) DESTROYS(cusparseSpSV_destroyDescr)
LAUNCHES(cusparseSpSV_analysis) LAUNCHES(cusparseSpSV_solve)
CREATES(cusparseSpSM_createDescr) DESTROYS(cusparseSpSM_destroyDescr)
LAUNCHES(cusparseSpSM_analysis) LAUNCHES(cusparseSpSM_solve)

/* ---- The older interface, for sums and for blocks. Its buffers are an index for each row and each entry. ---- */

CREATES(cusparseCreateBsrsv2Info) DESTROYS(cusparseDestroyBsrsv2Info)
CREATES(cusparseCreateBsrsm2Info) DESTROYS(cusparseDestroyBsrsm2Info)

#define FINDS_NO_ZERO(name) \
  EXPORT(name, SKIP, SKIP, uintptr_t position) { \
    store_bytes(position, &(int){-1}, sizeof(int), FAKE_CUDA_BYTES, FAKE_CUDA_KERNEL); \
    return 0; \
  }
FINDS_NO_ZERO(cusparseXbsrsv2_zeroPivot) FINDS_NO_ZERO(cusparseXbsrsm2_zeroPivot)

#define INDEXES(name, ...) \
  EXPORT(name, __VA_ARGS__) { \
    *size = (__typeof__(*size))(((size_t)rows + (size_t)entries) * sizeof(int)); \
    return rows < 0 || entries < 0 ? INVALID_VALUE : 0; \
  }
#define ROUTINES(T) \
  LAUNCHES(cusparse##T##csrgeam2) LAUNCHES(cusparse##T##bsrmm) LAUNCHES(cusparse##T##bsrmv) \
  LAUNCHES(cusparse##T##bsrsv2_analysis) LAUNCHES(cusparse##T##bsrsv2_solve) \
  LAUNCHES(cusparse##T##bsrsm2_analysis) LAUNCHES(cusparse##T##bsrsm2_solve) \
  INDEXES(cusparse##T##csrgeam2_bufferSizeExt, SKIP, int rows, SKIP, SKIP, SKIP, int entries, SKIP_4, SKIP_4, SKIP_4, \
          SKIP, size_t *size) \
  INDEXES(cusparse##T##bsrsv2_bufferSize, SKIP, SKIP, SKIP, int rows, int entries, SKIP_4, SKIP, SKIP, int *size) \
  INDEXES(cusparse##T##bsrsm2_bufferSize, SKIP_4, int rows, SKIP, int entries, SKIP_4, SKIP, SKIP, int *size)

ROUTINES(S) ROUTINES(D) ROUTINES(C) ROUTINES(Z)
    /* clang-format on */
