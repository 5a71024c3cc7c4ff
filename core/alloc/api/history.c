/* The public functions for the history, stacks and the tracker. */
#include "alloc/serve/history.h"

#include "alloc/api/lookup.h"

int moonpool_set_history(moonpool *allocator, const moonpool_history *history) {
  MP_REQUIRE_USABLE(allocator);
  MP_REQUIRE_STRUCT(history);
  if ((unsigned)history->stacks > MOONPOOL_STACKS_ALL) return MP_MISUSE("%d is no level of stacks", history->stacks);
  return mp_set_history_bounds(allocator, *history);
}

int moonpool_clear_history(moonpool *allocator) {
  MP_REQUIRE_USABLE(allocator);
  MP_EACH_DEVICE (device, allocator) {
    mp_lock(&device->cache);
    device->cache.ledger.ring.oldest = device->cache.ledger.ring.written;
    mp_unlock(&device->cache);
  }
  return MOONPOOL_OK;
}

int moonpool_set_stack_source(moonpool *allocator, moonpool_stack_fn *source, void *context) {
  MP_REQUIRE_USABLE(allocator);
  mp_history_settings *settings = mp_begin_history_change(allocator);
  settings->stack_source = source;
  settings->stack_context = context;
  return mp_end_history_change(allocator);
}

int moonpool_set_tracker(moonpool *allocator, moonpool_tracker_fn *tracker, void *context) {
  MP_REQUIRE_USABLE(allocator);
  mp_begin_history_change(allocator)->tracker = (mp_tracker){tracker, context};
  return mp_end_history_change(allocator);
}
