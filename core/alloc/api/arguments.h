/* Checks that the public functions share. */
#pragma once

#include "moonpool.h"
#include "support/base.h"

/* Fails for a NULL allocator, or in the child of a fork. */
int mp_require_usable(const moonpool *allocator);

/* Fails for a public struct that is NULL, or whose struct_size is not `size`. */
int mp_require_struct(const char *function, const void *given, size_t size);
#define MP_REQUIRE_STRUCT(given) \
  if (mp_require_struct(__func__, given, sizeof *(given))) return MOONPOOL_ERROR_MISUSE

/* Opens a public function: returns from it unless the allocator can be used. */
#define MP_REQUIRE_USABLE(allocator) \
  if (mp_require_usable(allocator)) return MOONPOOL_ERROR_MISUSE
