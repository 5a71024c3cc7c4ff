/* Checks that the public functions share. */
#include "alloc/api/arguments.h"

#include "alloc/serve/allocator.h"
#include "support/error.h"

int mp_require_usable(const moonpool *allocator) {
  if (!allocator) return MP_MISUSE("the allocator is NULL");
  if (allocator->forked) return MP_MISUSE("CUDA cannot be used in a child forked after it started; spawn the child");
  return MOONPOOL_OK;
}

int mp_require_struct(const char *function, const void *given, size_t size) {
  size_t given_size = given ? *(const size_t *)given : 0;
  if (given_size == size) return MOONPOOL_OK;
  if (!given_size) return MP_MISUSE("%s needs a struct whose struct_size is set", function);
  return MP_MISUSE(
      "%s was given a struct_size of %zu, and needs %zu: recompile the program with the header of moonpool %s",
      function, given_size, size, MOONPOOL_VERSION);
}
