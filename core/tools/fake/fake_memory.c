/* The fake GPU's memory: capacity, plain segments, and the driver's rules for pages and mappings. */
#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/error.h"
#include "tools/fake/fake_state.h"

static uintptr_t place_span(mp_fake *fake, int device, size_t size, fake_memory *memory) {
  uintptr_t address = MP_FAKE_FIRST_ADDRESS;
  size_t alignment = mp_max(fake->options.granularity, MP_SEGMENT_UNIT);
  for (size_t at = 0; at < fake->spans.count && fake->spans.items[at].extent.address < address + size; at++) {
    address = mp_round_up(fake_end_of(&fake->spans.items[at]), alignment);
  }
  fake_insert_range(&fake->spans, (fake_range){{address, size}, device, memory, UINT64_MAX, ++fake->spans_made});
  return address;
}

/* ---- Physical memory ---- */

_Thread_local _Atomic size_t *mp_fake_tally;

/* Tells other processes what this one holds, or is about to, and returns what all hold together. */
static size_t post_bytes(mp_fake *fake, int device, size_t more_bytes) {
  const fake_device *d = &fake->devices[device];
  size_t own_bytes = d->used_bytes + d->charged_bytes + more_bytes;
  return own_bytes + (fake->options.share_device ? fake->options.share_device(device, own_bytes) : d->foreign_bytes);
}

static void destroy_memory(mp_fake *fake, fake_memory *memory) {
  if (memory->tally) {
    *memory->tally -= memory->extent.size;
    fake->devices[memory->device].tallied_bytes -= memory->extent.size;
  }
  if (!memory->imported && memory->on_host) fake->host_used_bytes -= memory->extent.size;
  if (!memory->imported && !memory->on_host) fake->devices[memory->device].used_bytes -= memory->extent.size;
  post_bytes(fake, memory->device, 0);
  if (memory->bytes) munmap(memory->bytes, memory->extent.size);
  free(memory);
}

static void collect_orphans(mp_fake *fake) {
  for (fake_memory **link = &fake->orphans, *page; (page = *link);) {
    if (fake_end_export(fake, page)) {
      *link = page->next;
      destroy_memory(fake, page);
    } else {
      link = &page->next;
    }
  }
}

static size_t free_bytes_of(mp_fake *fake, int device) {
  collect_orphans(fake);
  return mp_excess(fake->options.capacity_bytes, post_bytes(fake, device, 0));
}

/* Another process may take the same bytes at the same time, so each looks again after it has posted its own. */
static bool take_bytes(mp_fake *fake, int device, size_t size) {
  if (size > free_bytes_of(fake, device)) return false;
  size_t total_bytes = post_bytes(fake, device, size);
  if (total_bytes > fake->options.capacity_bytes) {
    post_bytes(fake, device, 0);
    return false;
  }
  fake->devices[device].shared_peak_bytes = mp_max(fake->devices[device].shared_peak_bytes, total_bytes);
  return true;
}

static fake_memory *new_memory(mp_fake *fake, int device, size_t size) {
  fake_memory *memory = fake_check_alloc(malloc(sizeof *memory));
  *memory = (fake_memory){.extent = {fake->next_physical, size}, .device = device, .references = 1};
  fake->next_physical += size;
  return memory;
}

static void update_peaks(fake_device *d) {
  d->peak_bytes = mp_max(d->peak_bytes, d->used_bytes);
  d->peak_untallied_bytes = mp_max(d->peak_untallied_bytes, d->used_bytes - d->tallied_bytes);
  d->peak_with_charges_bytes = mp_max(d->peak_with_charges_bytes, d->used_bytes + d->charged_bytes);
}

static fake_memory *make_memory(mp_fake *fake, int device, size_t size) {
  if (!take_bytes(fake, device, size)) return MP_FAIL(NULL, "the device is out of memory");
  fake_device *d = &fake->devices[device];
  d->used_bytes += size;
  fake_memory *memory = new_memory(fake, device, size);
  memory->tally = mp_fake_tally;
  if (memory->tally) {
    *memory->tally += size;
    d->tallied_bytes += size;
  }
  update_peaks(d);
  return memory;
}

