/* Who owns the fake GPU's physical bytes, and what they hold. */
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tools/fake/fake_state.h"

typedef struct owned {
  fake_extent physical; /* first */
  uintptr_t block;
  struct owned *next;
} owned;

typedef struct {
  fake_extent addresses; /* first */
  owned *pieces;         /* none while it is asleep */
  int device;
  bool may_sleep;
} claim;

static void *find(void *const *tree, fake_extent extent) {
  void **found = tfind(&extent, tree, fake_compare_extents);
  return found ? *found : NULL;
}

static void claim_piece(mp_fake *fake, claim *block, fake_extent physical, int device, const fake_stream *stream) {
  uintptr_t address = block->addresses.address;
  const owned *other = find(&fake->owned, physical);
  if (other) {
    fake_violation(fake, "block %#" PRIxPTR " shares physical bytes with live block %#" PRIxPTR, address, other->block);
    return;
  }
  const fake_stream *conflicting = !stream ? NULL : fake_conflicting_work(fake, physical, device, stream);
  if (conflicting) {
    fake_violation(fake,
                   "block %#" PRIxPTR " is handed to stream %" PRIuPTR " while stream %" PRIuPTR " has work on it",
                   address, stream->handle, conflicting->handle);
  }
  owned *piece = fake_check_alloc(malloc(sizeof *piece));
  *piece = (owned){physical, address, block->pieces};
  block->pieces = piece;
  fake_check_alloc(tsearch(piece, &fake->owned, fake_compare_extents));
}

static void check_host_access(mp_fake *fake, fake_extent block) {
  const fake_ranges *mappings = &fake->mappings;
  for (size_t at = fake_first_ending_after(mappings, block.address);
       fake->host_used_bytes && at < mappings->count && fake_overlap(mappings->items[at].extent, block); at++) {
    if (!mappings->items[at].memory->on_host || mappings->items[at].host_access) continue;
    fake_violation(fake, "block %#" PRIxPTR " has host pages that the CPU cannot use", block.address);
    return;
  }
}

void mp_fake_claim(mp_fake *fake, int device, uintptr_t handle, uintptr_t address, size_t size) {
  FAKE_LOCKED(fake);
  fake_extent rest = {address, size};
  const claim *other = find(&fake->claims, rest);
  if (other) {
    fake_violation(fake, "block %#" PRIxPTR " overlaps live block %#" PRIxPTR, address, other->addresses.address);
    return;
  }
  claim *block = fake_check_alloc(malloc(sizeof *block));
  *block = (claim){rest, NULL, device};
  fake_check_alloc(tsearch(block, &fake->claims, fake_compare_extents));
  check_host_access(fake, rest);
  const fake_stream *stream = fake_stream_of(fake, device, handle);
  const fake_range *start = fake_backing(fake, address);
  for (fake_piece piece; start && start->device == device && fake_next_piece(fake, device, &rest, &piece);) {
    claim_piece(fake, block, piece.physical, device, stream);
  }
  if (rest.size)
    fake_violation(fake, "block %#" PRIxPTR " is not memory of device %d that it can use", address, device);
}

static void disown(mp_fake *fake, claim *block) {
  for (owned *piece; (piece = block->pieces);) {
    block->pieces = piece->next;
    tdelete(piece, &fake->owned, fake_compare_extents);
    free(piece);
  }
}

void mp_fake_unclaim(mp_fake *fake, uintptr_t address) {
  FAKE_LOCKED(fake);
  claim *block = find(&fake->claims, (fake_extent){address, 1});
  if (!block || block->addresses.address != address) return;
  disown(fake, block);
  fake->sleepers -= block->may_sleep;
  tdelete(block, &fake->claims, fake_compare_extents);
  free(block);
}

void mp_fake_allow_sleep(mp_fake *fake, uintptr_t address) {
  FAKE_LOCKED(fake);
  claim *block = find(&fake->claims, (fake_extent){address, 1});
  fake->sleepers += block && !block->may_sleep;
  if (block) block->may_sleep = true;
  fake_range *span = fake_first_within(&fake->spans, address, 1);
  if (block && span) span->may_sleep = true;
}

