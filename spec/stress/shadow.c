/* A second opinion on who owns each physical byte. */
#include "shadow.h"

#include <string.h>

#include "trial.h"

enum { MOST_SPANS = 8192, MOST_EVENTS = 1024, MOST_PAGES = 4096, ALL_STREAMS = -1 };

const uintptr_t stream_handles[STREAMS] = {0, 0x1000, 0x2000, MP_STREAM_PER_THREAD};

/* Physical bytes of a live block, or of a freed one on which a stream may still have work. Time counts frees. */
typedef struct {
  uintptr_t begin, end;
  enum { LIVE, FREED_BY_OWNER, RECORDED } kind;
  int owner, device, stream;
  uint64_t freed_at;
  bool owner_is_done;
} span;

typedef struct {
  void *handle;
  int stream;
  uint64_t recorded_at, follows;
} event;

static struct {
  mp_fake *fake;
  mp_driver real;
  bool stream_fences;
  void (*on_wait)(int64_t timeout_us);
  uint64_t now, follows[DEVICES][STREAMS]; /* A stream's new work comes after all of its device's up to then. */
  size_t span_count, event_count, page_count;
} shadow;
static span spans[MOST_SPANS], pages[MOST_PAGES];
static event events[MOST_EVENTS];

static void add(span added) {
  REQUIRE(shadow.span_count < MOST_SPANS, "the shadow is full");
  spans[shadow.span_count++] = added;
}

static bool overlap(const span *a, const span *b) { return a->begin < b->end && b->begin < a->end; }

uintptr_t shadow_physical(uintptr_t address) {
  mp_fake_place place = mp_fake_locate(shadow.fake, address);
  return place.size ? place.physical + (address - place.base) : 0;
}

/* ---- Blocks ---- */

static void take(span taken) {
  for (size_t at = shadow.span_count; at--;) {
    span old = spans[at];
    if (!overlap(&old, &taken)) continue;
    REQUIRE(old.kind != LIVE, "the shadow finds bytes with two owners");
    REQUIRE(old.kind != RECORDED, "the shadow finds bytes reused before a recorded stream is known to be done");
    REQUIRE(
        old.stream == taken.stream || old.owner_is_done || old.freed_at <= shadow.follows[taken.device][taken.stream],
        "the shadow finds bytes that changed stream without a fence");
    spans[at] = spans[--shadow.span_count]; /* Whoever waits for the new owner waits for the old. */
    if (old.begin < taken.begin)
      add((span){old.begin, taken.begin, old.kind, 0, old.device, old.stream, old.freed_at, old.owner_is_done});
    if (taken.end < old.end)
      add((span){taken.end, old.end, old.kind, 0, old.device, old.stream, old.freed_at, old.owner_is_done});
  }
  add(taken);
}

void shadow_own(int owner, int device, int stream, uintptr_t address, size_t size) {
  span run = {.kind = LIVE, .owner = owner, .device = device, .stream = stream};
  for (size_t part; size; address += part, size -= part) {
    mp_fake_place place = mp_fake_locate(shadow.fake, address);
    REQUIRE(place.size && place.device == device, "the shadow finds a block without its device's memory behind it");
    uintptr_t physical = place.physical + (address - place.base);
    part = mp_min(size, place.base + place.size - address);
    if (physical != run.end) {
      if (run.end) take(run);
      run.begin = physical;
    }
    run.end = physical + part;
  }
  take(run);
}

void shadow_disown(int owner, unsigned users) {
  shadow.now++;
  for (size_t at = shadow.span_count; at--;) {
    span *freed = &spans[at];
    if (freed->kind != LIVE || freed->owner != owner) continue;
    freed->kind = FREED_BY_OWNER;
    freed->freed_at = shadow.now;
    for (int user = 0; users >> user; user++) {
      if (users >> user & 1)
        add((span){freed->begin, freed->end, RECORDED, 0, user / STREAMS, user % STREAMS, shadow.now});
    }
  }
}

static void require_unused(span released) {
  for (size_t at = 0; at < shadow.span_count; at++)
    REQUIRE(!overlap(&spans[at], &released), "the shadow finds bytes released before all work is known to be done");
}

void shadow_release(uintptr_t address, size_t size) {
  uintptr_t physical = shadow_physical(address);
  require_unused((span){physical, physical + size});
}

/* ---- What the driver tells the allocator ---- */

/* An event on the owner's stream does not free its bytes for others, since a job may have forgotten record_stream.
 * Under stream fences it frees them for other streams, but still not for release. */
static void learn(int device, int stream, uint64_t time) {
  for (size_t at = shadow.span_count; at--;) {
    span *old = &spans[at];
    if (old->kind == LIVE || old->device != device || old->freed_at > time) continue;
    old->owner_is_done |= shadow.stream_fences && old->stream == stream;
    if (stream == ALL_STREAMS || (old->kind == RECORDED && old->stream == stream))
      spans[at] = spans[--shadow.span_count];
  }
}

