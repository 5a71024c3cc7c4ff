/* A wake that does not fit. */
#include "alloc/serve/wake_oom.h"

#include "alloc/policy/ask.h"
#include "alloc/policy/usage.h"

int mp_fail_to_wake(mp_device *device, size_t bytes, mp_announcer *announce) {
  mp_ledger *ledger = &device->cache.ledger;
  mp_request_key key = {bytes, .labels = mp_slot_of(device->view.state->phase)};
  mp_request request = mp_request_of(&device->view, key, bytes);
  mp_oom_question oom = {.miss.request = &request};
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