static void drop_reference(mp_fake *fake, fake_memory *memory) {
  if (--memory->references) return;
  if (memory->exported && !fake_end_export(fake, memory)) {
    memory->next = fake->orphans;
    fake->orphans = memory;
  } else {
    destroy_memory(fake, memory);
  }
}

static mp_outcome fake_open(mp_driver *driver, int device, mp_device_facts *facts) {
  FAKE_CALL(MP_CALL_OPEN);
  *facts = (mp_device_facts){fake->options.capacity_bytes, fake->options.no_mapping ? 0 : fake->options.granularity};
  snprintf(facts->card.uuid, sizeof facts->card.uuid, "fa4e%016" PRIx64 "%012x", fake->options.card_serial, device);
  return MP_DRIVER_OK;
}

static mp_outcome fake_available(mp_driver *driver, int device, size_t *free_bytes) {
  FAKE_CALL(MP_CALL_AVAILABLE);
  *free_bytes = free_bytes_of(fake, device);
  return MP_DRIVER_OK;
}

/* Devices are linked in fours, as on a board. */
static mp_outcome fake_serves_peer(mp_driver *driver, int device, int peer, bool *reachable) {
  FAKE_CALL(MP_CALL_SERVES_PEER);
  *reachable = device / 4 == peer / 4;
  return MP_DRIVER_OK;
}

/* ---- Plain segments ---- */

static mp_outcome fake_alloc(mp_driver *driver, int device, size_t size, uintptr_t *address) {
  FAKE_CALL(MP_CALL_ALLOC);
  if (!size) return fake_violation(fake, "alloc of zero bytes");
  fake_memory *memory = make_memory(fake, device, mp_round_up(mp_min(size, SIZE_MAX / 2), MP_SEGMENT_UNIT));
  if (!memory) return MP_DRIVER_NO_MEMORY;
  *address = place_span(fake, device, memory->extent.size, memory);
  return MP_DRIVER_OK;
}

/* Like unmap, it never waits, since a caller may not count on a real driver to. */
static mp_outcome fake_free(mp_driver *driver, int device, uintptr_t address) {
  FAKE_CALL(MP_CALL_FREE);
  fake_range *segment = fake_first_within(&fake->spans, address, 1);
  if (!segment || !segment->memory || segment->extent.address != address || segment->device != device) {
    return fake_violation(fake, "free of %#" PRIxPTR ", which is no segment of device %d", address, device);
  }
  if (fake_forbid_in_capture(fake, device, MP_CALL_FREE)) return MP_DRIVER_FAILED;
  fake_check_unused(fake, segment->extent, "released", false);
  drop_reference(fake, segment->memory);
  fake_erase_ranges(&fake->spans, segment, 1);
  return MP_DRIVER_OK;
}

void mp_fake_share(mp_fake *fake, uintptr_t address) {
  FAKE_LOCKED(fake);
  const fake_range *span = fake_first_within(&fake->spans, address, 1);
  if (!span || !span->memory) fake_violation(fake, "%#" PRIxPTR " is shared, but is in no plain segment", address);
}

uintptr_t mp_fake_import(mp_fake *fake, int device, size_t size) {
  FAKE_LOCKED(fake);
  fake_memory *memory = new_memory(fake, device, size);
  memory->imported = true;
  return place_span(fake, device, size, memory);
}

mp_fake_place mp_fake_locate(mp_fake *fake, uintptr_t address) {
  FAKE_LOCKED(fake);
  const fake_range *range = fake_backing(fake, address);
  if (!range) return (mp_fake_place){0};
  const fake_range *span = fake_first_within(&fake->spans, address, 1);
  return (mp_fake_place){.base = range->extent.address,
                         .span = span->serial,
                         .span_base = span->extent.address,
                         .span_size = span->extent.size,
                         .physical = range->memory->extent.address,
                         .size = range->extent.size,
                         .device = range->device,
                         .plain = range == span,
                         .imported = range->memory->imported,
                         .on_host = range->memory->on_host,
                         .location = range->memory->facts.location,
                         .host_access = range->host_access};
}

