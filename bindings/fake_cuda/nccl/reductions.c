/* Reductions of integers, floats and doubles. The results of any other are unknown. */
#include <string.h>

#include "bindings/fake_cuda/nccl/communicator.h"

size_t size_of_type(int type) {
  static const size_t sizes[TYPE_COUNT] = {
      [INT8] = 1,    [UINT8] = 1,   [INT32] = 4,   [UINT32] = 4,   [INT64] = 8,     [UINT64] = 8,
      [FLOAT16] = 2, [FLOAT32] = 4, [FLOAT64] = 8, [BFLOAT16] = 2, [FLOAT8_E4] = 1, [FLOAT8_E5] = 1};
  return sizes[type];
}

/* Integers are added and multiplied as `wrapping`, since a signed overflow is undefined. */
#define FOLD(type, wrapping)                                                                 \
  for (size_t at = 0; at < how->count * sizeof(type); at += sizeof(type)) {                  \
    type kept, next;                                                                         \
    memcpy(&kept, (char *)total + at, sizeof kept);                                          \
    memcpy(&next, (const char *)items + at, sizeof next);                                    \
    if (!source || (how->reduction == MAXIMUM && next > kept)) {                             \
      kept = next;                                                                           \
    } else if (how->reduction == MINIMUM) {                                                  \
      kept = next < kept ? next : kept;                                                      \
    } else if (how->reduction == PRODUCT) {                                                  \
      kept = (type)((wrapping)kept * (wrapping)next);                                        \
    } else if (how->reduction != MAXIMUM) {                                                  \
      kept = (type)((wrapping)kept + (wrapping)next);                                        \
    }                                                                                        \
    if (how->reduction == AVERAGE && source == ranks - 1) kept = (type)(kept / (type)ranks); \
    memcpy((char *)total + at, &kept, sizeof kept);                                          \
  }

#define DEFINE_FOLD(name, type, wrapping) \
  static void name(const signature *how, void *total, const void *items, int source, int ranks) { FOLD(type, wrapping) }

DEFINE_FOLD(fold_int8, int8_t, uint32_t)
DEFINE_FOLD(fold_uint8, uint8_t, uint32_t)
DEFINE_FOLD(fold_int32, int32_t, uint32_t)
DEFINE_FOLD(fold_uint32, uint32_t, uint32_t)
DEFINE_FOLD(fold_int64, int64_t, uint64_t)
DEFINE_FOLD(fold_uint64, uint64_t, uint64_t)
DEFINE_FOLD(fold_float, float, float)
DEFINE_FOLD(fold_double, double, double)

static __typeof__(reduce) *const folds[TYPE_COUNT] = {
    [INT8] = fold_int8,   [UINT8] = fold_uint8,   [INT32] = fold_int32,   [UINT32] = fold_uint32,
    [INT64] = fold_int64, [UINT64] = fold_uint64, [FLOAT32] = fold_float, [FLOAT64] = fold_double};

bool can_reduce(const signature *how) { return folds[how->type] && how->reduction != SCALED_SUM; }

void reduce(const signature *how, void *total, const void *items, int source, int ranks) {
  folds[how->type](how, total, items, source, ranks);
}
