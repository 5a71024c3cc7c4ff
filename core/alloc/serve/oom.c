/* What is known of a request that ran out of memory, and the message that says it. */
#include "alloc/serve/oom.h"

#include <stdio.h>

#include "alloc/backing/pages.h"
#include "alloc/backing/stitches.h"
#include "alloc/streams/walk.h"
#include "support/error.h"

static size_t releasable_bytes(const mp_block *block) {
  if (block->state != MP_IDLE) return 0;
  return mp_is_whole_segment(block) ? block->size : mp_whole_pages(block).size;
}

/* Takes what is not on the device out of a block. False if nothing is left. */
static bool count_apart(mp_oom_info *oom, const mp_block *block, bool is_mapped, moonpool_block *shown) {
  bool is_asleep = is_mapped && block->heap->arena->is_asleep;
  size_t away = is_asleep ? block->size : mp_host_bytes_of(block);
  shown->size -= away;
  size_t requested = block->state == MP_LIVE ? mp_excess(shown->requested, shown->size) : 0;
  *(is_asleep ? &oom->asleep_live : &oom->host_live) += requested;
  shown->requested -= requested;
  return shown->size;
}

mp_oom_report mp_gather_oom(const mp_pools *pools, const mp_oom_question *question) {
  MP_ASSERT(mp_holds_both_locks(&pools->default_pool.arena));
  const mp_request *request = question->miss.request;
  mp_oom_report oom = {*request,
                       {.size = request->size,
                        .stream = request->stream,
                        .pool = request->pool,
                        .time_us = mp_clock_ns(CLOCK_REALTIME) / 1000,
                        .capturing = question->capturing,
                        .free = question->free,
                        .limit = mp_limit_bytes(&pools->cache->ledger)},
                       .spill_refusal = question->spill_refusal,
                       .host_budget = question->host_budget};
  MP_EACH_SEGMENT (at, pools) {
    MP_EACH_BLOCK (block, at.edge) {
      if (block->state == MP_LENT) continue;
      moonpool_block shown = mp_describe_block(block, (mp_extent){0}, at.mapped);
      if (!count_apart(&oom.info, block, at.mapped, &shown)) continue;
      mp_add_to_parts(&oom.info, &shown, releasable_bytes(block));
      if (shown.pool && block->state == MP_IDLE) oom.pools_idle += block->size;
      if (shown.pool && block->state == MP_LIVE) oom.pools_live += block->requested;
    }
  }
  return oom;
}

void mp_explain_oom(mp_device *device, mp_oom_info *oom) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  if (device->allocator->host.take_census) device->allocator->host.take_census();
  mp_ledger *ledger = &device->cache.ledger;
  mp_lock(&device->cache);
  mp_sum_kinds(&device->census, &device->attribution, oom);
  const mp_step_log *log = &ledger->steps;
  oom->step = log->count ? log->records[log->count - 1].step : 0;
  oom->trend =
      mp_trend_of(log->records, log->count, oom->parts[MP_PART_LIVE] + oom->host_live + oom->asleep_live + oom->size,
                  oom->kinds[MP_HOLDS_OPTIMIZER] + oom->kinds[MP_HOLDS_GRADIENTS],
                  mp_excess(oom->kinds[MP_HOLDS_OPTIMIZER], log->first_state));
  if (ledger->last_oom.time_us == oom->time_us) ledger->last_oom = *oom; /* unless another thread's has come since */
  mp_unlock(&device->cache);
}

#define SIZE(bytes) mp_format_size(bytes).text

static void name_cause(const mp_oom_info *oom, size_t capacity, char *text, size_t room) {
  static const struct {
    const char *name, *where;
  } causes[] = {[MP_CAUSE_FRAGMENTATION] = {"fragmentation", "idle in split segments or lost to rounding"},
                [MP_CAUSE_OTHER_STREAMS] = {"other streams", "idle on them"},
                [MP_CAUSE_PENDING] = {"pending frees", "waiting for other streams"},
                [MP_CAUSE_PRIVATE_POOLS] = {"private pools", "idle in them"},
                [MP_CAUSE_LIVE] = {"live memory"},
                [MP_CAUSE_LIMIT] = {"the limit"},
                [MP_CAUSE_FOREIGN] = {"memory outside the allocator"}};
  mp_diagnosis found = mp_diagnose(oom, capacity, 0);
  const char *name = causes[found.cause].name;
  /* The rest of a pass through a model might not have fitted either. `why` finds that from the trace. */
  bool is_in_pass = oom->origin == MP_IN_FORWARD || oom->origin == MP_IN_BACKWARD;
  const char *idle = is_in_pass ? "likely cause" : "cause";
  if (found.cause == MP_CAUSE_FOREIGN) {
    snprintf(text, room, "cause is %s: other processes and CUDA hold %s", name, SIZE(found.foreign));
  } else if (found.shortfall) {
    snprintf(text, room, "cause is %s: the job needs at least %s more", name, SIZE(found.shortfall));
  } else if (found.cause == MP_CAUSE_LIVE) {
    snprintf(text, room, "cause is %s", name);
  } else if (oom->parts[MP_PART_RELEASABLE] > found.largest_idle_bytes) {
    snprintf(text, room, "%s is %s, beside %s that was not released", idle, name, SIZE(oom->parts[MP_PART_RELEASABLE]));
  } else {
    snprintf(text, room, "%s is %s: %s is %s", idle, name, SIZE(found.largest_idle_bytes), causes[found.cause].where);
  }
}

