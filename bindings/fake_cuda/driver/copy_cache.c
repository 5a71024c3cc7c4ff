/* The few bytes that a device without backing keeps: those of small copies, until the next kernel.
 *
 * DistributedDataParallel sends shapes and bucket indices through the device, and stops if they come back as zeros. Any
 * kernel might have overwritten them, and a stale count is worse than a zero, so a kernel ends them all. */
#include <stdlib.h>
#include <string.h>

#include "bindings/fake_cuda/driver/driver.h"
#include "bindings/fake_cuda/fake_cuda.h"
#include "support/array.h"

enum { MOST_ENTRIES = 256 };

typedef struct {
  uintptr_t address;
  size_t size;
  char *bytes;
} cached_copy;

static cached_copy *entries; /* the oldest first */
static size_t room;
static atomic_size_t count;
/* The open spans of fake_cuda_keep_copies: in all, and of this thread. */
static atomic_int spans;
static _Thread_local int own_spans;

static void drop_first(size_t dropped) {
  for (size_t i = 0; i < dropped; i++) free(entries[i].bytes);
  count -= dropped;
  memmove(entries, entries + dropped, count * sizeof *entries);
}

/* The number of bytes that an entry shares with a range, and where they begin. */
static size_t overlap(const cached_copy *kept, uintptr_t address, size_t size, uintptr_t *first) {
  *first = mp_max(kept->address, address);
  return mp_excess(mp_min(kept->address + kept->size, address + size), *first);
}

void copy_cache_clear(void) {
  if (!count || spans) return;
  LISTS_LOCKED();
  drop_first(count);
}

void fake_cuda_keep_copies(int keep) {
  if (!keep && !own_spans) return;
  own_spans += keep ? 1 : -1;
  spans += keep ? 1 : -1;
  if (!keep) copy_cache_clear();
}

bool keeps_bytes(size_t size) { return backed || own_spans || size <= LARGEST_CACHED_COPY; }

void copy_cache_write(uintptr_t address, const void *bytes, size_t size) {
  LISTS_LOCKED();
  for (cached_copy *kept = entries; kept < entries + count; kept++) {
    uintptr_t first;
    size_t shared = overlap(kept, address, size, &first);
    if (shared) memset(kept->bytes + (first - kept->address), 0, shared);
  }
  if (!bytes || !keeps_bytes(size)) return;
  if (count >= MOST_ENTRIES && !spans) drop_first(1);
  char *copy = count < room || mp_array_enlarge(&entries, &room, count + 1, sizeof *entries) ? malloc(size) : NULL;
  if (copy) entries[count++] = (cached_copy){address, size, memcpy(copy, bytes, size)};
}

void copy_cache_read(uintptr_t address, void *bytes, size_t size) {
  if (size <= LARGEST_CACHED_COPY || !discard_pinned((uintptr_t)bytes, size)) memset(bytes, 0, size);
  LISTS_LOCKED();
  for (const cached_copy *kept = entries; kept < entries + count; kept++) {
    uintptr_t first;
    size_t shared = overlap(kept, address, size, &first);
    if (shared) memcpy((char *)bytes + (first - address), kept->bytes + (first - kept->address), shared);
  }
}