/* Visits each claim that overlaps these addresses. True if every visit was. */
static bool each_claim(mp_fake *fake, fake_extent within, bool (*visit)(mp_fake *, claim *)) {
  claim *block = within.size ? find(&fake->claims, within) : NULL;
  if (!block) return true;
  uintptr_t end = block->addresses.address + block->addresses.size;
  bool below =
      each_claim(fake, (fake_extent){within.address, mp_excess(block->addresses.address, within.address)}, visit);
  bool above = each_claim(fake, (fake_extent){end, mp_excess(within.address + within.size, end)}, visit);
  return visit(fake, block) && below && above;
}

static bool fall_asleep(mp_fake *fake, claim *block) {
  if (block->may_sleep) disown(fake, block);
  return block->may_sleep;
}

static bool own_again(mp_fake *fake, claim *block) {
  fake_extent rest = block->pieces ? (fake_extent){0} : block->addresses;
  for (fake_piece piece; fake_next_piece(fake, block->device, &rest, &piece);)
    claim_piece(fake, block, piece.physical, block->device, NULL);
  return true;
}

void fake_wake_claims(mp_fake *fake, fake_extent addresses) {
  if (fake->sleepers) each_claim(fake, addresses, own_again);
}

void fake_check_unused(mp_fake *fake, fake_extent addresses, const char *action, bool may_sleep) {
  if (may_sleep ? !each_claim(fake, addresses, fall_asleep) : find(&fake->claims, addresses) != NULL) {
    fake_violation(fake, "%#" PRIxPTR " is %s with a live block in it", addresses.address, action);
  }
  const fake_stream *user = fake_work_at(fake, addresses);
  if (user) {
    fake_violation(fake, "%#" PRIxPTR " is %s while stream %" PRIuPTR " has work on it", addresses.address, action,
                   user->handle);
  }
}

bool mp_fake_can_access(mp_fake *fake, int device, uintptr_t address, size_t size) {
  FAKE_LOCKED(fake);
  fake_extent rest = {address, size};
  for (fake_piece piece; fake_next_piece(fake, device, &rest, &piece);) continue;
  return !rest.size;
}

char *fake_bytes_of(fake_memory *memory) {
  if (memory->bytes) return memory->bytes;
  void *bytes =
      mmap(NULL, memory->extent.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return memory->bytes = fake_check_alloc(bytes == MAP_FAILED ? NULL : bytes);
}

void *mp_fake_host_bytes(mp_fake *fake, uintptr_t address) {
  FAKE_LOCKED(fake);
  const fake_range *range = fake_backing(fake, address);
  return range ? fake_bytes_of(range->memory) : NULL;
}

static void copy(mp_fake *fake, uintptr_t address, const char *from, char *to, size_t size) {
  FAKE_LOCKED(fake);
  for (size_t done = 0, count; done < size; done += count) {
    const fake_range *range = fake_backing(fake, address + done);
    if (!range || !range->access) {
      fake_violation(fake, "a copy at %#" PRIxPTR ", to which there is no access", address + done);
      return;
    }
    size_t offset = address + done - range->extent.address;
    count = mp_min(size - done, range->extent.size - offset);
    char *kept = fake_bytes_of(range->memory) + offset;
    memcpy(to ? to + done : kept, from ? from + done : kept, count);
  }
}

void mp_fake_write(mp_fake *fake, uintptr_t address, const void *bytes, size_t size) {
  copy(fake, address, bytes, NULL, size);
}

void mp_fake_read_back(mp_fake *fake, uintptr_t address, void *bytes, size_t size) {
  copy(fake, address, NULL, bytes, size);
}

void fake_owners_destroy(mp_fake *fake) {
  tdestroy(fake->owned, free);
  tdestroy(fake->claims, free);
}
