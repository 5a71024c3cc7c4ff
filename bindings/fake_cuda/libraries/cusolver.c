/* cuSOLVER's dense routines. Each is one kernel. The workspaces have the leading terms of what the cuSOLVER of CUDA 13
 * answers; docs/fake-libraries.md says how closely. */
#include <limits.h>

#include "bindings/fake_cuda/libraries/libraries.h"

enum { ALLOC_FAILED = 2, INVALID_VALUE = 3, EXECUTION_FAILED = 6 };

/* ---- Workspaces, in elements, for a matrix of m rows and n columns ---- */

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t for_cholesky(int64_t n) { return n * n / 1024 + 32; }
static int64_t for_lu(int64_t m, int64_t n) { return larger(m, n) + smaller(m, n) + for_cholesky(smaller(m, n)); }
static int64_t for_ldl(int64_t n) { return 128 * larger(n, 192) + 64; }
static int64_t for_qr(int64_t n) { return 1024 * (larger(n, 256) + 512); }
static int64_t for_forming_q(int64_t m, int64_t n) { return smaller(n, 128) * m + 256 * n + 16640; }
static int64_t for_applying_q(int64_t m, int64_t n, int64_t k) { return m * n + k * k + 256 * (m + n + k) + 66816; }
static int64_t for_svd(int64_t m, int64_t n) { return 3 * m * n + (m > n ? 3 * n * n : 0) + 256 * m + 65536; }
static int64_t for_eigh(int64_t n) { return 4 * n * n + (n <= 256 ? 512 * n + 65536 : 128 * n + 32768); }
static int64_t for_jacobi_eigh(int64_t n) { return n * n + (n <= 1024 ? 38 : 5120) * n + 1024; }
static int64_t for_each_jacobi_eigh(int64_t n) { return n * n + 2 * n + (n + 31) / 32 * 1024 + 1; }

/* A matrix that is not square is factored first, and a wide one is transposed before that. */
static int64_t for_jacobi_svd(int64_t m, int64_t n) {
  if (m == n) return 2 * n * n + 70 * n + 1024;
  return for_applying_q(larger(m, n), smaller(m, n), smaller(m, n)) + (m < n ? m * n : 0);
}

/* The 32-bit interface counts elements in an int, and refuses a problem that needs more. */
static int give_elements(int64_t least_dimension, int64_t elements, int *out) {
  if (least_dimension < 0 || elements > INT_MAX) return INVALID_VALUE;
  *out = (int)elements;
  return 0;
}

static int give_bytes(int64_t least_dimension, int64_t elements, int type, size_t *on_device, size_t *on_host) {
  if (least_dimension < 0) return INVALID_VALUE;
  *on_device = (size_t)elements * data_type_bytes(type);
  *on_host = 0;
  return 0;
}

/* clang-format off */
OPENS(cusolverDnCreate) DESTROYS(cusolverDnDestroy) SETS(cusolverDnSetStream, stream) GETS(cusolverDnGetStream, stream)
CREATES(cusolverDnCreateParams) DESTROYS(cusolverDnDestroyParams)
CREATES(cusolverDnCreateSyevjInfo) DESTROYS(cusolverDnDestroySyevjInfo)
CREATES(cusolverDnCreateGesvdjInfo) DESTROYS(cusolverDnDestroyGesvdjInfo)
ACCEPTS(cusolverDnXgesvdjSetMaxSweeps) ACCEPTS(cusolverDnXgesvdjSetSortEig) ACCEPTS(cusolverDnXgesvdjSetTolerance)
ACCEPTS(cusolverDnXsyevjSetMaxSweeps) ACCEPTS(cusolverDnXsyevjSetSortEig) ACCEPTS(cusolverDnXsyevjSetTolerance)

