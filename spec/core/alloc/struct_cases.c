/* Public structs of other sizes than this release's, as programs built for another release pass them. */
#include "spec/support/bed.h"

/* A struct that is shorter, longer, without a size or NULL is refused, and stays as it was. */
#define REFUSES(type, function, ...)                                                                  \
  do {                                                                                                \
    for (size_t size = sizeof(type) - 8; size <= sizeof(type) + 8; size += 16) {                      \
      type given = {size};                                                                            \
      EXPECT(function(__VA_ARGS__, &given) == MOONPOOL_ERROR_MISUSE && given.struct_size == size);    \
      EXPECT(strstr(moonpool_last_error(), #function) && strstr(moonpool_last_error(), "recompile")); \
    }                                                                                                 \
    EXPECT(function(__VA_ARGS__, &(type){0}) == MOONPOOL_ERROR_MISUSE);                               \
    EXPECT(strstr(moonpool_last_error(), "whose struct_size is set"));                                \
    EXPECT(function(__VA_ARGS__, NULL) == MOONPOOL_ERROR_MISUSE);                                     \
    OK(function(__VA_ARGS__, &(type){sizeof(type)}));                                                 \
  } while (0)

CASE("a struct of another size is misuse, and the error says to recompile") {
  testbed bed = open_bed((mp_fake_options){0}, "default");
  REFUSES(moonpool_host, moonpool_set_host, bed.allocator);
  void *ptr = must_alloc(bed.allocator, 0, 1000, NULL);
  OK(moonpool_pool_retain(bed.allocator, 0, 7));
  REFUSES(moonpool_block, moonpool_find_block, bed.allocator, ptr);
  REFUSES(moonpool_stats, moonpool_get_stats, bed.allocator, 0);
  REFUSES(moonpool_stats, moonpool_get_counters, bed.allocator, 0);
  REFUSES(moonpool_pool_options, moonpool_pool_configure, bed.allocator, 0, 7);
  REFUSES(moonpool_census, moonpool_set_census, bed.allocator);
  REFUSES(moonpool_history, moonpool_set_history, bed.allocator);
  REFUSES(moonpool_progress, moonpool_set_progress, bed.allocator);
  close_bed(bed);
}

CASE("the library gives its version") { EXPECT(!strcmp(moonpool_version(), MOONPOOL_VERSION)); }
