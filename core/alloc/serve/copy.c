/* Copying a device's state for those who look at it. */
#include "alloc/serve/copy.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "alloc/backing/stitches.h"
#include "alloc/policy/labels.h"
#include "alloc/streams/walk.h"
#include "support/error.h"

typedef struct {
  size_t segments, blocks, streams, events, stacks, frames;
} sizes;

static sizes count_items(const mp_device *device) {
  MP_ASSERT(mp_holds_lock(&device->cache));
  size_t segments = (size_t)mp_current(&device->cache.ledger.stats.of[MP_BOTH], MP_RESERVED)[MP_NUMBER];
  MP_EACH_POOL (pool, &device->pools) segments += pool->arena.stitches.count;
  return (sizes){segments,
                 device->cache.table.count,
                 device->streams.count,
                 mp_ring_count(&device->cache.ledger.ring) + 1,
                 device->attribution.stacks.list.count,
                 device->attribution.stacks.frames.count};
}

static mp_block_copy copy_block(const mp_census *census, const mp_block *block) {
  static const mp_copy_state states[] = {
      [MP_IDLE] = MP_COPY_IDLE, [MP_LIVE] = MP_COPY_LIVE, [MP_PENDING] = MP_COPY_PENDING, [MP_LENT] = MP_COPY_LENT};
  bool active = mp_is_active(block);
  const moonpool_holding *holding = mp_holding_of(census, block);
  return (mp_block_copy){block->address,
                         block->heap->stream->key,
                         block->size,
                         active ? block->requested : 0,
                         states[block->state],
                         active ? block->stack : 0,
                         holding ? holding->kind : 0,
                         holding ? holding->owner : NULL,
                         mp_host_bytes_of(block)};
}

static void copy_segment(const mp_census *census, mp_copy *copy, const mp_walk *at, mp_block_copy **next_block) {
  mp_segment_copy *segment = &copy->segments[copy->segment_count++];
  mp_copy_backing backing = at->stitch ? MP_COPY_STITCH : at->mapped ? MP_COPY_MAPPED : MP_COPY_PLAIN;
  *segment = (mp_segment_copy){backing,
                               at->edge->address,
                               .pool = mp_private_id(at->pool->id),
                               .small = at->edge->next->heap->kind == MP_SMALL,
                               .asleep = at->mapped && at->pool->arena.is_asleep,
                               .region = at->pool->arena.region ? at->pool->arena.region->label : 0};
  MP_EACH_BLOCK (block, at->edge) {
    *(*next_block)++ = copy_block(census, block);
    segment->size += block->size;
    segment->block_count++;
  }
}

static void fill(const mp_device *device, mp_copy *copy) {
  MP_ASSERT(mp_holds_lock(&device->cache));
  copy->streams[0] = 0; /* for marks, which have none */
  copy->last_oom = device->cache.ledger.last_oom;
  copy->census = mp_copy_census_facts(&device->census);
  copy->steps = device->cache.ledger.steps;
  copy->peak_live = mp_peak_live(&device->cache.ledger);
  copy->device = device->gpu.ordinal;
  copy->capacity = device->gpu.capacity;
  copy->host_limit = device->cache.ledger.host_limit;
  copy->phase = mp_phase_of(&device->view.state->names, device->cache.labels);
  copy->plain = device->view.state->plain;
  copy->max_split = device->view.state->max_split;
  copy->limit = mp_limit_bytes(&device->cache.ledger);
  mp_stacks_copy(&device->attribution.stacks, &copy->stacks);
  mp_block_copy *next_block = copy->blocks;
  MP_EACH_SEGMENT (at, &device->pools) copy_segment(&device->census, copy, &at, &next_block);
  for (uint32_t i = 0; i < device->streams.count; i++) copy->streams[i] = device->streams.all[i]->key;
  if (!copy->events) return;
  copy->event_count = mp_ring_copy(&device->cache.ledger.ring, copy->events);
  copy->dropped_events = device->cache.ledger.ring.written - copy->event_count;
}

/* So that none faults under the lock. Faults are most of a copy's cost, and Linux 5.14 can take them all in one call.
 */
static void touch_pages(char *room, size_t size) {
  size_t page = (size_t)getpagesize();
#ifdef MADV_POPULATE_WRITE
  size_t before = (uintptr_t)room % page;
  if (size > 16 * page && !madvise(room - before, before + size, MADV_POPULATE_WRITE)) return;
#endif
  for (size_t at = 0; at < size; at += page) ((volatile char *)room)[at] = 0;
}

static void *make_room(size_t count, size_t item_size) {
  void *room = reallocarray(NULL, count, item_size);
  if (room) touch_pages(room, count * item_size);
  return room;
}

static size_t with_margin(size_t count) { return count + count / 8 + 256; }

/* Room is made outside the lock, and made again if the device has outgrown it meanwhile. */
int mp_copy_device(mp_device *device, bool with_events, mp_copy *out) {
  for (;;) {
    mp_lock(&device->cache);
    sizes room = count_items(device);
    size_t most_events = device->cache.ledger.ring.most + 1;
    mp_unlock(&device->cache);
    room = (sizes){with_margin(room.segments), with_margin(room.blocks),
                   with_margin(room.streams),  mp_min(most_events, 2 * with_margin(room.events)),
                   with_margin(room.stacks),   with_margin(room.frames)};
    *out = (mp_copy){0};
    out->segments = make_room(room.segments, sizeof *out->segments);
    out->blocks = make_room(room.blocks, sizeof *out->blocks);
    out->streams = make_room(room.streams, sizeof *out->streams);
    out->events = with_events ? make_room(room.events, sizeof *out->events) : NULL;
    out->stacks.list.items = make_room(room.stacks, sizeof *out->stacks.list.items);
    out->stacks.frames.items = make_room(room.frames, sizeof *out->stacks.frames.items);
    out->stacks.index = NULL;
    if (!out->segments || !out->blocks || !out->streams || (with_events && !out->events) || !out->stacks.list.items ||
        !out->stacks.frames.items) {
      mp_copy_destroy(out);
      return MP_NO_HOST_MEMORY();
    }

    mp_lock(&device->cache);
    sizes now = count_items(device);
    bool fits = now.segments <= room.segments && now.blocks <= room.blocks && now.streams <= room.streams &&
                (!with_events || now.events <= room.events) && now.stacks <= room.stacks && now.frames <= room.frames;
    if (fits) fill(device, out);
    mp_ring clock = device->cache.ledger.ring;
    mp_unlock(&device->cache);
    if (fits) {
      mp_ring_date(&clock, out->events, out->event_count);
      return MOONPOOL_OK;
    }
    mp_copy_destroy(out);
  }
}
