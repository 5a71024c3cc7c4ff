/* Garbage collection: choosing the idle memory that goes back to the driver. */
#include "alloc/serve/collect.h"

#include <stdlib.h>

#include "alloc/backing/pages.h"
#include "alloc/backing/shrink.h"
#include "alloc/backing/stitches.h"
#include "alloc/policy/ask.h"
#include "alloc/policy/usage.h"
#include "alloc/streams/borrow.h"
#include "alloc/streams/pending.h"
#include "alloc/sync/fence.h"
#include "alloc/sync/gate.h"
#include "support/error.h"

static int by_address(const void *left, const void *right) {
  const mp_idle *a = left, *b = right;
  return (a->address > b->address) - (a->address < b->address);
}

static int oldest_first(const void *left, const void *right) {
  const mp_idle *a = left, *b = right;
  return a->age == b->age ? by_address(a, b) : a->age < b->age ? 1 : -1;
}

static mp_scope scope_of(const mp_gc_question *question) {
  return question->reason == MP_GC_OOM ? (mp_scope){.forced = true, .requester = question->request->pool}
                                       : (mp_scope){.forced = question->reason == MP_GC_ASK};
}

/* Whether several streams may have bytes in one of its pages. */
static bool is_divided(const mp_device *device, const mp_pool *pool) {
  return pool->arena.pages.count && device->streams.count > 1;
}

static size_t release(const mp_candidate *candidate, size_t wanted) {
  return mp_release(candidate->block, (mp_extent){candidate->idle.address, candidate->idle.size}, wanted);
}

/* Lets go of the lock, and makes the driver calls. */
static int finish_release(mp_device *device, mp_scope scope, int64_t timeout_us) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path) && mp_holds_lock(&device->cache));
  MP_EACH_IN_SCOPE (pool, &device->pools, scope) mp_remove_empty_ranges(&pool->arena);
  mp_pools_reap(&device->pools);
  mp_unlock(&device->cache);
  return mp_flush_releases(&device->backing, timeout_us);
}

/* Other threads may have used a victim while the policy chose, so each is looked for again. */
static int release_victims(mp_device *device, const mp_gc_question *question, const mp_idle *idle,
                           const mp_victims *victims, mp_candidates *now, int64_t timeout_us) {
  mp_lock(&device->cache);
  mp_list_candidates(&device->pools, scope_of(question), now);
  if (now->count) qsort(now->items, now->count, sizeof *now->items, by_address);
  size_t bytes = 0;
  for (size_t i = 0; now->count && i < victims->count && (victims->all || bytes < question->target); i++) {
    const mp_idle *victim = &idle[victims->order[i]];
    mp_candidate *found = bsearch(victim, now->items, now->count, sizeof *now->items, by_address);
    if (!found || !found->block || found->idle.size != victim->size || found->idle.settled < victim->settled) continue;
    bytes += release(found, victims->all ? SIZE_MAX : question->target - bytes);
    found->block = NULL;
  }
  return finish_release(device, scope_of(question), timeout_us);
}

static int choose_and_release(mp_device *device, const mp_gc_question *question, mp_candidates *candidates,
                              int64_t timeout_us) {
  size_t count = candidates->count;
  mp_idle *idle = malloc(count * sizeof *idle);
  mp_victims victims = {.order = malloc(count * sizeof *victims.order)};
  int status = idle && victims.order ? MOONPOOL_OK : MP_NO_HOST_MEMORY();
  if (!status) {
    for (size_t i = 0; i < count; i++) idle[i] = candidates->items[i].idle;
    qsort(idle, count, sizeof *idle, oldest_first);
    mp_ask_gc(&device->view, question, idle, count, &victims);
    status = release_victims(device, question, idle, &victims, candidates, timeout_us);
  }
  free(victims.order);
  free(idle);
  return status;
}

