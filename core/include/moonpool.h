/* moonpool: a caching allocator for CUDA memory whose policy is a Lua file.
 *
 * Every function may be called from any thread. Those that return int give MOONPOOL_OK or an error code, and
 * moonpool_last_error() then says why. A stream is a CUstream or cudaStream_t of the device's primary context.
 *
 * Set a struct's `struct_size` to its sizeof. Any other size than the library's is misuse: the program was built with
 * another release's header, and must be recompiled. */
#ifndef MOONPOOL_H
#define MOONPOOL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define MOONPOOL_VERSION "0.3.0"

typedef struct moonpool moonpool;

enum {
  MOONPOOL_OK = 0,
  MOONPOOL_ERROR_OOM = 1,         /* The device or the limit has no room. Freeing memory may help. */
  MOONPOOL_ERROR_STICKY = 2,      /* The CUDA context is lost. Only a new process helps. */
  MOONPOOL_ERROR_MISUSE = 3,      /* A bad argument, a double free or a foreign pointer. Nothing was changed. */
  MOONPOOL_ERROR_DRIVER = 4,      /* Any other failure of the driver. */
  MOONPOOL_ERROR_HOST_MEMORY = 5, /* malloc failed. */
  MOONPOOL_ERROR_POLICY = 6,      /* A policy did not load. */
  MOONPOOL_ERROR_CORRUPT = 7,     /* moonpool_check() found a broken invariant. */
  MOONPOOL_ERROR_FILE = 8         /* A file could not be written. */
};

/* ---- Allocating ---- */

/* The process's allocator on real CUDA, with the policy that MOONPOOL_POLICY names. The first call starts the driver.
 * NULL on failure. */
moonpool *moonpool_default(void);

/* A block, aligned to 512 bytes, for work on `stream`. Zero bytes gives NULL and success. */
int moonpool_alloc(moonpool *, int device, size_t size, void *stream, void **out);

/* Returns a block to the cache without waiting; work on its stream may still be running. Freeing NULL succeeds. */
int moonpool_free(moonpool *, void *ptr);

/* Says that a stream of `device`, which need not be the block's, uses the block too. It is then reused only after the
 * work queued there before its free. The stream must outlive that free, and any capture that is open at the time. */
int moonpool_record_stream(moonpool *, void *ptr, int device, void *stream);

/* Waits for pending frees and gives all idle segments and pages back to the driver. Does nothing during a capture. */
int moonpool_empty_cache(moonpool *, int device);

/* Why a call failed, in UTF-8, with "?" for any other byte of a path or a name. It is valid until this thread's next
 * call. */
const char *moonpool_last_error(void);

/* That of the library, which may be later than the MOONPOOL_VERSION that a program was built with. */
const char *moonpool_version(void);

/* ---- Steering ---- */

/* Replaces the policy: a shipped name or a file, with options if any. On failure the old policy stays. */
int moonpool_load_policy(moonpool *, const char *policy);

/* Marks the end of a training or serving step, where the policy may collect garbage. */
int moonpool_step(moonpool *);

/* Bounds the bytes reserved on a device from the next growth on. SIZE_MAX, or a fraction of 1, lifts the bound. If the
 * policy sets a limit too, the lower one holds. */
int moonpool_set_limit(moonpool *, int device, size_t bytes);
int moonpool_set_limit_fraction(moonpool *, int device, double fraction);

/* Name what the whole process is doing, and what this thread's next requests are for. Hooks see the names; NULL is
 * none. */
int moonpool_set_phase(moonpool *, const char *phase);
int moonpool_set_tag(moonpool *, const char *tag);

/* While this is non-zero, new blocks lie in plain cuMemAlloc segments, which legacy IPC and some libraries need. */
int moonpool_require_plain(moonpool *, int required);

/* From now on, a plain block of at least this size is not split, and serves only a request that nearly fills it. So its
 * segment is wholly idle once it is freed. This is PyTorch's max_split_size_mb; 0 is no limit. */