static int stream_of(uintptr_t handle) {
  int stream = 0;
  while (stream < STREAMS && stream_handles[stream] != handle) stream++;
  REQUIRE(stream < STREAMS, "the driver is given a stream that the job does not have");
  return stream;
}

static event *event_of(void *handle) {
  for (size_t at = 0; at < shadow.event_count; at++) {
    if (events[at].handle == handle) return &events[at];
  }
  REQUIRE(shadow.event_count < MOST_EVENTS, "the shadow is full");
  events[shadow.event_count] = (event){handle};
  return &events[shadow.event_count++];
}

static mp_outcome hear_record(mp_driver *driver, int device, void *handle, uintptr_t stream) {
  mp_outcome outcome = shadow.real.record(driver, device, handle, stream);
  if (!outcome)
    *event_of(handle) = (event){handle, stream_of(stream), shadow.now, shadow.follows[device][stream_of(stream)]};
  return outcome;
}

static mp_outcome hear_record_all(mp_driver *driver, int device, void *handle) {
  mp_outcome outcome = shadow.real.record_all(driver, device, handle);
  if (!outcome) *event_of(handle) = (event){handle, ALL_STREAMS, shadow.now};
  return outcome;
}

static mp_outcome hear_wait(mp_driver *driver, int device, void *handle, int64_t timeout_us) {
  if (timeout_us) shadow.on_wait(timeout_us);
  mp_outcome outcome = shadow.real.wait(driver, device, handle, timeout_us);
  if (!outcome) learn(device, event_of(handle)->stream, event_of(handle)->recorded_at);
  if (!outcome && shadow.stream_fences) learn(device, ALL_STREAMS, event_of(handle)->follows);
  return outcome;
}

static mp_outcome hear_stream_wait(mp_driver *driver, int device, uintptr_t stream, void *handle) {
  mp_outcome outcome = shadow.real.stream_wait(driver, device, stream, handle);
  const event *awaited = event_of(handle);
  if (!outcome && awaited->stream == ALL_STREAMS) shadow.follows[device][stream_of(stream)] = awaited->recorded_at;
  if (!outcome && shadow.stream_fences) mp_fake_follow(shadow.fake, device, stream, handle);
  return outcome;
}

static mp_outcome hear_synchronize(mp_driver *driver, int device) {
  shadow.on_wait(MP_FOREVER);
  mp_outcome outcome = shadow.real.synchronize(driver, device);
  if (!outcome || outcome == MP_DRIVER_STICKY)
    learn(device, ALL_STREAMS, shadow.now); /* A lost context runs nothing. */
  return outcome;
}

static mp_outcome hear_free(mp_driver *driver, int device, uintptr_t address) {
  mp_fake_place place = mp_fake_locate(shadow.fake, address);
  mp_outcome outcome = shadow.real.free(driver, device, address);
  if (!outcome) require_unused((span){place.physical, place.physical + place.size});
  return outcome;
}

/* The fake's handle for a page is its physical address. */
static mp_outcome note_page(mp_outcome outcome, const uint64_t *page, size_t size) {
  REQUIRE(shadow.page_count < MOST_PAGES, "the shadow is full");
  if (!outcome) pages[shadow.page_count++] = (span){*page, *page + size};
  return outcome;
}

static mp_outcome hear_page_create(mp_driver *driver, int device, size_t size, uint64_t *page) {
  return note_page(shadow.real.page_create(driver, device, size, page), page, size);
}

static mp_outcome hear_host_page_create(mp_driver *driver, int device, size_t size, uint64_t *page) {
  return note_page(shadow.real.host_page_create(driver, device, size, page), page, size);
}

static mp_outcome hear_page_release(mp_driver *driver, int device, uint64_t page) {
  mp_outcome outcome = shadow.real.page_release(driver, device, page);
  for (size_t at = shadow.page_count; !outcome && at--;) {
    if (pages[at].begin != page) continue;
    require_unused(pages[at]);
    pages[at] = pages[--shadow.page_count];
    break;
  }
  return outcome;
}

void shadow_begin(mp_fake *fake, void (*on_wait)(int64_t timeout_us)) {
  mp_driver *driver = mp_fake_driver(fake);
  memset(&shadow, 0, sizeof shadow);
  shadow.fake = fake;
  shadow.real = *driver;
  shadow.on_wait = on_wait;
  driver->record = hear_record;
  driver->record_all = hear_record_all;
  driver->wait = hear_wait;
  driver->stream_wait = hear_stream_wait;
  driver->synchronize = hear_synchronize;
  driver->free = hear_free;
  driver->page_create = hear_page_create;
  driver->host_page_create = hear_host_page_create;
  driver->page_release = hear_page_release;
}

void shadow_allow_stream_fences(void) { shadow.stream_fences = true; }
