/* The public functions for regions. */
#include "alloc/serve/regions.h"

#include "alloc/api/lookup.h"
#include "alloc/backing/stitches.h"
#include "alloc/policy/labels.h"
#include "alloc/serve/hot.h"
#include "alloc/serve/notify.h"
#include "alloc/serve/turns.h"
#include "alloc/serve/wake.h"

int moonpool_region_begin(moonpool *allocator, const char *name) {
  MP_REQUIRE_USABLE(allocator);
  return name && !*name ? MP_MISUSE("a region needs a name") : mp_begin_region(&allocator->policy, name);
}

int moonpool_region_end(moonpool *allocator) {
  MP_REQUIRE_USABLE(allocator);
  return mp_end_region(&allocator->policy);
}

int moonpool_sleep(moonpool *allocator, const char *name, int keep) {
  MP_REQUIRE_USABLE(allocator);
  return name ? mp_sleep_region(allocator, name, keep) : MP_MISUSE("moonpool_sleep needs a region's name");
}

int moonpool_offer(moonpool *allocator, const char *name, int keep) {
  MP_REQUIRE_USABLE(allocator);
  int status = name ? mp_offer_region(allocator, name, keep) : MP_MISUSE("moonpool_offer needs a region's name");
  if (!status) mp_make_way_after_offer(allocator);
  return status;
}

int moonpool_wake(moonpool *allocator, const char *name) {
  MP_REQUIRE_USABLE(allocator);
  return name ? mp_wake_region(allocator, name, mp_announce) : MP_MISUSE("moonpool_wake needs a region's name");
}

/* A sleep closes its region before it looks for the mark, so one of the two sees the other. */
int moonpool_declare_shared(moonpool *allocator, void *ptr) {
  MP_REQUIRE_USABLE(allocator);
  mp_block **link;
  mp_device *device = mp_lock_owner(allocator, (uintptr_t)ptr, &link);
  if (!device) return mp_not_live(__func__, ptr);
  mp_block *block = *link;
  bool is_asleep = mp_is_closed(block->heap->arena);
  if (!is_asleep) block->marks |= MP_SHARED;
  mp_unlock(&device->cache);
  return is_asleep ? MP_MISUSE("the block at %p cannot be shared while its region is asleep", ptr) : MOONPOOL_OK;
}