int moonpool_set_max_split(moonpool *, size_t bytes);

/* Lets `peer` use the mapped pages of `device`, now and later. Call it beside cuCtxEnablePeerAccess, which covers only
 * plain segments. */
int moonpool_enable_peer(moonpool *, int device, int peer);

/* Sets the function (or NULL) that the "host" remedy calls when memory is short. It should drop the program's own
 * caches. It runs under no lock, and may call moonpool. A request that is under way may still call the old one. */
typedef void moonpool_reclaim_fn(void *context, int device, size_t wanted_bytes);
int moonpool_set_reclaim(moonpool *, moonpool_reclaim_fn *reclaim, void *context);

/* ---- Under a framework ---- */

/* Any function may be NULL. */
typedef struct {
  size_t struct_size;

  /* Both or neither: cudaMalloc and cudaFree, or their like, for plain segments, so that tools which hook those see
   * them. They run in the device's context, give CUDA's error codes, and must not wait for another thread. */
  int (*alloc)(void **segment, size_t size);
  int (*free)(void *segment);

  /* These run under no lock, and may call moonpool. */
  void (*on_miss)(int device); /* before the cache grows, and is searched once more */
  /* Once in a request's "host" remedy, unless a capture is open. `size` is the request's. */
  void (*collect_garbage)(int device, size_t size);

  /* Other libraries may capture graphs without declaring it. Until memory is short, or the policy or the program
   * releases some, moonpool then makes no call that would spoil any capture in the context. So meanwhile it moves idle
   * memory only away from streams that are declared to last. */
  int unseen_captures;

  /* A request has run out of memory, and its message is about to be written: it may call moonpool_set_census. It runs
   * under no lock. */
  void (*take_census)(void);

  const char *name; /* what an OOM's message calls it, such as "PyTorch". It is not copied. */

  /* Whether the host can do without this thread's request, which then does not wait for other jobs. It runs under no
   * lock. */
  int (*is_optional)(void);
} moonpool_host;

/* Call it once, before any device is used. From then on PyTorch's expandable_segments setting is the host's to read,
 * and to pass to moonpool_require_plain. */
int moonpool_set_host(moonpool *, const moonpool_host *host);

enum {
  MOONPOOL_STREAM_LASTS,   /* It is never destroyed. */
  MOONPOOL_STREAM_VARIES,  /* Its handle names several streams, as NULL does beside green contexts. This is final. */
  MOONPOOL_STREAM_CAPTURED /* Another library's graph may hold its blocks, so it lends no more. This is final too. */
};
int moonpool_declare_stream(moonpool *, int device, void *stream, int kind);

enum {
  MOONPOOL_PARAMETERS = 1,
  MOONPOOL_BUFFERS,
  MOONPOOL_GRADIENTS,
  MOONPOOL_OPTIMIZER,
  MOONPOOL_OPTIMIZER_TEMPORARIES,
  MOONPOOL_COMMUNICATION
};

typedef struct {
  const void *address;   /* of a block, or NULL */
  size_t expected_bytes; /* With no address: bytes of this kind that the step has yet to allocate. */
  const char *owner;     /* the class of its module, or NULL */
  int device, kind;
} moonpool_holding;

/* Its strings are not copied, and must stay as they are for the life of the process. */
typedef struct {
  size_t struct_size;
  const moonpool_holding *holdings;
  size_t count;
  const char *code; /* JSON that snapshots carry under that key, or NULL */
} moonpool_census;

/* Says what live blocks hold, for OOM messages and snapshots, in place of the last census. A block keeps its kind until
 * it is freed. The first holding for a block counts, and one whose address is no live block's is passed over. */
int moonpool_set_census(moonpool *, const moonpool_census *census);

/* ---- Private pools and graph capture ---- */

