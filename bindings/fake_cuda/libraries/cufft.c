/* cuFFT. A transform is one kernel, and its work area is the caller's or is charged to the card. */
#include "bindings/fake_cuda/libraries/libraries.h"
#include "support/array.h"

enum { INVALID_PLAN = 1, ALLOC_FAILED = 2, INVALID_TYPE = 3, INVALID_VALUE = 4, EXECUTION_FAILED = 6 };
enum { INVALID_SIZE = 8, NO_WORKSPACE = 13 };
enum { MOST_RANK = 3, LARGEST_RADIX = 127 };

#define PART "cuFFT"

typedef struct {
  bool exists, is_made, allocates, has_area;
  int device;
  CUstream stream;
  size_t work_bytes, charged_bytes;
} plan;

/* A handle is one more than its place here. Guarded by the lists' mutex. */
static MP_ARRAY(plan) plans;

/* Locks the lists and defines `it`, or returns the failure. */
#define WITH_PLAN(handle)                                                                       \
  LISTS_LOCKED();                                                                               \
  plan *it = (handle) > 0 && (size_t)(handle) <= plans.count ? &plans.items[(handle)-1] : NULL; \
  if (!it || !it->exists) return INVALID_PLAN

EXPORT(cufftCreate, int *handle) {
  if (ensure_context() || load_code(current_device(), __func__)) return ALLOC_FAILED;
  LISTS_LOCKED();
  size_t place = 0;
  while (place < plans.count && plans.items[place].exists) place++;
  if (place == plans.count && !MP_MAKE_ROOM(&plans, 1)) return ALLOC_FAILED;
  plans.count = mp_max(plans.count, place + 1);
  plans.items[place] = (plan){.exists = true, .allocates = true, .device = current_device()};
  *handle = (int)place + 1;
  return 0;
}

static void free_area(plan *it) {
  refund(it->device, PART, it->charged_bytes);
  it->charged_bytes = 0;
}

EXPORT(cufftDestroy, int handle) {
  WITH_PLAN(handle);
  free_area(it);
  it->exists = false;
  return 0;
}

EXPORT(cufftSetAutoAllocation, int handle, int allocates) {
  WITH_PLAN(handle);
  it->allocates = allocates;
  return 0;
}

EXPORT(cufftSetStream, int handle, CUstream stream) {
  WITH_PLAN(handle);
  it->stream = stream;
  return 0;
}

EXPORT(cufftSetWorkArea, int handle, void *area) {
  WITH_PLAN(handle);
  free_area(it);
  it->has_area = area;
  return 0;
}

EXPORT(cufftGetSize, int handle, size_t *size) {
  WITH_PLAN(handle);
  *size = it->work_bytes;
  return it->is_made ? 0 : INVALID_PLAN;
}

/* ---- Planning ---- */

static bool has_large_factor(size_t length) {
  for (size_t radix = 2; radix <= LARGEST_RADIX; radix++) {
    while (length % radix == 0) length /= radix;
  }
  return length > 1;
}

/* The manual gives from one complex copy of the data to eight. A length with a large prime factor takes Bluestein's
 * algorithm, which has two copies that are padded to a power of two of at least twice that length. */
static size_t work_elements(int rank, const long long *lengths, bool is_real) {
  size_t all = 1, most = 0;
  for (int i = 0; i < rank; i++) all *= (size_t)lengths[i];
  for (int i = 0; i < rank; i++) {
    size_t length = (size_t)lengths[i], padded = 1;
    while (padded < 2 * length - 1) padded *= 2;
    if (has_large_factor(length)) most = mp_max(most, 2 * padded * (all / length));
  }
  size_t last = (size_t)lengths[rank - 1];
  return most ? most : is_real ? all / last * (last / 2 + 1) : all;
}