/* A routine, and the query of its workspace with the parameters that follow the handle. */
#define ROUTINE(name, least_dimension, elements, ...) \
  LAUNCHES(cusolverDn##name) \
  EXPORT(cusolverDn##name##_bufferSize, SKIP, __VA_ARGS__) { return give_elements(least_dimension, elements, out); }

/* The routines of one type. Those for complex numbers are "unitary" and "Hermitian" in place of "orthogonal" and
 * "symmetric". The approximate SVD works in double precision, so it takes more elements of single. */
#define ROUTINES(T, or, sy, is_single) \
  LAUNCHES(cusolverDn##T##getrs) LAUNCHES(cusolverDn##T##potrs) \
  LAUNCHES(cusolverDn##T##potrfBatched) LAUNCHES(cusolverDn##T##potrsBatched) \
  ROUTINE(T##potrf, n, for_cholesky(n), SKIP, int n, SKIP, SKIP, int *out) \
  ROUTINE(T##getrf, smaller(m, n), for_lu(m, n), int m, int n, SKIP, SKIP, int *out) \
  ROUTINE(T##sytrf, n, for_ldl(n), int n, SKIP, SKIP, int *out) \
  ROUTINE(T##geqrf, smaller(m, n), for_qr(n), int m, int n, SKIP, SKIP, int *out) \
  ROUTINE(T##or##gqr, smaller(m - n, n), for_forming_q(m, n), int m, int n, SKIP_4, int *out) \
  ROUTINE(T##or##mqr, smaller(m, n), for_applying_q(m, n, k), SKIP, SKIP, int m, int n, int k, SKIP_4, SKIP, int *out) \
  ROUTINE(T##sy##evd, n, for_eigh(n), SKIP, SKIP, int n, SKIP, SKIP, SKIP, int *out) \
  ROUTINE(T##sy##evj, n, for_jacobi_eigh(n), SKIP, SKIP, int n, SKIP, SKIP, SKIP, int *out) \
  ROUTINE(T##sy##evjBatched, n, batch * for_each_jacobi_eigh(n) + 1028, \
          SKIP, SKIP, int n, SKIP, SKIP, SKIP, int *out, SKIP, int batch) \
  ROUTINE(T##gesvd, smaller(m, n), for_svd(m, n), int m, int n, int *out) \
  ROUTINE(T##gesvdj, smaller(m, n), for_jacobi_svd(m, n), \
          SKIP, SKIP, int m, int n, SKIP_4, SKIP, SKIP, SKIP, int *out) \
  ROUTINE(T##gesvdjBatched, 32 - larger(m, n), 992, SKIP, int m, int n, SKIP_4, SKIP, SKIP, SKIP, int *out) \
  ROUTINE(T##gesvdaStridedBatched, smaller(m - n, n), \
          (int64_t)batch * n * (is_single ? 4LL * m + 8LL * n : m + 5LL * n), \
          SKIP, SKIP, int m, int n, SKIP_4, SKIP_4, SKIP, SKIP, SKIP, int *out, int batch)

ROUTINES(S, or, sy, true) ROUTINES(D, or, sy, false) ROUTINES(C, un, he, true) ROUTINES(Z, un, he, false)

/* The 64-bit interface takes the type as a parameter, and counts bytes. */
#define SIZES size_t *on_device, size_t *on_host
#define ROUTINE_64(name, least_dimension, elements, ...) \
  LAUNCHES(cusolverDnX##name) \
  EXPORT(cusolverDnX##name##_bufferSize, SKIP, __VA_ARGS__) { \
    return give_bytes(least_dimension, elements, type, on_device, on_host); \
  }

LAUNCHES(cusolverDnXpotrs) LAUNCHES(cusolverDnXgetrs)
ROUTINE_64(potrf, n, for_cholesky(n), SKIP, SKIP, int64_t n, int type, SKIP, SKIP, SKIP, SIZES)
ROUTINE_64(getrf, smaller(m, n), for_lu(m, n), SKIP, int64_t m, int64_t n, int type, SKIP, SKIP, SKIP, SIZES)
ROUTINE_64(geqrf, smaller(m, n), for_qr(n), SKIP, int64_t m, int64_t n, int type, SKIP_4, SKIP, SIZES)
ROUTINE_64(syevd, n, for_eigh(n), SKIP, SKIP, SKIP, int64_t n, int type, SKIP_4, SKIP, SIZES)
ROUTINE_64(syevBatched, n, batch * for_eigh(n),
           SKIP, SKIP, SKIP, int64_t n, int type, SKIP_4, SKIP, SIZES, int64_t batch)
/* These two are estimates: a copy of the right-hand sides, and as much as a symmetric matrix takes. */
ROUTINE_64(sytrs, smaller(n, sides), n * sides, SKIP, int64_t n, int64_t sides, int type, SKIP_4, SKIP, SKIP, SIZES)
ROUTINE_64(geev, n, for_eigh(n), SKIP, SKIP, SKIP, int64_t n, int type, SKIP_4, SKIP_4, SKIP, SKIP, SKIP, SIZES)
    /* clang-format on */