/* A pool is named by any number from 1 to 2^53, and made by its first retain. It keeps its segments until its last
 * reference is released, and its live blocks stay valid after that. Until it has seen a capture, it may give up idle
 * segments to serve its own request. */
int moonpool_pool_retain(moonpool *, int device, uint64_t pool);
int moonpool_pool_release(moonpool *, int device, uint64_t pool);

typedef struct {
  size_t struct_size;
  int no_split;    /* Each request takes a whole segment. */
  int lend_on_oom; /* Until it has seen a capture, its idle blocks serve other requests that the device refuses. */

  /* Both or neither: where its segments come from and go to, in place of the driver. NULL means no room. They run under
   * no lock, and `free` when the device has finished with the segment and no capture is open. A capture that begins
   * meanwhile waits for `free` for up to two seconds. */
  void *(*alloc)(void *context, int device, size_t size, void *stream);
  void (*free)(void *context, int device, void *segment);
  void *context;

  int mapped; /* The policy may back it with pages, and stitch them, unless it has `no_split` or `alloc`. */
} moonpool_pool_options;

int moonpool_pool_configure(moonpool *, int device, uint64_t pool, const moonpool_pool_options *options);

/* Like moonpool_empty_cache, for one pool that has been released. */
int moonpool_pool_empty(moonpool *, int device, uint64_t pool);

/* Makes idle bytes of `stream`, in any pool, a live block at this very address. With moonpool_walk it restores a pool
 * to an earlier state, as replaying a graph needs. */
int moonpool_alloc_at(moonpool *, int device, size_t size, void *stream, void *address);

/* Sends requests to a retained pool: those for whose stream `filter` returns non-zero, or with a NULL filter those of
 * the calling thread. The newest matching route wins. A filter must neither block nor call moonpool. */
typedef int moonpool_filter_fn(void *context, void *stream);
int moonpool_route_begin(moonpool *, int device, uint64_t pool, moonpool_filter_fn *filter, void *context);
int moonpool_route_end(moonpool *, int device, uint64_t pool);

/* Call these before a stream capture begins and after it ends. In between, moonpool makes no call that would spoil it.
 * They nest. A stream that frees a block which was live in between keeps its idle memory to itself from then on. */
int moonpool_capture_begin(moonpool *, int device);
int moonpool_capture_end(moonpool *, int device);

/* ---- Regions ---- */

/* Between these, the calling thread's requests go to a region's own pages on each device, and a private pool that gets
 * its first block joins the region; any other is misuse. They nest, and the innermost counts. Within a NULL one,
 * requests get memory that never sleeps, whatever their route. The names count among those of phases and tags. */
int moonpool_region_begin(moonpool *, const char *name);
int moonpool_region_end(moonpool *);

/* Waits for the devices, copies a region's contents to host memory if `keep` is non-zero, and gives its pages back. Its
 * blocks keep their addresses, and may be freed, but no work may use them. On failure it stays awake and whole. */
int moonpool_sleep(moonpool *, const char *name, int keep);

/* Promises what a sleep does, that no new work uses the region until it is woken. But it sleeps only if another job
 * asks for memory meanwhile, and the policy agrees. */
int moonpool_offer(moonpool *, const char *name, int keep);

/* Ends an offer, and puts pages back under the same addresses. On failure the region stays asleep and whole. */
int moonpool_wake(moonpool *, const char *name);

/* Says that another process is about to map a live block, whose region then cannot sleep until it is freed. It fails
 * for a block that is asleep. */
int moonpool_declare_shared(moonpool *, void *ptr);

/* ---- History, snapshots and the run ---- */

enum { MOONPOOL_STACKS_NONE, MOONPOOL_STACKS_LIVE, MOONPOOL_STACKS_ALLOC, MOONPOOL_STACKS_ALL };