static void name_step(const mp_oom_info *oom, char *text, size_t room) {
  static const char *const places[MP_ORIGINS] = {[MP_IN_FORWARD] = " in forward",
                                                 [MP_IN_BACKWARD] = " in backward",
                                                 [MP_IN_OPTIMIZER] = " in the optimiser",
                                                 [MP_IN_OPTIMIZER_STATE] = " in the optimiser",
                                                 [MP_IN_LOADING] = " in loading"};
  const char *place = places[oom->origin] ? places[oom->origin] : "";
  const mp_trend *trend = &oom->trend;
  char pattern[128] = "";
  if (trend->pattern == MP_PATTERN_GROWTH) {
    snprintf(pattern, sizeof pattern, "; what stays live between steps has grown by %s since step %lld",
             SIZE(trend->growth), (long long)trend->first_step);
  } else if (trend->pattern == MP_PATTERN_SPIKE) {
    snprintf(pattern, sizeof pattern, ", which wants %s more than any before it",
             SIZE(mp_excess(trend->swing, trend->earlier_swing)));
  }
  if (oom->step) snprintf(text, room, " It ran out%s in step %lld%s.", place, (long long)oom->step + 1, pattern);
  if (!oom->step && oom->has_kinds) snprintf(text, room, " It ran out%s before any step had ended.", place);
}

/* The largest first, down to a hundredth of all that is live. */
static void name_kinds(mp_oom_info oom, char *text, size_t room) {
  size_t used = 0;
  for (;;) {
    size_t largest = 0;
    for (size_t kind = 0; kind < MP_HOLDING_KINDS; kind++)
      largest = oom.kinds[kind] > oom.kinds[largest] ? kind : largest;
    if (oom.kinds[largest] <= oom.parts[MP_PART_LIVE] / 100 ||
        (!used && largest == MP_HOLDS_OTHER && oom.kinds[largest] >= oom.parts[MP_PART_LIVE]))
      break;
    used += (size_t)snprintf(text + used, room - used, "%s%s %s", used ? ", " : " Live: ", mp_holding_labels[largest],
                             SIZE(oom.kinds[largest]));
    oom.kinds[largest] = 0;
  }
  snprintf(text + used, room - used, "%s", used ? "." : "");
}

static void name_away(const mp_oom_report *oom, char *text, size_t room) {
  static const char *const refusals[] = {[MP_HOST_IS_FULL] = " The host refused the pages for a spill.",
                                         [MP_NOT_MAPPABLE] = " The driver refused the addresses for a spill.",
                                         [MP_NOT_IN_PLAIN] = " Memory that must be plain cannot spill.",
                                         [MP_NOT_IN_POOL] = " A private pool cannot spill.",
                                         [MP_NOT_IN_CAPTURE] = " Nothing can spill during a graph capture."};
  size_t used = 0;
  if (oom->info.host_live)
    used += (size_t)snprintf(text, room, " Another %s is live in host pages.", SIZE(oom->info.host_live));
  if (oom->info.asleep_live)
    used += (size_t)snprintf(text + used, room - used, " Another %s is asleep.", SIZE(oom->info.asleep_live));
  if (oom->spill_refusal == MP_OVER_BUDGET) {
    snprintf(text + used, room - used, " The spill budget of %s has too little left.", SIZE(oom->host_budget));
  } else if (oom->spill_refusal) {
    snprintf(text + used, room - used, "%s", refusals[oom->spill_refusal]);
  }
}

void mp_describe_refusal(size_t size, int device, size_t capacity, size_t free_bytes, char *text, size_t room) {
  snprintf(text, room,
           "CUDA out of memory. Tried to allocate %s. GPU %d has a total capacity of %s of which %s is free.",
           SIZE(size), device, SIZE(capacity), SIZE(free_bytes));
}

/* Its first sentence is PyTorch's too. */
static void name_usage(const mp_oom_report *oom, const mp_memory *memory, const char *host, char *text, size_t room) {
  size_t used = 0;
  if (memory->limit != SIZE_MAX) used += (size_t)snprintf(text, room, " %s allowed;", SIZE(memory->limit));
  used += (size_t)snprintf(
      text + used, room - used,
      " Of the allocated memory %s is allocated by %.40s, and %s is reserved by %.40s but unallocated.",
      SIZE(mp_excess(memory->live, oom->info.host_live + oom->info.asleep_live)), host,
      SIZE(memory->idle + memory->pending), host);
  if (memory->pending)
    used +=
        (size_t)snprintf(text + used, room - used, " Of that, %s is pending on other streams.", SIZE(memory->pending));
  if (oom->pools_live || oom->pools_idle) {
    snprintf(text + used, room - used, " Private pools (e.g., CUDA Graphs) hold %s live and %s idle.",
             SIZE(oom->pools_live), SIZE(oom->pools_idle));
  }
}

void mp_describe_oom(const mp_oom_report *oom, const mp_memory *memory, const char *host, char *message, size_t room) {
  char refusal[192], usage[512], away[256] = "", cause[192], step[224] = "", kinds[MP_HOLDING_KINDS * 48];
  mp_describe_refusal(oom->request.size, memory->device, memory->capacity, oom->info.free, refusal, sizeof refusal);
  name_usage(oom, memory, host ? host : "moonpool", usage, sizeof usage);
  name_away(oom, away, sizeof away);
  name_cause(&oom->info, memory->capacity, cause, sizeof cause);
  name_step(&oom->info, step, sizeof step);
  name_kinds(oom->info, kinds, sizeof kinds);
  snprintf(message, room, "%s%s%s The %s.%s%s%s", refusal, usage, away, cause,
           oom->info.capturing ? " Nothing can be released during a graph capture." : "", step, kinds);
}