/* ---- Pages and mappings ---- */

#define MAPPING_CALL(call, address, size)                     \
  FAKE_CALL(call);                                            \
  entered = check_mapping(fake, device, call, address, size); \
  if (entered) return entered

static mp_outcome check_mapping(mp_fake *fake, int device, mp_call call, uintptr_t address, size_t size) {
  if (fake->options.no_mapping)
    return fake_violation(fake, "%s on a device that cannot map memory", mp_call_names[call]);
  if (!size || size % fake->options.granularity || address % fake->options.granularity) {
    return fake_violation(fake, "%s of %zu bytes at %#" PRIxPTR " is off the granularity", mp_call_names[call], size,
                          address);
  }
  /* The rest involve no stream, and PyTorch makes them during a capture too. */
  return call == MP_CALL_UNMAP || call == MP_CALL_UNRESERVE ? fake_forbid_in_capture(fake, device, call) : MP_DRIVER_OK;
}

static mp_outcome fake_reserve(mp_driver *driver, int device, size_t size, uintptr_t *address) {
  MAPPING_CALL(MP_CALL_RESERVE, 0, size);
  *address = place_span(fake, device, size, NULL);
  return MP_DRIVER_OK;
}

static mp_outcome fake_unreserve(mp_driver *driver, int device, uintptr_t address, size_t size) {
  MAPPING_CALL(MP_CALL_UNRESERVE, address, size);
  fake_range *span = fake_first_within(&fake->spans, address, 1);
  if (!span || span->memory || span->extent.address != address || span->extent.size != size) {
    return fake_violation(fake, "unreserve of %#" PRIxPTR ", which is no whole reservation", address);
  }
  if (fake_first_within(&fake->mappings, address, size))
    return fake_violation(fake, "unreserve of addresses that are mapped");
  fake_erase_ranges(&fake->spans, span, 1);
  return MP_DRIVER_OK;
}

/* A page's handle is its physical address. It takes over one of the page's references. */
static uint64_t add_handle(mp_fake *fake, fake_memory *memory) {
  if (!memory->handles++) fake_check_alloc(tsearch(memory, &fake->pages, fake_compare_extents));
  return memory->extent.address;
}

static void drop_handle(mp_fake *fake, fake_memory *memory) {
  if (!--memory->handles) tdelete(memory, &fake->pages, fake_compare_extents);
  drop_reference(fake, memory);
}

static mp_outcome fake_page_create(mp_driver *driver, int device, size_t size, uint64_t *page) {
  MAPPING_CALL(MP_CALL_PAGE_CREATE, 0, size);
  fake_memory *memory = make_memory(fake, device, size);
  if (!memory) return MP_DRIVER_NO_MEMORY;
  *page = add_handle(fake, memory);
  return MP_DRIVER_OK;
}

static mp_outcome fake_host_page_create(mp_driver *driver, int device, size_t size, uint64_t *page) {
  MAPPING_CALL(MP_CALL_HOST_PAGE_CREATE, 0, size);
  if (fake->options.no_host_pages) return MP_FAIL(MP_DRIVER_UNSUPPORTED, "the driver has no host pages");
  if (size > fake->options.host_bytes - fake->host_used_bytes)
    return MP_FAIL(MP_DRIVER_NO_MEMORY, "the host is out of memory");
  fake_memory *memory = new_memory(fake, device, size);
  memory->on_host = true;
  fake->host_used_bytes += size;
  *page = add_handle(fake, memory);
  return MP_DRIVER_OK;
}

static fake_memory *find_page(mp_fake *fake, uint64_t page) {
  fake_memory **found = tfind(&(fake_extent){page, 1}, &fake->pages, fake_compare_extents);
  if (found && (*found)->extent.address == page) return *found;
  fake_violation(fake, "a page is used that was released, or never made");
  return NULL;
}

