/* Answering a neighbour. It runs on a thread of the socket's, and calls nothing of the host's, so the job need not be
 * awake. */
#include "alloc/serve/giving.h"

#include <stdio.h>

#include "alloc/backing/sleep.h"
#include "alloc/policy/ask.h"
#include "alloc/policy/usage.h"
#include "alloc/serve/collect.h"
#include "alloc/serve/regions.h"
#include "alloc/streams/pending.h"
#include "alloc/streams/walk.h"
#include "alloc/sync/fence.h"
#include "alloc/sync/gate.h"

enum { NAP_US = 100 };
#define CLAIM_NS 2000000000      /* the longest that an asker may leave what it was given */
#define OVERDUE_NS 10000000000   /* beyond four times the last step; then the steps are taken to have ended */
#define EXPECTATION_NS 500000000 /* Within this a neighbour that still waits looks again. */

/* Under the lock. Gives their bytes. */
static size_t list_offers(mp_device *device, mp_give_question *question) {
  size_t total = 0;
  MP_EACH_POOL (pool, &device->pools) {
    const mp_region *region = pool->arena.region;
    if (!region || !region->offer || region->is_closed) continue;
    size_t at = 0, bytes = mp_page_bytes(&pool->arena, false);
    while (at < question->offer_count && question->offers[at].label != region->label) at++;
    if (!bytes || at == MP_MOST_OFFERS) continue;
    question->offer_count += at == question->offer_count;
    question->offers[at].label = region->label;
    question->offers[at].bytes += bytes;
    total += bytes;
  }
  return total;
}

static bool is_capturing(const mp_device *device) { return device->allocator->captures || device->gpu.undeclared; }

/* Gives the most that could be spared. */
static size_t describe(mp_device *device, mp_give_question *question) {
  mp_lock(&device->cache);
  const mp_memory *memory = &question->memory;
  question->memory = mp_usage(&device->view);
  size_t spare = mp_min(memory->releasable + memory->pending + list_offers(device, question), memory->reserved);
  bool is_able = !device->cache.ledger.lost[0] && device->view.gives && !is_capturing(device);
  mp_unlock(&device->cache);
  return is_able ? spare : 0;
}

void mp_note_step_need(mp_device *device, size_t peak) {
  mp_dealings *dealings = &device->dealings;
  if (!device->view.gives) return;
  int64_t now_ns = mp_now_ns(), began_ns = atomic_exchange(&dealings->step_began_ns, now_ns);
  dealings->step_took_ns = began_ns ? now_ns - began_ns : 0;
  dealings->step_need = mp_max(peak, dealings->step_need - dealings->step_need / 16);
}

/* A job that is at work, and whose steps go on, will soon use its cache again. An eighth more is for its holes. */
static size_t needed_for_step(mp_device *device, const mp_memory *memory) {
  mp_dealings *dealings = &device->dealings;
  int64_t now_ns = mp_now_ns();
  if (atomic_exchange(&dealings->allocations, memory->allocations) != memory->allocations) dealings->worked_ns = now_ns;
  bool is_stepping = now_ns - dealings->worked_ns < MP_QUIET_NS &&
                     now_ns - dealings->step_began_ns < 4 * dealings->step_took_ns + OVERDUE_NS;
  if (!is_stepping || dealings->yields_since_ns || dealings->short_since_ns) return 0;
  size_t idle = memory->releasable + memory->pending, need = dealings->step_need + dealings->step_need / 8;
  return mp_min(idle, mp_excess(need, memory->live));
}

mp_standing mp_standing_of(mp_device *device, size_t wanted) {
  mp_dealings *dealings = &device->dealings;
  mp_give_question question = {0};
  size_t spare = describe(device, &question), for_step = needed_for_step(device, &question.memory);
  size_t in_all = wanted + mp_excess(spare, for_step); /* The asker has counted that already. */
  int64_t now_ns = mp_now_ns();
  if (wanted && (dealings->wanted_until_ns - now_ns < EXPECTATION_NS / 2 || in_all <= dealings->wanted)) {
    dealings->wanted = in_all;
    dealings->wanted_until_ns = now_ns + EXPECTATION_NS;
  }
  return (mp_standing){question.memory.reserved,
                       question.memory.releasable,
                       spare,
                       for_step,
                       question.memory.allocations,
                       device->view.gives,
                       is_capturing(device),
                       mp_is_claimed(device),
                       (uint64_t)dealings->short_since_ns,
                       dealings->lacks,
                       (uint64_t)dealings->yields_since_ns};
}

