/* Gathering the facts of a request that ran out of memory, and the plain start of its message. */
#include "alloc/serve/oom.h"

#include <stdio.h>

#include "alloc/backing/pages.h"
#include "alloc/backing/stitches.h"
#include "alloc/serve/holders.h"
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

static void divide(size_t size, size_t bytes, size_t *part, size_t *rest) {
  *part += mp_min(bytes, size);
  *rest += mp_excess(size, bytes);
}

static void add_to_parts(mp_oom_info *oom, const moonpool_block *block, bool is_common, size_t releasable) {
  if (block->state == MOONPOOL_LIVE) {
    divide(block->size, block->requested, &oom->live, &oom->rounding);
  } else if (block->state == MOONPOOL_PENDING) {
    oom->pending += block->size;
  } else if (block->pool && block->pool != oom->pool) {
    oom->private_pools += block->size;
  } else if (block->pool == oom->pool && !is_common && (uintptr_t)block->stream != oom->stream) {
    oom->other_streams += block->size;
  } else {
    divide(block->size, releasable, &oom->releasable, &oom->split);
  }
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
                        .limit = mp_limit_bytes(&pools->cache->ledger),
                        .lacked = question->by_limit ? 0 : mp_excess(question->needed, question->free)},
                       .spill_refusal = question->spill_refusal,
                       .host_budget = question->host_budget};
  MP_EACH_SEGMENT (at, pools) {
    MP_EACH_BLOCK (block, at.edge) {
      if (block->state == MP_LENT) continue;
      moonpool_block shown = mp_describe_block(block, (mp_extent){0}, at.mapped);
      if (!count_apart(&oom.info, block, at.mapped, &shown)) continue;
      add_to_parts(&oom.info, &shown, block->heap->stream == pools->streams->common, releasable_bytes(block));
      if (shown.pool && block->state == MP_IDLE) oom.pools_idle += block->size;
      if (shown.pool && block->state == MP_LIVE) oom.pools_live += block->requested;
    }
  }
  return oom;
}

#define SIZE(bytes) mp_format_size(bytes).text

void mp_describe_refusal(size_t size, int device, size_t capacity, size_t free_bytes, char *text, size_t room) {
  snprintf(text, room,
           "CUDA out of memory. Tried to allocate %s. GPU %d has a total capacity of %s of which %s is free.",
           SIZE(size), device, SIZE(capacity), SIZE(free_bytes));
}

/* These words are PyTorch's too. They are the whole message if Lua cannot run. */
static void describe_plainly(const mp_oom_info *oom, const mp_memory *memory, const char *host,
                             char message[MP_ERROR_CHARS]) {
  char refusal[192], allowed[48] = "";
  mp_describe_refusal(oom->size, memory->device, memory->capacity, oom->free, refusal, sizeof refusal);
  if (memory->limit != SIZE_MAX) snprintf(allowed, sizeof allowed, " %s allowed;", SIZE(memory->limit));
  snprintf(message, MP_ERROR_CHARS,
           "%s%s Of the allocated memory %s is allocated by %.40s, and %s is reserved by %.40s but unallocated.",
           refusal, allowed, SIZE(mp_excess(memory->live, oom->host_live + oom->asleep_live)), host,
           SIZE(memory->idle + memory->pending), host);
}

void mp_explain_oom(mp_device *device, const mp_oom_report *gathered, const mp_memory *memory,
                    char message[MP_ERROR_CHARS]) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  mp_oom_report report = *gathered, *oom = &report;
  oom->info.holders = mp_recall_holders(device, mp_excess(memory->capacity, oom->info.free + memory->reserved));
  const moonpool_host *host = &device->allocator->host;
  describe_plainly(&oom->info, memory, host->name ? host->name : "moonpool", message);
  if (host->take_census) host->take_census();
  mp_explainer *explainer = device->allocator->explainer;
  if (!explainer) return;

  mp_ledger *ledger = &device->cache.ledger;
  mp_live_tally tally = {0};
  mp_lock(&device->cache);
  mp_oom_facts facts = {oom, memory, ledger->steps, mp_copy_census_facts(&device->census)};
  if (facts.census.taken && mp_tally_live(&device->census, &device->attribution, oom->info.size, &tally))
    facts.tally = &tally;
  mp_unlock(&device->cache);

  char findings[MP_FINDINGS_CHARS] = "";
  explainer->explain(explainer, &facts, message, findings);
  mp_destroy_tally(&tally);
  mp_lock(&device->cache);
  bool is_last = ledger->last_oom.time_us == oom->info.time_us; /* Another thread's may have come since. */
  if (is_last) ledger->last_oom.holders = oom->info.holders;
  if (is_last) memcpy(ledger->last_oom.findings, findings, sizeof findings);
  mp_unlock(&device->cache);
}