typedef struct {
  size_t struct_size;
  size_t max_entries; /* for each device: 131,072 at first. 0 turns the ring off. */
  size_t max_bytes;   /* for each device, stacks included: 32 MiB at first */
  int stacks;         /* for nothing, live blocks, allocations too (at first), or frees too */
} moonpool_history;

/* Keeps the newest events that still fit. */
int moonpool_set_history(moonpool *, const moonpool_history *history);
int moonpool_clear_history(moonpool *);

/* Its strings are not copied, and must stay as they are for the life of the process. */
typedef struct {
  const char *filename, *name;
  int64_t line;
} moonpool_frame;

/* Sets the function (or NULL) that gives the calling thread's stack, innermost first, and returns its depth. It runs
 * under no lock. moonpool_native_stack is one for C programs. */
typedef size_t moonpool_stack_fn(void *context, moonpool_frame *frames, size_t room);
int moonpool_set_stack_source(moonpool *, moonpool_stack_fn *source, void *context);
size_t moonpool_native_stack(void *unused, moonpool_frame *frames, size_t room);

/* Writes a snapshot, and waits for it. The path ends in .json or .json.gz for JSON; all else is a pickle. */
int moonpool_save_snapshot(moonpool *, const char *path);

/* The same, for a name such as "{run_name}/rank{rank}.pickle". If filling it in gives a file that exists, it gains a
 * number. What is no such name is taken as a path. `path` gets the one that was written, and has room for PATH_MAX. */
int moonpool_save_named_snapshot(moonpool *, const char *name, char *path);

/* Waits up to 120 s for the policy's files, such as the plots and uploads of an OOM's dump. exit() does so by itself,
 * so call it before _exit() or exec(), or to read those files. A file that fails is only logged. */
int moonpool_flush_files(moonpool *);

/* Observers run under no lock, before the error is returned. One that is detached may still be running. */
typedef void moonpool_oom_fn(void *context, int device, size_t request, size_t limit_or_capacity, size_t free_bytes);
int moonpool_attach_oom_observer(moonpool *, moonpool_oom_fn *observer, void *context);
int moonpool_detach_oom_observer(moonpool *, moonpool_oom_fn *observer, void *context);

/* Sets the function (or NULL) that gets the policy's metrics, each a JSON object. It runs under no lock, on the thread
 * that ends a step or on the one for on_tick. This call waits up to 5 s for that one to leave the old function. */
typedef void moonpool_metrics_fn(void *context, const char *json);
int moonpool_set_metrics(moonpool *, moonpool_metrics_fn *receiver, void *context);

typedef struct {
  size_t struct_size;
  int64_t epoch, batch, batch_in_epoch, sample, sample_in_epoch, token, token_in_epoch;
  double total_wct, epoch_wct, batch_wct; /* seconds */
} moonpool_progress;

/* For the names of files. MOONPOOL_RUN_NAME outranks the name, and MOONPOOL_OUT the folder, which is absolute. */
int moonpool_set_run_name(moonpool *, const char *name);
int moonpool_set_run_folder(moonpool *, const char *folder);
int moonpool_set_progress(moonpool *, const moonpool_progress *progress);

/* ---- Looking ---- */

typedef struct {
  int64_t current, peak, allocated, freed;
} moonpool_stat;

typedef struct {
  moonpool_stat all, small_pool, large_pool;
} moonpool_stat_family;

