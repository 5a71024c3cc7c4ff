/* The end of a step: pending frees are polled, the policy may collect garbage, and observers are told. */
#include "alloc/serve/step.h"

#include "alloc/serve/collect.h"
#include "alloc/serve/giving.h"
#include "alloc/serve/host_pages.h"
#include "alloc/serve/notify.h"
#include "alloc/serve/turns.h"
#include "alloc/streams/pending.h"
#include "alloc/streams/stream_fence.h"
#include "alloc/sync/fence.h"
#include "alloc/sync/gate.h"

/* With the slow-path lock. */
static int end_step(mp_device *device) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  mp_lock(&device->cache);
  bool pending = device->streams.pending_bytes, several_streams = device->streams.count > 1;
  mp_unlock(&device->cache);
  if (pending) mp_poll_uses(&device->streams, NULL);
  /* What is idle now will have settled when another stream misses. */
  if (((device->slow_path.borrows && several_streams) || device->backing.releases.count) &&
      mp_exclude_captures(&device->gpu, NULL)) {
    mp_settle_for_borrowing(&device->streams, &device->slow_path);
    mp_flush_releases(&device->backing, 0);
    mp_admit_captures(&device->gpu);
  }
  mp_age_host_pages(device);
  int status = mp_collect_by_policy(device, NULL, MP_GC_STEP, NULL);
  return status ? status : mp_unless_lost(&device->cache, MOONPOOL_OK);
}

static void record_step(mp_device *device, int64_t step) {
  mp_ledger *ledger = &device->cache.ledger;
  mp_lock(&device->cache);
  mp_log_step(&ledger->steps, step, mp_live_bytes(&device->streams), mp_step_peak(ledger));
  mp_unlock(&device->cache);
}

int mp_end_step(moonpool *allocator) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  int status = MOONPOOL_OK;
  mp_spin_lock(&allocator->run_lock, MP_RUN_LOCK);
  int64_t step = ++allocator->run.step;
  mp_spin_unlock(&allocator->run_lock, MP_RUN_LOCK);
  MP_EACH_DEVICE (device, allocator) {
    mp_lock_slow_path(&device->slow_path);
    int own = end_step(device);
    mp_log_mark(&device->cache, MP_EVENT_STEP, (uint64_t)step);
    record_step(device, step);
    mp_unlock_slow_path(&device->slow_path);
    if (own) status = own;
  }
  mp_notify(allocator, &(mp_notice){MP_ON_STEP});
  MP_EACH_DEVICE (device, allocator) {
    mp_lock(&device->cache);
    size_t peak = mp_step_peak(&device->cache.ledger);
    mp_begin_step(&device->cache.ledger);
    mp_unlock(&device->cache);
    mp_note_step_need(device, peak);
  }
  mp_make_way_after_step(allocator);
  return status;
}
