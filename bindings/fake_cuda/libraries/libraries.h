/* What the fakes of NVIDIA's libraries share. Each library has its files in this folder, and what it leaves out fails
 * with the error that state/unimplemented.c lists for its prefix. The real headers may be absent, so a function
 * declares its parameters only as far as the last one that it reads. */
#pragma once

#include <stdlib.h>

#include "bindings/fake_cuda/driver/driver.h"

/* A parameter that is not read: a pointer or an integer, which take up the same room. */
#define SKIPPED_AT(n) void *skipped_##n
#define SKIPPED_NEXT(n) SKIPPED_AT(n)
#define SKIP SKIPPED_NEXT(__COUNTER__)
#define SKIP_4 SKIP, SKIP, SKIP, SKIP

/* The bytes of a cudaDataType. Those that are not listed have one. */
static inline size_t data_type_bytes(int type) {
  static const unsigned char bytes[] = {4, 8, 2, 1, 8, 16, 4, 2, 1, 2, 4, 8, 4, 8, 2, 4};
  return (size_t)type < MP_COUNT(bytes) ? bytes[type] : 1;
}

/* A handle or a descriptor. */
typedef struct {
  CUstream stream;
  int math_mode, pointer_mode;
} library_object;

/* A file defines ALLOC_FAILED and EXECUTION_FAILED as its library's errors. */
#define CREATES_A(type, name)                                                        \
  EXPORT(name, __typeof__(type) **out) {                                             \
    return !ensure_context() && (*out = calloc(1, sizeof **out)) ? 0 : ALLOC_FAILED; \
  }
#define CREATES(name) CREATES_A(library_object, name)
/* A handle, which loads its library. */
#define OPENS(name)                                                               \
  EXPORT(name, library_object **out) {                                            \
    bool is_loaded = !ensure_context() && !load_code(current_device(), __func__); \
    return is_loaded && (*out = calloc(1, sizeof **out)) ? 0 : ALLOC_FAILED;      \
  }
#define DESTROYS(name)         \
  EXPORT(name, void *object) { \
    free(object);              \
    return 0;                  \
  }
#define SETS(name, field)                                                 \
  EXPORT(name, library_object *handle, __typeof__(handle->field) value) { \
    handle->field = value;                                                \
    return 0;                                                             \
  }
#define GETS(name, field)                                                                     \
  EXPORT(name, const library_object *handle, __typeof__(((library_object *)0)->field) *out) { \
    *out = handle->field;                                                                     \
    return 0;                                                                                 \
  }
/* A setting that matters only to real kernels. */
#define ACCEPTS(name) \
  EXPORT(name, void) { return 0; }
/* A query of a workspace, whose last parameter gets the size. */
#define NEEDS_NO_ROOM(name, ...)            \
  EXPORT(name, __VA_ARGS__, size_t *size) { \
    *size = 0;                              \
    return 0;                               \
  }
/* Each function stands for one kernel. */
#define LAUNCH_ON(stream) (ensure_context() || launch_kernel(stream, __func__) ? EXECUTION_FAILED : 0)
#define LAUNCHES(name) \
  EXPORT(name, const library_object *handle) { return LAUNCH_ON(handle->stream); }
