/* The remedies that a policy can name when the driver or the limit refuses memory. */
#include "alloc/serve/remedies.h"

#include "alloc/serve/asking.h"
#include "alloc/serve/collect.h"
#include "alloc/serve/giving.h"
#include "alloc/streams/borrow.h"
#include "alloc/streams/pending.h"

/* A full collection takes a good part of a second in a large program, and a job may spill in every step. So after one
 * that did not avert a spill, this many are put off until a request would fail. */
enum { COLLECTIONS_PUT_OFF = 64 };

static bool should_collect_garbage(mp_device *device, const mp_oom_question *oom) {
  if (!device->allocator->host.collect_garbage || oom->tried[MP_REMEDY_HOST] > 1) return false;
  const mp_policy *policy = mp_lock_policy(device->view.state);
  bool wanted = !policy || policy->host_gc;
  mp_unlock_policy(device->view.state);
  return wanted && !oom->capturing;
}

static void call_host(mp_device *device, mp_oom_question *oom, size_t bytes, bool reclaims, bool collects) {
  static _Thread_local bool inside; /* An allocation by the callback does not call it again. */
  mp_callbacks host = mp_copy_callbacks(device->view.state);
  reclaims = reclaims && host.reclaim;
  if ((!reclaims && !collects) || inside) return;
  mp_unlock_slow_path(&device->slow_path);
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  inside = true;
  if (reclaims) host.reclaim(host.reclaim_context, device->gpu.ordinal, bytes);
  /* A collection runs finalisers, which may do what a capture on any device forbids. */
  if (collects && !device->allocator->captures) {
    device->allocator->host.collect_garbage(device->gpu.ordinal, oom->miss.request->size);
    oom->garbage = MP_GARBAGE_COLLECTED;
  }
  inside = false;
  mp_lock_slow_path(&device->slow_path);
}

static void ask_host(mp_device *device, mp_oom_question *oom, size_t bytes) {
  bool collects = should_collect_garbage(device, oom);
  bool puts_off = collects && device->host_pages.collections_to_put_off && !oom->tried[MP_REMEDY_SPILL];
  if (puts_off) {
    device->host_pages.collections_to_put_off--;
    oom->garbage = MP_GARBAGE_PUT_OFF;
  }
  call_host(device, oom, bytes, true, collects && !puts_off);
}

bool mp_collect_put_off_garbage(mp_device *device, mp_oom_question *oom) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  if (oom->garbage != MP_GARBAGE_PUT_OFF) return false;
  oom->garbage = MP_GARBAGE_LEFT;
  call_host(device, oom, 0, false, true);
  return true;
}

void mp_note_spill(mp_device *device, const mp_oom_question *oom) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  if (oom->garbage == MP_GARBAGE_COLLECTED) device->host_pages.collections_to_put_off = COLLECTIONS_PUT_OFF;
}

void mp_appeal_to_host(mp_device *device, size_t bytes) {
  mp_oom_question oom = {.miss.request = &(mp_request){bytes}};
  mp_lock_slow_path(&device->slow_path);
  call_host(device, &oom, bytes, true, should_collect_garbage(device, &oom));
  mp_unlock_slow_path(&device->slow_path);
}

/* A request that has been given memory itself goes ahead, or two that gave to each other would both wait. */
void mp_honour_claim(mp_device *device, const mp_oom_question *oom) {
  if (!mp_is_claimed(device) || oom->asking->claim_count) return;
  mp_unlock_slow_path(&device->slow_path);
  mp_await_claim(device);
  mp_lock_slow_path(&device->slow_path);
}

/* In a long wait, other threads may have freed what would do if it were released. */
static int ask_neighbours(mp_device *device, const mp_recipe *recipe, mp_oom_question *oom, int64_t wait_us) {
  mp_asking *asking = oom->asking;
  bool may_release = asking->is_under_way && !oom->capturing && oom->miss.memory.releasable >= oom->shortfall;
  if (may_release && oom->tried[MP_REMEDY_ASK] % 2)
    return mp_collect(device, recipe->heap->stream, MP_GC_OOM, oom->miss.request, oom->shortfall, 0);
  if (!asking->is_under_way) asking->wait_us = (int64_t)mp_min((size_t)wait_us, MP_LONGEST_ASK_US);
  asking->is_under_way = false;
  if (oom->by_limit) return MOONPOOL_OK;
  mp_unlock_slow_path(&device->slow_path);
  int status = mp_ask_neighbours(asking, oom->needed + oom->headroom);
  mp_lock_slow_path(&device->slow_path);
  return status;
}

int mp_apply_remedy(mp_device *device, const mp_recipe *recipe, mp_oom_question *oom, mp_remedy remedy) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  mp_stream *stream = recipe->heap->stream;
  switch (remedy.kind) {
    case MP_REMEDY_WAIT:
      return mp_await_uses(&device->streams, stream, remedy.bytes, remedy.timeout_us);
    case MP_REMEDY_BORROW:
      return mp_borrow_all(&device->pools, recipe);
    case MP_REMEDY_COLLECT:
      return mp_collect(device, stream, MP_GC_OOM, oom->miss.request, remedy.bytes, remedy.timeout_us);
    case MP_REMEDY_RELEASE:
      /* Training frameworks shrink their batch when retries rise, so one request counts once. */
      return mp_release_cache(device, stream, (mp_scope){.forced = true, .requester = recipe->key.pool},
                              oom->tried[MP_REMEDY_RELEASE] == 1);
    case MP_REMEDY_HOST:
      ask_host(device, oom, remedy.bytes);
      break;
    case MP_REMEDY_ASK:
      return ask_neighbours(device, recipe, oom, remedy.timeout_us);
    case MP_REMEDY_SPILL: /* It serves the request itself; see spill.h. */
    case MP_REMEDY_RETRY:
    case MP_REMEDY_FAIL:
    case MP_REMEDIES:
      break;
  }
  return MOONPOOL_OK;
}
