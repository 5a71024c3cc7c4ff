/* The state that the parts of the fake GPU share. One mutex guards it all, and the functions here need it held. */
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "tools/fake/fake.h"

typedef struct {
  uintptr_t address;
  size_t size;
} fake_extent;

/* Physical memory: a page, or what is behind a plain segment. It has addresses of its own, which are never reused. */
typedef struct fake_memory {
  fake_extent extent;
  int device, references;
  int handles; /* those of a page's references that are not mappings */
  bool on_host, imported, exported, was_mapped;
  mp_fake_page_facts facts;
  char *bytes;              /* a host mapping, or NULL until it is used */
  _Atomic size_t *tally;    /* see mp_fake_tally */
  struct fake_memory *next; /* among the orphans */
} fake_memory;

/* A plain segment, a reservation (which has no memory), or a mapping. */
typedef struct {
  fake_extent extent;
  int device;
  fake_memory *memory;
  uint64_t access; /* a bit for each device */
  uint64_t serial; /* of a segment or a reservation, from 1 */
  bool may_sleep;  /* A reservation has held a region's block. */
  bool host_access;
} fake_range;

static inline uintptr_t fake_end_of(const fake_range *range) { return range->extent.address + range->extent.size; }

typedef struct {
  fake_range *items; /* by address */
  size_t count, room;
} fake_ranges;

/* Bytes that are side by side both in address and physically. */
typedef struct {
  uintptr_t address;
  fake_extent physical;
} fake_piece;

static inline bool fake_overlap(fake_extent a, fake_extent b) {
  return a.size && b.size && a.address < b.address + b.size && b.address < a.address + a.size;
}

typedef struct fake_work {
  struct fake_work *next;
  uint64_t serial, due;
  fake_piece piece;
  struct fake_stream *after; /* It cannot finish before this stream's work up to `after_serial` has. */
  uint64_t after_serial;
  uint64_t sleeper_span; /* In a graph, for a block that may sleep: its reservation, where a wake puts other pages. */
} fake_work;

typedef struct fake_stream {
  struct fake_stream *next;
  uintptr_t handle;
  uint64_t lag;
  fake_work *first, *last; /* outstanding */
  size_t depth;            /* how much that is */
  fake_work *graph;        /* what it captured last */
  uint64_t follows;        /* its new work comes after all work up to this serial */
  bool stalled, capturing, invalidated, destroyed, listed;
} fake_stream;

typedef struct {
  size_t used_bytes, peak_bytes, charged_bytes, foreign_bytes, shared_peak_bytes;
  size_t tallied_bytes, peak_untallied_bytes, peak_with_charges_bytes;
  fake_stream *streams;    /* A destroyed one may be left out once it has no work. */
  void *streams_by_handle; /* all of them, for tsearch */
  uint64_t clock, memory_calls;
  int mutating_threads; /* inside calls that change its memory */
  bool lost;
} fake_device;

struct mp_fake {
  mp_driver driver;
  mp_fake_options options;
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  fake_device devices[MP_MAX_DEVICES];

  fake_ranges spans, mappings; /* A span is a plain segment or a reservation. */
  uintptr_t next_physical;
  size_t host_used_bytes;
  void *backups;        /* a tsearch tree */
  void *pages;          /* a tsearch tree of the fake_memory that handles name */
  void *owned, *claims; /* tsearch trees: physical extents, and the blocks that own them */
  size_t sleepers;      /* the blocks that may sleep */
  fake_memory *orphans; /* pages that only their exports keep */
  int page_file;        /* -1 until a page is exported */
  uint64_t pages_opened, pages_unmapped;
  void *events; /* a tsearch tree */
  size_t event_count;
  uint64_t serial, spans_made, late_queries;
  uint64_t recorded; /* the serial when an event was last recorded */

  uint64_t calls[MP_CALL_ANY + 1];
  bool held[MP_CALL_ANY + 1];
  int blocked_threads;
  struct {
    mp_outcome outcome;
    uint64_t skip, times;
  } faults[MP_CALL_ANY + 1];

  bool (*holds_lock)(void *context);
  void *lock_context;
  pid_t process;

  size_t violations;
  char first_violation[256];
};

static inline void fake_unlock(mp_fake **fake) { pthread_mutex_unlock(&(*fake)->mutex); }

