/* cuRAND's host interface, for generators on the device. Each batch of numbers is one kernel. */
#include "bindings/fake_cuda/libraries/libraries.h"

enum { ALLOC_FAILED = 102, TYPE_ERROR = 103, LENGTH_NOT_MULTIPLE = 105, EXECUTION_FAILED = 201 };

/* Those of curandRngType_t from here on are quasirandom. */
enum { FIRST_PSEUDORANDOM = 100, FIRST_QUASIRANDOM = 200, LAST_QUASIRANDOM = 204 };

typedef struct {
  library_object base;
  bool is_quasirandom;
} generator;

EXPORT(curandCreateGenerator, generator **out, int type) {
  if (type < FIRST_PSEUDORANDOM || type > LAST_QUASIRANDOM) return TYPE_ERROR;
  if (ensure_context() || load_code(current_device(), __func__) || !(*out = calloc(1, sizeof **out)))
    return ALLOC_FAILED;
  (*out)->is_quasirandom = type >= FIRST_QUASIRANDOM;
  return 0;
}

EXPORT(curandSetPseudoRandomGeneratorSeed, const generator *source) { return source->is_quasirandom ? TYPE_ERROR : 0; }

EXPORT(curandSetQuasiRandomGeneratorDimensions, const generator *source) {
  return source->is_quasirandom ? 0 : TYPE_ERROR;
}

/* Pseudorandom normal numbers come in pairs. */
#define GENERATES_PAIRS(name)                                                                           \
  EXPORT(name, const generator *source, SKIP, size_t count) {                                           \
    return count % 2 && !source->is_quasirandom ? LENGTH_NOT_MULTIPLE : LAUNCH_ON(source->base.stream); \
  }

/* clang-format off */
DESTROYS(curandDestroyGenerator) SETS(curandSetStream, stream)
ACCEPTS(curandSetGeneratorOffset) ACCEPTS(curandSetGeneratorOrdering)
LAUNCHES(curandGenerateSeeds) LAUNCHES(curandGenerate) LAUNCHES(curandGenerateLongLong) LAUNCHES(curandGeneratePoisson)
LAUNCHES(curandGenerateUniform) LAUNCHES(curandGenerateUniformDouble)
GENERATES_PAIRS(curandGenerateNormal) GENERATES_PAIRS(curandGenerateNormalDouble)
GENERATES_PAIRS(curandGenerateLogNormal) GENERATES_PAIRS(curandGenerateLogNormalDouble)
    /* clang-format on */
