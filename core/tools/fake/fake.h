/* A strict fake GPU. Memory is address space and accounting; work says which stream uses which bytes. What a real
 * device would punish with a race, an invalidated capture or an error, this one also reports as a violation.
 *
 * Its clock counts launches. Any thread may make any call. */
#pragma once

#include "device/driver.h"

typedef struct mp_fake mp_fake;

/* Address order breaks ties between free blocks, so it must repeat from run to run: first fit, ascending from here. */
#define MP_FAKE_FIRST_ADDRESS ((uintptr_t)0x200000000000)

typedef struct {
  int devices;
  size_t capacity_bytes; /* of each */
  size_t host_bytes;     /* for host pages and backups: by default 1 TiB */
  bool no_host_pages;
  uint64_t lag;         /* work finishes this many launches after its own */
  size_t granularity;   /* by default 2 MiB */
  bool no_mapping;      /* no virtual memory management */
  bool unseen_captures; /* The allocator may not know of a capture, so during one only CUDA's rules bind it. */
  bool old_driver;      /* no context-wide events */
  /* How long a call that is held, or waits for a stalled stream, gives other threads to end that. Then it reports a
   * hang and goes on. With 0, a wait with a time-out returns at once. */
  int64_t patience_us;
  size_t queue_depth; /* A stream with this much work outstanding finishes the oldest. By default there is no bound. */
  /* Hears of each violation, under the fake's mutex. Violations of one rule have the same `rule` pointer. */
  void (*on_violation)(const char *rule, const char *text);
  /* Hears what this process holds on a device, under the fake's mutex, and returns what other processes hold there. */
  size_t (*share_device)(int device, size_t own_bytes);
  uint64_t card_serial; /* Processes whose fakes have the same one take their cards for the same. By default its pid. */
} mp_fake_options;

typedef enum {
  MP_CALL_OPEN,
  MP_CALL_AVAILABLE,
  MP_CALL_SERVES_PEER,
  MP_CALL_ALLOC,
  MP_CALL_FREE,
  MP_CALL_RESERVE,
  MP_CALL_UNRESERVE,
  MP_CALL_PAGE_CREATE,
  MP_CALL_HOST_PAGE_CREATE,
  MP_CALL_PAGE_RELEASE,
  MP_CALL_MAP,
  MP_CALL_SET_ACCESS,
  MP_CALL_SET_HOST_ACCESS,
  MP_CALL_UNMAP,
  MP_CALL_EVENT_CREATE,
  MP_CALL_EVENT_DESTROY,
  MP_CALL_RECORD,
  MP_CALL_RECORD_ALL,
  MP_CALL_QUERY,
  MP_CALL_WAIT,
  MP_CALL_STREAM_WAIT,
  MP_CALL_SYNCHRONIZE,
  MP_CALL_IS_CAPTURING,
  MP_CALL_HOST_ROOM,
  MP_CALL_BACKUP_CREATE,
  MP_CALL_BACKUP_DESTROY,
  MP_CALL_SAVE,
  MP_CALL_RESTORE,
  MP_CALL_ANY,
} mp_call;

/* By mp_call, and ending in NULL. */
extern const char *const mp_call_names[];

mp_fake *mp_fake_create(const mp_fake_options *options);
void mp_fake_destroy(mp_fake *fake);
mp_driver *mp_fake_driver(mp_fake *fake);

/* ---- What the job does ---- */

/* Set while a thread makes driver calls for the job itself. The rules that bind only the allocator are off then: what
 * it may not do during a capture, and that one thread at a time changes a device's memory. */
extern _Thread_local bool mp_fake_for_job;

/* Says that the allocator handed these bytes to `stream`. The device must have access to them, and the physical
 * bytes behind them must have no other owner and be free of other streams' work. The CPU must have access to those
 * in host pages. */
void mp_fake_claim(mp_fake *fake, int device, uintptr_t stream, uintptr_t address, size_t size);
void mp_fake_unclaim(mp_fake *fake, uintptr_t address);
/* Says that a claimed block is in a region, so that its pages may be unmapped. Work on it is a violation meanwhile. */
void mp_fake_allow_sleep(mp_fake *fake, uintptr_t address);

/* Queues work that uses these bytes (or none), and moves the clock. */
void mp_fake_launch(mp_fake *fake, int device, uintptr_t stream, uintptr_t address, size_t size);

/* Makes a stream's later work wait for an event that was recorded on a stream of any device. */
void mp_fake_follow(mp_fake *fake, int device, uintptr_t stream, void *event);
/* Waits for a stream's work. NOT_READY if the time runs out, and a time-out of 0 only asks. */
mp_outcome mp_fake_wait_stream(mp_fake *fake, int device, uintptr_t stream, int64_t timeout_us);

/* Copies to or from the physical bytes behind an address. They get host memory when they are first written. */
void mp_fake_write(mp_fake *fake, uintptr_t address, const void *bytes, size_t size);
void mp_fake_read_back(mp_fake *fake, uintptr_t address, void *bytes, size_t size);

/* Exports a block by legacy IPC, which needs a plain segment. */
void mp_fake_share(mp_fake *fake, uintptr_t address);
/* A plain segment for another process's memory, which takes none of the capacity. The driver's free ends it. */
uintptr_t mp_fake_import(mp_fake *fake, int device, size_t size);
/* The host mapping that holds the bytes of the plain segment at `address`. A shared one may be mapped over it. */
void *mp_fake_host_bytes(mp_fake *fake, uintptr_t address);

