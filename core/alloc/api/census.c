/* The public function by which the host says what its blocks hold. */
#include "alloc/api/lookup.h"

int moonpool_set_census(moonpool *allocator, const moonpool_census *census) {
  MP_REQUIRE_USABLE(allocator);
  MP_REQUIRE_STRUCT(census);
  if (census->count && !census->holdings) return MP_MISUSE("a census of %zu holdings needs their array", census->count);
  for (size_t at = 0; at < census->count; at++) {
    int kind = census->holdings[at].kind;
    if (kind < MOONPOOL_PARAMETERS || kind > MOONPOOL_COMMUNICATION) return MP_MISUSE("%d is no kind of holding", kind);
  }
  MP_EACH_DEVICE (device, allocator) {
    if (!mp_adopt_census(&device->census, census)) return MP_NO_HOST_MEMORY();
  }
  return MOONPOOL_OK;
}
