/* Attribution: giving blocks and events their stacks, pools and tags, within the history's budget. Hold no device lock.
 */
#pragma once

#include "alloc/policy/names.h"
#include "alloc/streams/pools.h"
#include "history/stacks.h"

typedef struct {
  int level; /* MOONPOOL_STACKS_NONE if there is no source */
  moonpool_stack_fn *source;
  void *context;
} mp_stack_source;

/* Under the device lock. */
typedef struct {
  mp_cache *cache;
  mp_pools *pools;
  const mp_names *names;
  mp_stack_source source;
  mp_stacks stacks;
  size_t stack_budget;
} mp_attribution;

/* What the host has set for all devices. Under the open lock. */
typedef struct {
  moonpool_history bounds;
  moonpool_stack_fn *stack_source;
  void *stack_context;
  mp_tracker tracker;
} mp_history_settings;

#define MP_DEFAULT_HISTORY ((moonpool_history){sizeof(moonpool_history), 1 << 17, 32 * MP_MIB, MOONPOOL_STACKS_ALLOC})

/* False if there is no host memory. */
bool mp_adopt_history(mp_attribution *attribution, const mp_history_settings *settings);

/* After a request, which has an address unless it ran out of memory: adds its pool, region, tag and stack. They come
 * afterwards so that the hot path carries none of them. */
void mp_attribute_request(mp_attribution *attribution, mp_stack_source source, mp_request_key key,
                          const mp_region *region, uintptr_t address, uint64_t events_before);

/* The same for a hit on the hot path, whose event is the newest. It lets go of the device lock, and gives the address.
 */
uintptr_t mp_attribute_hit(mp_attribution *attribution, uintptr_t address);

/* Gives this thread's stack to an event, by its number. */
void mp_attribute_event(mp_attribution *attribution, mp_stack_source source, uint64_t event);