static mp_outcome fake_page_release(mp_driver *driver, int device, uint64_t page) {
  MAPPING_CALL(MP_CALL_PAGE_RELEASE, 0, fake->options.granularity);
  fake_memory *memory = find_page(fake, page);
  if (!memory || (memory->was_mapped && fake_forbid_in_capture(fake, device, MP_CALL_PAGE_RELEASE)))
    return MP_DRIVER_FAILED;
  drop_handle(fake, memory);
  return MP_DRIVER_OK;
}

static mp_outcome fake_map(mp_driver *driver, int device, uintptr_t address, size_t size, uint64_t page) {
  MAPPING_CALL(MP_CALL_MAP, address, size);
  fake_memory *memory = find_page(fake, page);
  if (!memory) return MP_DRIVER_FAILED;
  const fake_range *span = fake_first_within(&fake->spans, address, 1);
  if (size != memory->extent.size) return fake_violation(fake, "map of part of a page");
  if (!span || span->memory || address + size > fake_end_of(span))
    return fake_violation(fake, "map outside a reservation");
  if (fake_first_within(&fake->mappings, address, size)) return fake_violation(fake, "map over another mapping");
  memory->references++;
  memory->was_mapped = true;
  fake_insert_range(&fake->mappings, (fake_range){{address, size}, memory->device, memory});
  return MP_DRIVER_OK;
}

/* The mappings that tile these addresses exactly, within one reservation; or none, with a violation. */
static size_t whole_mappings(mp_fake *fake, mp_call call, uintptr_t address, size_t size, fake_range **first) {
  const fake_range *span = fake_first_within(&fake->spans, address, 1);
  size_t at = fake_first_ending_after(&fake->mappings, address), count = 0;
  uintptr_t next = address;
  while (next < address + size && at + count < fake->mappings.count &&
         fake->mappings.items[at + count].extent.address == next) {
    next = fake_end_of(&fake->mappings.items[at + count++]);
  }
  if (next == address + size && span && next <= fake_end_of(span)) {
    *first = &fake->mappings.items[at];
    return count;
  }
  fake_violation(fake, "%s of %zu bytes at %#" PRIxPTR ", which are not whole mappings", mp_call_names[call], size,
                 address);
  return 0;
}

static mp_outcome fake_set_access(mp_driver *driver, int device, uintptr_t address, size_t size, uint64_t devices) {
  MAPPING_CALL(MP_CALL_SET_ACCESS, address, size);
  fake_range *first;
  size_t count = whole_mappings(fake, MP_CALL_SET_ACCESS, address, size, &first);
  for (size_t i = 0; i < count; i++) first[i].access |= devices;
  fake_wake_claims(fake, (fake_extent){address, size});
  fake->pages_opened += count;
  return count ? MP_DRIVER_OK : MP_DRIVER_FAILED;
}

static mp_outcome fake_set_host_access(mp_driver *driver, int device, uintptr_t address, size_t size) {
  MAPPING_CALL(MP_CALL_SET_HOST_ACCESS, address, size);
  fake_range *first;
  size_t count = whole_mappings(fake, MP_CALL_SET_HOST_ACCESS, address, size, &first);
  for (size_t i = 0; i < count; i++) {
    if (!first[i].memory->on_host) return fake_violation(fake, "the CPU is given access to a page of the device");
    first[i].host_access = true;
  }
  fake->pages_opened += count;
  return count ? MP_DRIVER_OK : MP_DRIVER_FAILED;
}

static mp_outcome fake_unmap(mp_driver *driver, int device, uintptr_t address, size_t size) {
  MAPPING_CALL(MP_CALL_UNMAP, address, size);
  fake_range *first;
  size_t count = whole_mappings(fake, MP_CALL_UNMAP, address, size, &first);
  if (!count) return MP_DRIVER_FAILED;
  fake_check_unused(fake, (fake_extent){address, size}, "unmapped", true);
  for (size_t i = 0; i < count; i++) drop_reference(fake, first[i].memory);
  fake_erase_ranges(&fake->mappings, first, count);
  fake->pages_unmapped += count;
  return MP_DRIVER_OK;
}

/* ---- Sharing pages ---- */