typedef struct {
  size_t struct_size;

  /* These have the names and meanings of torch.cuda.memory_stats(). */
  moonpool_stat_family allocation, segment, active, inactive_split;
  moonpool_stat_family allocated_bytes, reserved_bytes, active_bytes, inactive_split_bytes, requested_bytes;
  moonpool_stat oversize_allocations, oversize_segments;
  int64_t num_alloc_retries, num_ooms, num_sync_all_streams, num_device_alloc, num_device_free;
  int64_t max_split_size; /* -1 if there is none */

  int64_t capacity_bytes;
  int64_t limit_bytes; /* -1 if there is none */
  int64_t largest_free_block_bytes;
  int64_t pending_bytes; /* freed, but waiting for other streams */
  int64_t driver_calls;  /* those that allocate, free, create, release, map, unmap or set access */
  int64_t driver_ns;     /* time in driver calls, waits included, but for the cheapest */
  int64_t host_waits;    /* times that a thread waited for the device */
  int64_t policy_faults; /* hooks switched off, on all devices; never reset */
  int64_t is_mapping;    /* 0 if memory must be plain, or none is mapped because the policy or the driver said so */

  /* These are not on the device, but count in the figures above. */
  int64_t host_reserved_bytes;                   /* in host pages */
  int64_t host_live_bytes, peak_host_live_bytes; /* of those, in live or pending blocks */
  int64_t asleep_bytes;                          /* reserved by regions that are asleep */
  int64_t num_spills;

  int64_t max_live_bytes; /* the peak of active bytes; never reset */
} moonpool_stats;

int moonpool_get_stats(moonpool *, int device, moonpool_stats *stats);
/* The same, but it leaves largest_free_block_bytes at 0, since finding that takes longer with each pool and stream. */
int moonpool_get_counters(moonpool *, int device, moonpool_stats *stats);
int moonpool_reset_peak_stats(moonpool *, int device);
int moonpool_reset_accumulated_stats(moonpool *, int device);

/* The most active bytes since the last call. It changes no statistic, and no reset of those changes it. */
int moonpool_take_peak(moonpool *, int device, size_t *out);

/* The freed bytes that wait for work on `stream`. A block that waits for two streams counts for both. */
int moonpool_pending_bytes(moonpool *, int device, void *stream, size_t *out);

enum { MOONPOOL_IDLE, MOONPOOL_LIVE, MOONPOOL_PENDING };

typedef struct {
  size_t struct_size;
  void *address, *stream;
  size_t size, requested;
  void *segment; /* its plain segment, or the start of the mapped bytes of its stream that lie side by side with it */
  size_t segment_size;
  uint64_t pool; /* or 0 */
  int device, state, small, mapped;
  uint64_t segment_serial; /* In a private pool, a segment that was made later has a higher one. */
} moonpool_block;

/* Describes a live block. A mapped one is given as a segment of its own. */
int moonpool_find_block(moonpool *, void *ptr, moonpool_block *block);

/* Shows `visit` each block, segment by segment, and then NULL. All the while the device's lock is held, so it must
 * neither wait for another thread nor call moonpool. */
typedef void moonpool_visit_fn(void *context, const moonpool_block *block);
int moonpool_walk(moonpool *, int device, moonpool_visit_fn *visit, void *context);

enum {
  MOONPOOL_ALLOC,
  MOONPOOL_FREE_REQUESTED,
  MOONPOOL_FREE_COMPLETED,
  MOONPOOL_SEGMENT_ALLOC,
  MOONPOOL_SEGMENT_FREE,
  MOONPOOL_SEGMENT_MAP,
  MOONPOOL_SEGMENT_UNMAP,
  MOONPOOL_OOM /* `address` holds the device's free bytes */
};

typedef struct {
  size_t struct_size;
  void *address, *stream;
  size_t size; /* of a block, as requested */
  uint64_t pool;
  int device, action, small;
  int64_t is_alias; /* A map or unmap that only moves bytes into or out of a stitch, and is no driver call. */
} moonpool_event;

/* Sets the function (or NULL) that hears of each event as it happens: of a segment before its first use, and before its
 * release. It runs under the device's lock, with the same rules as `visit`. */
typedef void moonpool_tracker_fn(void *context, const moonpool_event *event);
int moonpool_set_tracker(moonpool *, moonpool_tracker_fn *tracker, void *context);

/* Checks every invariant of the allocator's own structures, in time linear in the number of blocks. */
int moonpool_check(moonpool *);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
