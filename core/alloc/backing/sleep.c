/* Taking the pages from under an arena's addresses, and putting others there. */
#include "alloc/backing/sleep.h"

#include "alloc/backing/pages.h"
#include "alloc/backing/plan.h"
#include "support/error.h"

size_t mp_page_bytes(const mp_arena *arena, bool on_host) {
  size_t bytes = 0;
  for (size_t at = 0; at < arena->pages.count; at++)
    bytes += arena->pages.items[at].on_host == on_host ? arena->pages.items[at].size : 0;
  return bytes;
}

/* A stitched block's bytes are at home too. */
int mp_back_up_arena(mp_arena *arena) {
  MP_ASSERT(mp_holds_slow_path(arena->backing->slow_path) && mp_is_closed(arena) && !arena->is_asleep);
  mp_gpu *gpu = arena->backing->gpu;
  MP_EACH (segment, arena->segments) {
    if (!segment->range) continue;
    if (!MP_MAKE_ROOM(&arena->backups, 1)) return MP_NO_HOST_MEMORY();
    mp_backup backup = {{segment->edge.address, segment->edge.size}};
    mp_outcome outcome = MP_DRIVE(gpu, backup_create, backup.extent.size, &backup.bytes);
    if (outcome == MP_DRIVER_NO_MEMORY) return MOONPOOL_ERROR_HOST_MEMORY;
    if (outcome) return mp_driver_error(outcome);
    arena->backups.items[arena->backups.count++] = backup;
    outcome = MP_DRIVE(gpu, save, backup.extent.address, backup.extent.size, backup.bytes);
    if (outcome) return mp_driver_error(outcome == MP_DRIVER_NO_MEMORY ? MP_DRIVER_FAILED : outcome);
  }
  return MOONPOOL_OK;
}

/* A segment has at least one page. */
size_t mp_count_sleep_releases(const mp_arena *arena) {
  return arena->stitches.count + 2 * arena->pages.count + mp_max(arena->backups.count, arena->pages.count);
}

void mp_drop_backups(mp_arena *arena) {
  while (arena->backups.count) {
    void *bytes = arena->backups.items[--arena->backups.count].bytes;
    mp_defer_release(arena->backing, (mp_release_call){MP_DESTROY_BACKUP, (uintptr_t)bytes}, 0);
  }
}

/* What the driver has of an arena. Pages are made first, and then mapped at home and in stitches, all in order. */
typedef struct {
  size_t pages, mapped_bytes;
} progress;

static void unmap_some(mp_arena *arena, mp_extent mapping, size_t *bytes) {
  mapping.size = mp_min(mapping.size, *bytes);
  if (mapping.size) mp_defer_release(arena->backing, (mp_release_call){MP_UNMAP, mapping.address, mapping.size}, 0);
  *bytes -= mapping.size;
}

static void give_back(mp_arena *arena, progress done) {
  MP_EACH (segment, arena->segments) {
    if (segment->range) unmap_some(arena, (mp_extent){segment->edge.address, segment->edge.size}, &done.mapped_bytes);
  }
  for (size_t at = 0; at < arena->stitches.count; at++)
    unmap_some(arena, mp_stitch_mapping(arena->stitches.items[at].stitch), &done.mapped_bytes);
  for (size_t at = 0; at < done.pages; at++)
    mp_defer_release(arena->backing, mp_release_of(&arena->pages.items[at]), 0);
}

static size_t set_asleep(mp_arena *arena, bool is_asleep) {
  size_t on_host = mp_page_bytes(arena, true), all = on_host + mp_page_bytes(arena, false);
  mp_ledger *ledger = &arena->cache->ledger;
  mp_lock(arena->cache);
  arena->is_asleep = is_asleep;
  ledger->host_bytes += is_asleep ? -on_host : on_host;
  ledger->asleep_bytes += is_asleep ? all : -all;
  mp_unlock(arena->cache);
  return all;
}

size_t mp_put_arena_to_sleep(mp_arena *arena) {
  MP_ASSERT(mp_holds_slow_path(arena->backing->slow_path) && mp_is_closed(arena) && !arena->is_asleep);
  give_back(arena, (progress){arena->pages.count, SIZE_MAX});
  return set_asleep(arena, true);
}

static mp_outcome map_runs(mp_arena *arena, const mp_extent *runs, size_t count, uintptr_t address, progress *done) {
  mp_outcome outcome = MP_DRIVER_OK;
  size_t mapped = 0;
  for (size_t i = 0; !outcome && i < count; i++) {
    mp_extent run = mp_pages_under(arena, runs[i]);
    outcome = mp_map_pages(arena, &arena->pages.items[mp_page_index(arena, run.address)], run.size, address, &mapped);
  }
  done->mapped_bytes += mapped;
  return outcome;
}

static mp_outcome map_again(mp_arena *arena, progress *done) {
  mp_outcome outcome = MP_DRIVER_OK;
  while (!outcome && done->pages < arena->pages.count) {
    outcome = mp_create_page(arena->backing->gpu, &arena->pages.items[done->pages]);
    done->pages += !outcome;
  }
  MP_EACH (segment, arena->segments) {
    mp_extent home = {segment->edge.address, segment->edge.size};
    if (!outcome && segment->range) outcome = map_runs(arena, &home, 1, home.address, done);
  }
  for (size_t at = 0; !outcome && at < arena->stitches.count; at++) {
    const mp_stitch *stitch = arena->stitches.items[at].stitch;
    outcome = map_runs(arena, stitch->runs, stitch->run_count, stitch->reservation.address, done);
  }
  return outcome ? outcome : mp_arena_set_access(arena, arena->backing->users);
}

/* Pages whose blocks were freed meanwhile may have gone. */
static mp_outcome restore(mp_arena *arena, const mp_backup *backup) {
  mp_outcome outcome = MP_DRIVER_OK;
  const mp_page *page = arena->pages.items + mp_page_index(arena, backup->extent.address);
  while (!outcome && page < arena->pages.items + arena->pages.count && page->address < MP_END(&backup->extent)) {
    const mp_block *edge = &page->segment->edge;
    outcome = MP_DRIVE(arena->backing->gpu, restore, edge->address, edge->size, backup->bytes,
                       edge->address - backup->extent.address);
    page = arena->pages.items + mp_page_index(arena, MP_END(edge));
  }
  return outcome;
}

int mp_wake_arena(mp_arena *arena) {
  MP_ASSERT(mp_holds_slow_path(arena->backing->slow_path) && mp_is_closed(arena) && arena->is_asleep);
  progress done = {0};
  mp_outcome outcome = map_again(arena, &done);
  for (size_t at = 0; !outcome && at < arena->backups.count; at++) outcome = restore(arena, &arena->backups.items[at]);
  if (outcome) {
    give_back(arena, done);
    return outcome == MP_DRIVER_NO_MEMORY ? MOONPOOL_ERROR_OOM : mp_driver_error(outcome);
  }
  set_asleep(arena, false);
  return MOONPOOL_OK;
}