/* Another reference to the handle of the page that is mapped at an address; or 0. The driver's page_release ends it. */
uint64_t mp_fake_retain_page(mp_fake *fake, uintptr_t address);
/* What the CUDA interface has said of a page. Its imports have the same. */
typedef struct {
  bool exportable;
  int location, id; /* the type and the id of a CUmemLocation */
} mp_fake_page_facts;
void mp_fake_set_page_facts(mp_fake *fake, uint64_t page, mp_fake_page_facts facts);
mp_fake_page_facts mp_fake_read_page_facts(mp_fake *fake, uint64_t page);
/* Gives a descriptor that keeps the page, as its imports do. It is -1 if the host has none to give. */
mp_outcome mp_fake_export_page(mp_fake *fake, uint64_t page, int *file);
/* A new handle for a descriptor's page, which takes none of the capacity; or 0. */
uint64_t mp_fake_import_page(mp_fake *fake, int device, int file);
/* Frees the released pages whose last exports have gone. Asking for memory does so too. */
void mp_fake_collect_exports(mp_fake *fake);

void mp_fake_begin_capture(mp_fake *fake, int device, uintptr_t stream);
/* False if a forbidden call invalidated the capture. */
bool mp_fake_end_capture(mp_fake *fake, int device, uintptr_t stream);

/* Runs the graph that the stream captured last. Every address in it must have the same bytes, or have been woken. */
void mp_fake_launch_graph(mp_fake *fake, int device, uintptr_t stream);

/* Its work goes on, but its handle is no longer valid. */
void mp_fake_destroy_stream(mp_fake *fake, int device, uintptr_t stream);

/* ---- Commands ---- */

void mp_fake_set_lag(mp_fake *fake, int device, uintptr_t stream, uint64_t launches);
/* A stalled stream finishes nothing. Ending the stall finishes all of its work. */
void mp_fake_stall(mp_fake *fake, int device, uintptr_t stream, bool stalled);

/* Makes calls of one kind block, or lets them go on. */
void mp_fake_hold(mp_fake *fake, mp_call call, bool held);
/* Waits until a thread is blocked by a hold or a stall. False if none is, within the patience. */
bool mp_fake_await_blocked(mp_fake *fake);

/* After `skip` more calls of this kind, the next `times` fail. A sticky failure lasts for that device. */
void mp_fake_fail(mp_fake *fake, mp_call call, mp_outcome outcome, uint64_t skip, uint64_t times);

/* The next queries say "not ready" where these bits are set, the lowest first, as a recorded GPU did. */
void mp_fake_delay_queries(mp_fake *fake, uint64_t late);

/* Sets a function that every driver call asks whether its thread holds a lock under which nothing may block. */
void mp_fake_watch_locks(mp_fake *fake, bool (*holds_lock)(void *context), void *context);

/* Takes memory that has no address, as the driver does for its own needs. False if the device has too little free. */
bool mp_fake_charge(mp_fake *fake, int device, size_t bytes);
void mp_fake_refund(mp_fake *fake, int device, size_t bytes);

/* While it is set, the device memory that a thread makes is added to this count, and taken off when it is freed. */
extern _Thread_local _Atomic size_t *mp_fake_tally;

/* Memory that other processes hold. */
void mp_fake_set_foreign(mp_fake *fake, int device, size_t bytes);

/* ---- Readings ---- */

typedef struct {
  size_t used_bytes, peak_bytes; /* of one device, without the driver's own or other processes' */
  size_t charged_bytes;          /* the driver's own */
  size_t added_peak_bytes;       /* how far charged and tallied memory has raised the device's peak */
  size_t own_peak_bytes;         /* with the driver's own */
  size_t shared_peak_bytes;      /* with other processes' too, at the times when this one grew */
  size_t host_bytes;             /* in host pages and backups */
  uint64_t memory_calls;         /* of one device: allocate, free, create, release, map, unmap and set access */
  uint64_t calls[MP_CALL_ANY + 1];
  size_t events, reservations;           /* that exist now */
  uint64_t pages_opened, pages_unmapped; /* the mappings that set_access and unmap have covered */
} mp_fake_reading;

mp_fake_reading mp_fake_read(mp_fake *fake, int device);

/* The plain segment or mapping that holds an address. */
typedef struct {
  uintptr_t base, physical; /* Physical addresses are never reused. */
  uint64_t span;            /* names its segment or reservation, and no later one at the same addresses */
  uintptr_t span_base, span_size;
  size_t size;          /* 0 if there is none */
  int device, location; /* see mp_fake_page_facts */
  bool plain, imported, on_host, host_access;
} mp_fake_place;

mp_fake_place mp_fake_locate(mp_fake *fake, uintptr_t address);
bool mp_fake_can_access(mp_fake *fake, int device, uintptr_t address, size_t size);

MP_PRINTF(2) void mp_fake_report(mp_fake *fake, const char *format, ...);
/* Returns the number of violations since the last call, and copies the first one's description. */
size_t mp_fake_take_violations(mp_fake *fake, char *first, size_t room);
