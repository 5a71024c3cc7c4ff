/* The fake GPU's pinned host memory, and copies to and from it. Zeros are not copied, so that a region of any size can
 * sleep. */
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "support/error.h"
#include "tools/fake/fake_state.h"

enum { HOST_PAGE = 4096 };

static int by_identity(const void *left, const void *right) { return (left > right) - (left < right); }

static mp_outcome fake_host_room(mp_driver *driver, int device, mp_host_room *room) {
  FAKE_CALL(MP_CALL_HOST_ROOM);
  room->bytes = room->node_bytes = fake->options.host_bytes - fake->host_used_bytes;
  return MP_DRIVER_OK;
}

static mp_outcome fake_backup_create(mp_driver *driver, int device, size_t size, void **out) {
  FAKE_CALL(MP_CALL_BACKUP_CREATE);
  if (fake_forbid_in_capture(fake, device, MP_CALL_BACKUP_CREATE)) return MP_DRIVER_FAILED;
  if (size > fake->options.host_bytes - fake->host_used_bytes)
    return MP_FAIL(MP_DRIVER_NO_MEMORY, "the host is out of memory");
  fake_memory *backup = *out = fake_check_alloc(calloc(1, sizeof *backup));
  backup->extent.size = size;
  fake->host_used_bytes += size;
  fake_check_alloc(tsearch(backup, &fake->backups, by_identity));
  return MP_DRIVER_OK;
}

static void destroy_backup(void *item) {
  fake_memory *backup = item;
  if (backup->bytes) munmap(backup->bytes, backup->extent.size);
  free(backup);
}

static mp_outcome check_backup(mp_fake *fake, int device, mp_call call, const fake_memory *backup, size_t end) {
  if (!tfind(backup, &fake->backups, by_identity) || end > backup->extent.size)
    return fake_violation(fake, "%s of bytes that are in no backup", mp_call_names[call]);
  return fake_forbid_in_capture(fake, device, call);
}

static mp_outcome fake_backup_destroy(mp_driver *driver, int device, void *backup) {
  FAKE_CALL(MP_CALL_BACKUP_DESTROY);
  if (check_backup(fake, device, MP_CALL_BACKUP_DESTROY, backup, 0)) return MP_DRIVER_FAILED;
  fake->host_used_bytes -= ((fake_memory *)backup)->extent.size;
  tdelete(backup, &fake->backups, by_identity);
  destroy_backup(backup);
  return MP_DRIVER_OK;
}

static void copy_bytes(fake_memory *to, size_t to_offset, const fake_memory *from, size_t from_offset, size_t size) {
  static const char zeros[HOST_PAGE];
  for (size_t at = 0; (from->bytes || to->bytes) && at < size; at += HOST_PAGE) {
    size_t count = mp_min(HOST_PAGE, size - at);
    const char *source = from->bytes ? from->bytes + from_offset + at : zeros;
    if (memcmp(source, to->bytes ? to->bytes + to_offset + at : zeros, count) != 0)
      memcpy(fake_bytes_of(to) + to_offset + at, source, count);
  }
}

static mp_outcome copy(mp_fake *fake, int device, mp_call call, fake_extent rest, fake_memory *backup, size_t offset) {
  if (check_backup(fake, device, call, backup, offset + rest.size)) return MP_DRIVER_FAILED;
  while (rest.size) {
    const fake_range *range = fake_backing(fake, rest.address);
    if (!range || !(range->access >> device & 1))
      return fake_violation(fake, "%s at %#" PRIxPTR ", to which there is no access", mp_call_names[call],
                            rest.address);
    size_t within = rest.address - range->extent.address, size = mp_min(rest.size, range->extent.size - within);
    if (fake_conflicting_work(fake, (fake_extent){range->memory->extent.address + within, size}, device, NULL))
      return fake_violation(fake, "%s at %#" PRIxPTR " while there is work on it", mp_call_names[call], rest.address);
    if (call == MP_CALL_SAVE) copy_bytes(backup, offset, range->memory, within, size);
    if (call == MP_CALL_RESTORE) copy_bytes(range->memory, within, backup, offset, size);
    rest = (fake_extent){rest.address + size, rest.size - size};
    offset += size;
  }
  return MP_DRIVER_OK;
}

static mp_outcome fake_save(mp_driver *driver, int device, uintptr_t address, size_t size, void *backup) {
  FAKE_CALL(MP_CALL_SAVE);
  return copy(fake, device, MP_CALL_SAVE, (fake_extent){address, size}, backup, 0);
}

static mp_outcome fake_restore(mp_driver *driver, int device, uintptr_t address, size_t size, void *backup,
                               size_t offset) {
  FAKE_CALL(MP_CALL_RESTORE);
  return copy(fake, device, MP_CALL_RESTORE, (fake_extent){address, size}, backup, offset);
}

void fake_backups_init(mp_fake *fake) {
  fake->driver.host_room = fake_host_room;
  fake->driver.backup_create = fake_backup_create;
  fake->driver.backup_destroy = fake_backup_destroy;
  fake->driver.save = fake_save;
  fake->driver.restore = fake_restore;
}

void fake_backups_destroy(mp_fake *fake) { tdestroy(fake->backups, destroy_backup); }
