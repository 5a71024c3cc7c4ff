/* The public functions that show the host where blocks lie, let it place one, and check them. */
#include "alloc/api/lookup.h"
#include "alloc/backing/pages.h"
#include "alloc/serve/check.h"
#include "alloc/serve/hot.h"
#include "alloc/serve/place.h"
#include "alloc/streams/walk.h"

static bool is_edge(const mp_block *block) { return block->state == MP_EDGE || block->state == MP_OPEN_EDGE; }

int moonpool_find_block(moonpool *allocator, void *ptr, moonpool_block *out) {
  MP_REQUIRE_USABLE(allocator);
  MP_REQUIRE_STRUCT(out);
  mp_block **link;
  mp_device *device = mp_lock_owner(allocator, (uintptr_t)ptr, &link);
  if (!device) return mp_not_live("moonpool_find_block", ptr);
  const mp_block *block = *link, *segment = block;
  bool mapped = block->marks & MP_STITCHED || mp_is_mapped(block->heap->arena, block->address);
  while (!mapped && !is_edge(segment)) segment = segment->prev;
  *out = mp_describe_block(block, (mp_extent){segment->address, segment->size}, mapped);
  mp_unlock(&device->cache);
  return MOONPOOL_OK;
}

/* As in a snapshot, each byte is shown once, and a segment has one stream. */
static void show_blocks(const mp_block *edge, bool mapped, moonpool_visit_fn *visit, void *context) {
  mp_extent run = {0};
  MP_EACH_BLOCK (block, edge) {
    if (block->state == MP_LENT) continue;
    if (block->address >= MP_END(&run)) {
      run = (mp_extent){block->address, 0};
      for (const mp_block *next = block; next != edge && next->state != MP_LENT; next = next->next) {
        if (next->heap->stream != block->heap->stream) break;
        run.size += next->size;
      }
    }
    moonpool_block shown = mp_describe_block(block, run, mapped);
    visit(context, &shown);
  }
}

int moonpool_walk(moonpool *allocator, int ordinal, moonpool_visit_fn *visit, void *context) {
  MP_OPEN(allocator, ordinal);
  if (!visit) return MP_MISUSE("moonpool_walk needs a function");
  mp_lock(&device->cache);
  MP_EACH_SEGMENT (at, &device->pools) show_blocks(at.edge, at.mapped, visit, context);
  visit(context, NULL);
  mp_unlock(&device->cache);
  return MOONPOOL_OK;
}

int moonpool_alloc_at(moonpool *allocator, int ordinal, size_t size, void *stream, void *address) {
  MP_OPEN(allocator, ordinal);
  if (!size || size > MP_SIZE_MAX || (uintptr_t)address % MP_BLOCK_UNIT)
    return MP_MISUSE("moonpool_alloc_at needs some bytes, and an address that is a multiple of 512");
  int status = mp_place(device, size, stream, (uintptr_t)address);
  return status == MOONPOOL_ERROR_MISUSE
             ? MP_MISUSE("moonpool_alloc_at: %zu bytes at %p are not idle on that stream", size, address)
             : status;
}

int moonpool_check(moonpool *allocator) {
  MP_REQUIRE_USABLE(allocator);
  MP_EACH_DEVICE (device, allocator) {
    int status = mp_check_invariants(device);
    if (status) return status;
  }
  return MOONPOOL_OK;
}
