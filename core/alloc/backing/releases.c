/* The driver calls that give memory back. */
#include "alloc/backing/releases.h"

#include "alloc/sync/fence.h"

void mp_defer_release(mp_backing *backing, mp_release_call release, uint32_t epoch) {
  MP_ASSERT(mp_holds_slow_path(backing->slow_path) && backing->releases.count < backing->releases.room);
  backing->releases.items[backing->releases.count++] = release;
  if (epoch > backing->releases_epoch) backing->releases_epoch = epoch;
}

static mp_outcome perform(mp_backing *backing, mp_release_call release) {
  if (release.call == MP_RETURN) {
    mp_segment *segment = (mp_segment *)(uintptr_t)release.what;
    segment->next = backing->slow_path->returns;
    backing->slow_path->returns = segment;
    return MP_DRIVER_OK;
  }
  if (release.call == MP_UNRESERVE) return MP_DRIVE(backing->gpu, unreserve, release.what, release.size);
  if (release.call == MP_DESTROY_BACKUP) return MP_DRIVE(backing->gpu, backup_destroy, (void *)(uintptr_t)release.what);
  if (release.call == MP_FREE) return MP_DRIVE_COUNTED(backing->gpu, free, release.what);
  if (release.call == MP_UNMAP) return MP_DRIVE_COUNTED(backing->gpu, unmap, release.what, release.size);
  return MP_DRIVE_COUNTED(backing->gpu, page_release, release.what);
}

int mp_flush_releases(mp_backing *backing, int64_t timeout_us) {
  MP_ASSERT(mp_holds_slow_path(backing->slow_path));
  if (!backing->releases.count) return MOONPOOL_OK;
  mp_outcome outcome = mp_fence_settle(backing->slow_path, backing->releases_epoch, timeout_us);
  size_t done = 0;
  while (!outcome && done < backing->releases.count) {
    outcome = perform(backing, backing->releases.items[done]);
    done += !outcome;
  }
  MP_SHIFT(&backing->releases, done, -(ptrdiff_t)done);
  if (!outcome || outcome == MP_DRIVER_NOT_READY || outcome == MP_DRIVER_SHUTDOWN) return MOONPOOL_OK;
  return mp_driver_error(outcome == MP_DRIVER_NO_MEMORY ? MP_DRIVER_FAILED : outcome);
}

void mp_flush_last_releases(mp_backing *backing) {
  for (size_t at = 0; at < backing->releases.count; at++) perform(backing, backing->releases.items[at]);
  backing->releases.count = 0;
}

size_t mp_deferred_bytes(const mp_backing *backing) {
  MP_ASSERT(mp_holds_slow_path(backing->slow_path));
  size_t bytes = 0;
  for (const mp_release_call *release = backing->releases.items;
       release && release < backing->releases.items + backing->releases.count; release++) {
    if (release->call != MP_UNMAP && release->call != MP_UNRESERVE) bytes += release->size;
  }
  return bytes;
}