/* Holds the mutex until the end of the scope. */
#define FAKE_LOCKED(fake) \
  __attribute__((cleanup(fake_unlock), unused)) mp_fake *locked_ = (pthread_mutex_lock(&(fake)->mutex), (fake))

/* Opens a driver call: defines `fake`, takes the mutex, and returns an injected failure. */
#define FAKE_CALL(call)                                     \
  mp_fake *fake = (mp_fake *)driver;                        \
  FAKE_LOCKED(fake);                                        \
  mp_outcome entered = fake_enter_call(fake, device, call); \
  if (entered) return entered

/* A file calls only those that are declared above it. */

/* fake_calls.c */
mp_outcome fake_enter_call(mp_fake *fake, int device, mp_call call);

/* Reports a violation, and returns the failure that the call should. */
MP_PRINTF(2) mp_outcome fake_violation(mp_fake *fake, const char *format, ...);

/* Lets go of the mutex until something changes. False once `deadline_ns` has passed. */
bool fake_block(mp_fake *fake, int64_t deadline_ns);

/* A fake that has lost part of its state could vouch for nothing, so it does not go on without host memory. */
void *fake_check_alloc(void *memory);

/* fake_ranges.c */
/* For tsearch and bsearch: overlapping extents, and structs that begin with them, are equal. */
int fake_compare_extents(const void *left, const void *right);
/* An index; the count if there is no such range. */
size_t fake_first_ending_after(const fake_ranges *ranges, uintptr_t address);
/* The first range that overlaps these addresses, or NULL. */
fake_range *fake_first_within(const fake_ranges *ranges, uintptr_t address, size_t size);
void fake_insert_range(fake_ranges *ranges, fake_range range);
void fake_erase_ranges(fake_ranges *ranges, fake_range *first, size_t count);
/* The plain segment or mapping that holds an address, or NULL. */
const fake_range *fake_backing(const mp_fake *fake, uintptr_t address);
/* Takes the next piece off the front of `rest`. False at the end, or where `device` has no access. */
bool fake_next_piece(const mp_fake *fake, int device, fake_extent *rest, fake_piece *piece);

/* fake_streams.c */
void fake_streams_destroy(mp_fake *fake);
fake_stream *fake_stream_of(mp_fake *fake, int device, uintptr_t handle);
/* Finishes a stream's work up to `serial`, unless a stall holds it back. */
void fake_finish_through(fake_stream *stream, uint64_t serial);
fake_work *fake_queue_work(mp_fake *fake, fake_stream *stream, uint64_t due, fake_piece piece);
/* A stream of any device with unfinished work through these addresses. */
const fake_stream *fake_work_at(const mp_fake *fake, fake_extent addresses);
/* A stream with unfinished work on these physical bytes that the new work of `user` would race with. */
const fake_stream *fake_conflicting_work(const mp_fake *fake, fake_extent physical, int device,
                                         const fake_stream *user);
/* Invalidates the device's open captures, if any, and returns a failure then. */
mp_outcome fake_forbid_in_capture(mp_fake *fake, int device, mp_call call);
mp_outcome fake_forbid_on_captured(mp_fake *fake, fake_stream *stream, mp_call call);

/* fake_owners.c */
void fake_owners_destroy(mp_fake *fake);
/* Reports a violation if these addresses lead to a live block or to outstanding work. */
void fake_check_unused(mp_fake *fake, fake_extent addresses, const char *action, bool may_sleep);
/* Blocks that were asleep at these addresses own the bytes that are there now. */
void fake_wake_claims(mp_fake *fake, fake_extent addresses);
/* The host mapping that holds some memory's bytes. */
char *fake_bytes_of(fake_memory *memory);

/* fake_backups.c */
void fake_backups_init(mp_fake *fake);
void fake_backups_destroy(mp_fake *fake);

/* fake_page_file.c */
/* A new descriptor for a page, or -1. */
int fake_export_page(mp_fake *fake, fake_memory *page);
/* Gives the size, the bytes and the kind of the page that a descriptor stands for. False if it stands for none. */
bool fake_map_export(int file, fake_memory *page);
/* Discards an exported page's bytes. False, with nothing done, while any process has a descriptor or an import of it.
 */
bool fake_end_export(const mp_fake *fake, const fake_memory *page);

/* fake_memory.c */
void fake_memory_init(mp_fake *fake);
void fake_memory_destroy(mp_fake *fake);

/* fake_events.c */
void fake_events_init(mp_fake *fake);
