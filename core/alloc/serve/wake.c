/* A wake that does not fit. */
#include "alloc/serve/wake.h"

#include "alloc/policy/ask.h"
#include "alloc/policy/labels.h"
#include "alloc/policy/usage.h"
#include "alloc/serve/asking.h"
#include "alloc/serve/giving.h"
#include "alloc/serve/regions.h"
#include "alloc/serve/remedies.h"

static int fail(mp_shortage shortage, mp_announcer *announce) {
  mp_device *device = shortage.device;
  size_t bytes = shortage.bytes;
  mp_ledger *ledger = &device->cache.ledger;
  mp_request_key key = {bytes, .labels = mp_slot_of(device->view.state->phase)};
  mp_request request = mp_request_of(&device->view, key, bytes);
  mp_oom_question oom = {.miss.request = &request, .needed = bytes, .by_limit = shortage.by_limit};
  mp_miss_report report;
  mp_lock_slow_path(&device->slow_path);
  if (MP_DRIVE(&device->gpu, available, &oom.free)) oom.free = 0;
  mp_lock(&device->cache);
  mp_stack_source source = device->attribution.source;
  uint64_t events_before = ledger->ring.written;
  int status = mp_require_context(ledger);
  if (!status) {
    ledger->counts.ooms++;
    mp_ring_push(&ledger->ring, MP_EVENT_OOM, oom.free, bytes, 0);
    report = (mp_miss_report){MP_ON_OOM, mp_usage(&device->view), mp_gather_oom(&device->pools, &oom)};
    report.oom.info.waking = true;
    ledger->last_oom = report.oom.info;
  }
  mp_unlock(&device->cache);
  mp_unlock_slow_path(&device->slow_path);
  if (status) return status;
  mp_attribute_request(&device->attribution, source, key, NULL, 0, events_before);
  announce(device->allocator, &report);
  return MOONPOOL_ERROR_OOM;
}

typedef struct {
  moonpool *allocator;
  mp_region *region;
  const char *name;
  mp_shortage last;
  bool is_interrupted;
} waking;

static int attempt(waking *w) { return mp_try_to_wake(w->allocator, w->region, w->name, &w->last); }

/* Until it has woken, or another device is the one that is short. */
static int ask_for_room(waking *w, mp_asking *asking) {
  int status = MOONPOOL_ERROR_OOM;
  do {
    if (w->last.by_limit || w->last.device != asking->device || asking->device->view.ask_wait_us < 0) break;
    w->is_interrupted = mp_ask_neighbours(asking, w->last.bytes);
    if (asking->is_under_way && !w->is_interrupted) status = attempt(w);
  } while (status == MOONPOOL_ERROR_OOM && asking->is_under_way && !w->is_interrupted);
  return status;
}

/* In the order of a request's remedies under `share`. */
static int recover(waking *w) {
  MP_ASKING(asking, w->last.device);
  int status = ask_for_room(w, &asking);
  if (status != MOONPOOL_ERROR_OOM || w->is_interrupted) return status;
  mp_appeal_to_host(w->last.device, w->last.bytes);
  status = attempt(w);
  return status == MOONPOOL_ERROR_OOM && mp_plan_last_ask(&asking) ? ask_for_room(w, &asking) : status;
}

/* The host and the observers may wake a region themselves, and do not then hear of it again. */
static int wake(waking *w, mp_announcer *announce) {
  static _Thread_local bool inside;
  mp_withdraw_offer(w->allocator, w->region); /* first, so that any sleep for a neighbour has ended */
  MP_EACH_DEVICE (device, w->allocator) {
    if (w->region->is_closed) mp_await_claim(device);
  }
  int status = attempt(w);
  if (status != MOONPOOL_ERROR_OOM || !w->last.device) return status;
  mp_set_error("CUDA out of memory.");
  if (!inside) {
    inside = true;
    for (uint64_t tried = 0; status == MOONPOOL_ERROR_OOM && !w->is_interrupted;) {
      uint64_t bit = 1ULL << w->last.device->gpu.ordinal;
      if (tried & bit) break;
      tried |= bit;
      status = recover(w);
    }
    if (status == MOONPOOL_ERROR_OOM && !w->is_interrupted) status = fail(w->last, announce);
    inside = false;
  }
  if (status != MOONPOOL_ERROR_OOM) return status;
  return MP_FAIL(status, "%.1700s\nThat was to wake region \"%.200s\", which is still asleep.", moonpool_last_error(),
                 w->name);
}

int mp_wake_region(moonpool *allocator, const char *name, mp_announcer *announce) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  mp_name *held = mp_hold_region(&allocator->policy, name);
  int status = held ? wake(&(waking){allocator, &held->region, name}, announce) : MOONPOOL_ERROR_MISUSE;
  mp_release_name(held);
  return status;
}