int mp_collect(mp_device *device, mp_stream *asking, mp_gc_reason reason, const mp_request *request, size_t target,
               int64_t timeout_us) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  if (!mp_exclude_captures(&device->gpu, asking)) return MOONPOOL_OK;
  int status = mp_flush_releases(&device->backing, timeout_us);
  if (status ||
      device->backing.releases.count) { /* Adding to an unfinished release would put off its end, again and again. */
    mp_admit_captures(&device->gpu);
    return status;
  }
  mp_fence_advance(&device->slow_path);
  mp_candidates candidates = {0};
  mp_lock(&device->cache);
  mp_gc_question question = {reason, .request = request, .target = target};
  if (scope_of(&question).forced) {
    MP_EACH_IN_SCOPE (pool, &device->pools, scope_of(&question)) {
      if (is_divided(device, pool)) mp_merge_settled(&device->pools, &pool->arena);
    }
  }
  question.memory = mp_usage(&device->view);
  mp_list_candidates(&device->pools, scope_of(&question), &candidates);
  mp_unlock(&device->cache);
  if (candidates.count) status = choose_and_release(device, &question, &candidates, timeout_us);
  free(candidates.items);
  mp_admit_captures(&device->gpu);
  return status;
}

int mp_collect_by_policy(mp_device *device, mp_stream *asking, mp_gc_reason reason, const mp_request *request) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  mp_lock(&device->cache);
  bool asks = device->view.has_gc_target;
  mp_gc_question question = {.reason = reason, .request = request};
  if (asks) question.memory = mp_usage(&device->view);
  mp_unlock(&device->cache);
  size_t target = asks ? mp_ask_gc_target(&device->view, &question) : 0;
  return target ? mp_collect(device, asking, reason, request, target, MP_FOREVER) : MOONPOOL_OK;
}

int mp_release_cache(mp_device *device, mp_stream *asking, mp_scope scope, bool is_retry) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  int status = mp_await_uses(&device->streams, asking, SIZE_MAX, MP_FOREVER);
  if (status || !mp_exclude_captures(&device->gpu, asking)) return status;
  mp_lock(&device->cache);
  bool divided = false;
  MP_EACH_IN_SCOPE (pool, &device->pools, scope) divided |= is_divided(device, pool);
  mp_unlock(&device->cache);
  if (divided) mp_fence_settle(&device->slow_path, UINT32_MAX, MP_FOREVER);
  mp_candidates candidates = {0};
  mp_lock(&device->cache);
  device->cache.ledger.counts.syncs++;
  device->cache.ledger.counts.retries += is_retry;
  MP_EACH_IN_SCOPE (pool, &device->pools, scope) {
    mp_forget_idle_stitches(&pool->arena);
    if (is_divided(device, pool)) mp_merge_settled(&device->pools, &pool->arena);
  }
  mp_list_candidates(&device->pools, scope, &candidates);
  for (size_t i = 0; i < candidates.count; i++) release(&candidates.items[i], SIZE_MAX);
  status = finish_release(device, scope, MP_FOREVER);
  free(candidates.items);
  mp_admit_captures(&device->gpu);
  return status;
}

int mp_trim_device(mp_device *device, size_t bytes) {
  mp_lock_slow_path(&device->slow_path);
  int status = mp_collect(device, NULL, MP_GC_TRIM, NULL, bytes, MP_FOREVER);
  mp_unlock_slow_path(&device->slow_path);
  return status;
}

int mp_empty_cache(mp_device *device, uint64_t pool) {
  mp_lock_slow_path(&device->slow_path);
  mp_log_mark(&device->cache, MP_EVENT_EMPTY_CACHE, pool);
  if (!pool) device->backing.mapping_refused = false;
  int status = mp_release_cache(device, NULL, (mp_scope){.forced = true, .only = pool, .with_host_pages = true}, false);
  mp_unlock_slow_path(&device->slow_path);
  return status ? status : mp_unless_lost(&device->cache, MOONPOOL_OK);
}