static int make_plan(int handle, int rank, const long long *lengths, long long batch, size_t complex_bytes,
                     bool is_real, size_t *size) {
  WITH_PLAN(handle);
  if (it->is_made) return INVALID_PLAN;
  if (rank < 1 || rank > MOST_RANK || batch < 1) return INVALID_SIZE;
  for (int i = 0; i < rank; i++) {
    bool is_half = complex_bytes == 4;
    if (lengths[i] < 1 || (is_half && lengths[i] & (lengths[i] - 1))) return INVALID_SIZE;
  }
  it->work_bytes = (size_t)batch * work_elements(rank, lengths, is_real) * complex_bytes;
  if (it->allocates && !charge(it->device, PART, it->work_bytes)) return ALLOC_FAILED;
  it->charged_bytes = it->allocates ? it->work_bytes : 0;
  it->is_made = true;
  if (size) *size = it->work_bytes;
  return 0;
}

EXPORT(cufftXtMakePlanMany, int handle, int rank, const long long *lengths, SKIP, SKIP, SKIP, int input, SKIP, SKIP,
       SKIP, int output, long long batch, size_t *size, int computed) {
  return make_plan(handle, rank, lengths, batch, data_type_bytes(computed), input != output, size);
}

/* From cufftType. */
enum { R2C = 0x2a, C2R = 0x2c, C2C = 0x29, DOUBLE_BIT = 0x40 };

EXPORT(cufftMakePlanMany, int handle, int rank, const int *lengths, SKIP_4, SKIP, SKIP, int type, int batch,
       size_t *size) {
  int single = type & ~DOUBLE_BIT;
  if (single != R2C && single != C2R && single != C2C) return INVALID_TYPE;
  long long wide[MOST_RANK] = {0};
  for (int i = 0; i < rank && i < MOST_RANK; i++) wide[i] = lengths[i];
  return make_plan(handle, rank, wide, batch, type & DOUBLE_BIT ? 16 : 8, single != C2C, size);
}

static int make_packed_plan(int handle, int rank, const int *lengths, int type, int batch, size_t *size) {
  return export_cufftMakePlanMany(handle, rank, lengths, NULL, NULL, NULL, NULL, NULL, NULL, type, batch, size);
}

static int create_plan(int *handle, int rank, const int *lengths, int type, int batch) {
  int failure = export_cufftCreate(handle);
  if (!failure && (failure = make_packed_plan(*handle, rank, lengths, type, batch, NULL))) export_cufftDestroy(*handle);
  return failure;
}

EXPORT(cufftMakePlan1d, int handle, int length, int type, int batch, size_t *size) {
  return make_packed_plan(handle, 1, &length, type, batch, size);
}

EXPORT(cufftPlanMany, int *handle, int rank, const int *lengths, SKIP_4, SKIP, SKIP, int type, int batch) {
  return create_plan(handle, rank, lengths, type, batch);
}

EXPORT(cufftPlan1d, int *handle, int x, int type, int batch) { return create_plan(handle, 1, &x, type, batch); }

EXPORT(cufftPlan2d, int *handle, int x, int y, int type) { return create_plan(handle, 2, (int[]){x, y}, type, 1); }

EXPORT(cufftPlan3d, int *handle, int x, int y, int z, int type) {
  return create_plan(handle, 3, (int[]){x, y, z}, type, 1);
}

/* ---- Transforms ---- */

static int check_ready(int handle, CUstream *stream) {
  WITH_PLAN(handle);
  *stream = it->stream;
  return !it->is_made ? INVALID_PLAN : it->charged_bytes || it->has_area ? 0 : NO_WORKSPACE;
}

#define TRANSFORMS(name)                                                          \
  EXPORT(name, int handle, const void *input, void *output) {                     \
    CUstream stream;                                                              \
    int failure = input && output ? check_ready(handle, &stream) : INVALID_VALUE; \
    return failure ? failure : LAUNCH_ON(stream);                                 \
  }

/* clang-format off */
TRANSFORMS(cufftXtExec)
TRANSFORMS(cufftExecC2C) TRANSFORMS(cufftExecR2C) TRANSFORMS(cufftExecC2R)
TRANSFORMS(cufftExecZ2Z) TRANSFORMS(cufftExecD2Z) TRANSFORMS(cufftExecZ2D)
    /* clang-format on */
