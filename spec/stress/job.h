/* A job on the fake GPU that knows what each of its calls must do, and checks everything after each. One at a time. */
#pragma once

#include "moonpool.h"
#include "shadow.h"
#include "tools/fake/fake_neighbour.h"

enum {
  SLOTS = 48,
  POOLS = 3 /* numbered from 1 */,
  CAPTURED_STREAM = 1,
  HOST_SEGMENTS = 4,
  REGIONS = 2 /* likewise */
};

#define ERROR_BIT(name) (1U << MOONPOOL_ERROR_##name)

typedef struct {
  void *address; /* NULL in an empty slot */
  size_t size;
  int device, stream;
  unsigned users;            /* as for shadow_disown() */
  int region;                /* 0 unless it has pages that sleep with one */
  bool is_shared, is_marked; /* The second: its first and last bytes hold its slot's number. */
} job_block;

typedef struct {
  int references;
  bool has_lent, has_mapped;               /* or may have */
  uintptr_t graph_address, graph_physical; /* of the last block that it gave to a capture */
} job_pool;

typedef struct {
  size_t limit, live_count, live_bytes, tracked_bytes;
  job_pool pools[POOLS + 1];
  int route; /* a pool, or 0 */
  bool capturing, serves_peer, stalled[STREAMS];
  uintptr_t host_arena;
  size_t host_segments[HOST_SEGMENTS]; /* the sizes of those in use */
} job_device;

typedef struct {
  mp_fake *fake;
  moonpool *allocator;
  int device_count;
  job_device devices[DEVICES];
  job_block blocks[SLOTS];
  bool plain, has_plain_region;
  int region; /* that the thread is in */
  bool is_known[REGIONS + 1], is_asleep[REGIONS + 1];
  int patience;     /* the waits that may time out before stalled streams go on */
  unsigned excused; /* a bit for each error that an injected fault explains */
  uint64_t digest;  /* of the addresses that it was given */
  uint64_t ooms, host_blocks, slept_blocks;
  _Atomic int complaints; /* lines in the log that tell of something left unwritten */
  int64_t host_blocks_before;
  mp_fake_neighbour neighbour;
  uint64_t pauses;
} job_state;

extern job_state job;

/* False if an excused fault left it without an allocator. Either way it must be ended. */
bool job_begin(mp_fake_options options);
/* Straight after that: makes it a job under a framework. */
void job_set_host(void);

/* Ends all faults, gives everything back, and requires that nothing is left. */
void job_end(void);

/* Takes the status of any call: it must be 0, or among the `allowed` or the excused bits. True if it is 0. */
bool job_did(int status, unsigned allowed);
bool job_lost_context(int device);

/* `out` is the folder for its files, or "none". */
int job_load(const char *policy, const char *out);

/* These cards are so small that `default` would give them the smallest pages, and those of a real card are larger. */
int job_load_with_large_pages(const char *policy);

/* The slot must be empty, and stays so if the request fails. */
bool job_alloc(int slot, int device, int stream, size_t size);
void job_alloc_at(int slot, const moonpool_block *idle, size_t offset, size_t size);
/* These do nothing for an empty slot. */
void job_use(int slot, int device, int stream);
void job_free(int slot);

void job_stall(int device, int stream, bool stalled);
void job_limit(int device, size_t bytes);
void job_require_plain(bool plain);
void job_enable_peer(int device);
void job_snapshot(void);

void job_retain(int device, int pool);
void job_release(int device, int pool);
void job_configure(int device, int pool, bool no_split, bool lends, bool from_host, bool mapped);
/* A pool of 0 ends the route. */
void job_route(int device, int pool);
void job_capture(int device, bool capturing);

/* A region of 0 ends the one that the thread is in. */
void job_region(int region);
void job_share(int slot);
/* With `marks`, the contents of one block are checked on waking. True if it succeeded. */
bool job_sleep(int region, bool keep, bool marks);
bool job_wake(int region);

/* A neighbour asks: it gives the bytes that were given. Or it asks while a region is on offer: true if that slept. */
size_t job_be_asked(int device, size_t bytes);
bool job_offer(int region, bool keep, bool marks);