uint64_t mp_fake_retain_page(mp_fake *fake, uintptr_t address) {
  FAKE_LOCKED(fake);
  const fake_range *mapping = fake_first_within(&fake->mappings, address, 1);
  if (!mapping) return 0;
  mapping->memory->references++;
  return add_handle(fake, mapping->memory);
}

void mp_fake_set_page_facts(mp_fake *fake, uint64_t page, mp_fake_page_facts facts) {
  FAKE_LOCKED(fake);
  fake_memory *memory = find_page(fake, page);
  if (memory) memory->facts = facts;
}

mp_fake_page_facts mp_fake_read_page_facts(mp_fake *fake, uint64_t page) {
  FAKE_LOCKED(fake);
  const fake_memory *memory = find_page(fake, page);
  return memory ? memory->facts : (mp_fake_page_facts){0};
}

mp_outcome mp_fake_export_page(mp_fake *fake, uint64_t page, int *file) {
  FAKE_LOCKED(fake);
  fake_memory *memory = find_page(fake, page);
  if (!memory || !memory->facts.exportable) return MP_DRIVER_FAILED;
  *file = fake_export_page(fake, memory);
  return MP_DRIVER_OK;
}

uint64_t mp_fake_import_page(mp_fake *fake, int device, int file) {
  FAKE_LOCKED(fake);
  fake_memory theirs;
  if (!fake_map_export(file, &theirs)) return 0;
  fake_memory *memory = new_memory(fake, device, theirs.extent.size);
  memory->imported = true;
  memory->on_host = theirs.on_host;
  memory->facts = theirs.facts;
  memory->bytes = theirs.bytes;
  return add_handle(fake, memory);
}

void mp_fake_collect_exports(mp_fake *fake) {
  FAKE_LOCKED(fake);
  collect_orphans(fake);
}

/* ---- The whole ---- */

bool mp_fake_charge(mp_fake *fake, int device, size_t bytes) {
  FAKE_LOCKED(fake);
  bool fits = take_bytes(fake, device, bytes);
  if (fits) fake->devices[device].charged_bytes += bytes;
  update_peaks(&fake->devices[device]);
  return fits;
}

void mp_fake_refund(mp_fake *fake, int device, size_t bytes) {
  FAKE_LOCKED(fake);
  fake->devices[device].charged_bytes -= bytes;
  post_bytes(fake, device, 0);
}

void mp_fake_set_foreign(mp_fake *fake, int device, size_t bytes) {
  FAKE_LOCKED(fake);
  fake->devices[device].foreign_bytes = bytes;
}

void fake_memory_init(mp_fake *fake) {
  fake->next_physical = MP_SEGMENT_UNIT;
  fake->page_file = -1;
  fake->driver.open = fake_open;
  fake->driver.available = fake_available;
  fake->driver.serves_peer = fake_serves_peer;
  fake->driver.alloc = fake_alloc;
  fake->driver.free = fake_free;
  fake->driver.reserve = fake_reserve;
  fake->driver.unreserve = fake_unreserve;
  fake->driver.page_create = fake_page_create;
  fake->driver.host_page_create = fake_host_page_create;
  fake->driver.page_release = fake_page_release;
  fake->driver.map = fake_map;
  fake->driver.set_access = fake_set_access;
  fake->driver.set_host_access = fake_set_host_access;
  fake->driver.unmap = fake_unmap;
}

void fake_memory_destroy(mp_fake *fake) {
  fake_ranges *lists[] = {&fake->spans, &fake->mappings};
  for (size_t i = 0; i < MP_COUNT(lists); i++) {
    for (size_t at = 0; at < lists[i]->count; at++) {
      if (lists[i]->items[at].memory) drop_reference(fake, lists[i]->items[at].memory);
    }
    free(lists[i]->items);
  }
  while (fake->pages) {
    fake_memory *page = *(fake_memory **)fake->pages;
    tdelete(page, &fake->pages, fake_compare_extents);
    page->references = 1; /* Only handles are left, and they go together. */
    drop_reference(fake, page);
  }
  for (fake_memory *page; (page = fake->orphans);) {
    fake->orphans = page->next;
    destroy_memory(fake, page);
  }
  if (fake->page_file >= 0) close(fake->page_file);
}