/* Nothing is set aside until the GPU has finished with it, since an idle job would never complete that release. */
static size_t trim(mp_device *device, size_t bytes, int64_t timeout_us) {
  mp_lock_slow_path(&device->slow_path);
  size_t before = mp_reserved_on(device);
  if (mp_exclude_captures(&device->gpu, NULL)) {
    mp_outcome outcome = mp_fence_settle(&device->slow_path, UINT32_MAX, timeout_us);
    mp_admit_captures(&device->gpu);
    if (!outcome && !mp_await_uses(&device->streams, NULL, SIZE_MAX, timeout_us / 8))
      mp_collect(device, NULL, MP_GC_ASK, NULL, bytes, MP_FOREVER);
  }
  size_t after = mp_reserved_on(device);
  mp_unlock_slow_path(&device->slow_path);
  return mp_excess(before, after);
}

static size_t put_to_sleep(mp_device *device, uint32_t label) {
  size_t before = mp_reserved_on(device);
  const char *name = mp_read_name(&device->view.state->names, label);
  if (name && mp_sleep_offered_region(device->allocator, name))
    fprintf(stderr, "moonpool: a region on offer could not sleep for another job: %s\n", moonpool_last_error());
  return mp_excess(before, mp_reserved_on(device));
}

static size_t give_by_policy(mp_device *device, const mp_ask *ask) {
  mp_give_question question = {ask};
  size_t spare = describe(device, &question), kept = ask->is_patient ? needed_for_step(device, &question.memory) : 0;
  if (spare <= kept) return 0;
  mp_gift gift = mp_ask_give(&device->view, &question);
  if (kept) gift.trim = mp_min(gift.trim, question.memory.releasable + question.memory.pending - kept);
  size_t most = mp_min(gift.trim, question.memory.releasable + question.memory.pending), given = 0;
  for (size_t at = 0; at < question.offer_count; at++) most += gift.sleeps[at] ? question.offers[at].bytes : 0;
  if (!most || most + ask->elsewhere < ask->bytes) {
    bool has_refused = spare - kept + ask->elsewhere >= ask->bytes;
    if (has_refused) device->dealings.rests_until_ns = mp_now_ns() + MP_REST_NS;
    return 0;
  }
  for (size_t at = 0; at < question.offer_count; at++)
    given += gift.sleeps[at] ? put_to_sleep(device, question.offers[at].label) : 0;
  return given + (gift.trim ? trim(device, gift.trim, (int64_t)mp_max((size_t)ask->timeout_us, 8)) : 0);
}

/* The claim begins first, so that no growth comes between, and its time runs from the end. */
mp_given mp_give(mp_device *device, const mp_ask *ask, int64_t *claim) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  mp_dealings *dealings = &device->dealings;
  int64_t old_ns = dealings->claimed_until_ns;
  if (mp_now_ns() < old_ns || !atomic_compare_exchange_strong(&dealings->claimed_until_ns, &old_ns, MP_FOREVER))
    return (mp_given){.is_busy = true};
  size_t bytes = give_by_policy(device, ask);
  if (bytes) dealings->wanted_until_ns = dealings->rests_until_ns = 0;
  dealings->claimed_until_ns = *claim = bytes ? mp_now_ns() + CLAIM_NS : 0;
  dealings->answers++;
  return (mp_given){bytes};
}

void mp_end_claim(mp_device *device, int64_t claim) {
  atomic_compare_exchange_strong(&device->dealings.claimed_until_ns, &claim, 0);
}

void mp_await_claim(const mp_device *device) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  for (int64_t end_ns = mp_now_ns() + CLAIM_NS; mp_is_claimed(device) && mp_now_ns() < end_ns;) mp_sleep_us(NAP_US);
}
