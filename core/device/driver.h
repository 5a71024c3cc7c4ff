/* What the allocator needs from a GPU. Any call may block, and any thread may make it. */
#pragma once

#include "support/host_memory.h"

/* All but OK and NOT_READY also set the thread's error message. */
typedef enum {
  MP_DRIVER_OK,
  MP_DRIVER_NOT_READY,
  MP_DRIVER_NO_MEMORY,
  MP_DRIVER_UNSUPPORTED,
  MP_DRIVER_FAILED,
  MP_DRIVER_STICKY,   /* the context is lost for good */
  MP_DRIVER_SHUTDOWN, /* the process is exiting */
} mp_outcome;

#define MP_FOREVER INT64_MAX

/* The unit in which the driver charges for a segment. */
#define MP_SEGMENT_UNIT (2 * MP_MIB)

/* CUDA's two special handles: the stream that 0 also names, and a stream that differs for each thread. */
#define MP_STREAM_LEGACY ((uintptr_t)1)
#define MP_STREAM_PER_THREAD ((uintptr_t)2)

/* What names a card, or a MIG instance, in every process: 32 hexadecimal digits. Empty if the driver does not say. */
typedef struct {
  char uuid[33];
} mp_card;

enum { MP_MOST_CARD_PROCESSES = 256 };

typedef struct {
  int pid; /* In a container it may be the host's, or 0. */
  size_t bytes;
} mp_card_process;

typedef struct {
  size_t capacity_bytes;
  size_t granularity; /* of pages and their addresses; 0 if the device cannot map memory */
  mp_card card;
} mp_device_facts;

typedef struct mp_driver mp_driver;
struct mp_driver {
  int device_count;

  /* The CUDA back end calls these, if they are set, in place of cuMemAlloc and cuMemFree. */
  int (*host_alloc)(void **segment, size_t size);
  int (*host_free)(void *segment);

  /* The first call for each device. It makes no context. */
  mp_outcome (*open)(mp_driver *, int device, mp_device_facts *facts);
  mp_outcome (*available)(mp_driver *, int device, size_t *free_bytes);
  /* Gives their number, which is 0 if it cannot tell. It is no call to CUDA, and may be NULL. */
  size_t (*list_processes)(mp_driver *, const mp_card *, mp_card_process out[MP_MOST_CARD_PROCESSES]);

  mp_outcome (*serves_peer)(mp_driver *, int device, int peer, bool *reachable);

  /* Safe during a capture. */
  mp_outcome (*alloc)(mp_driver *, int device, size_t size, uintptr_t *address);
  /* The caller makes sure that no work on the segment is outstanding. */
  mp_outcome (*free)(mp_driver *, int device, uintptr_t address);

  /* Addresses, pages, and mappings of whole pages at addresses. A page may be mapped several times, and its memory
   * goes back when it is released and has no mapping. A capture bars the three calls that give something back. */
  mp_outcome (*reserve)(mp_driver *, int device, size_t size, uintptr_t *address);
  mp_outcome (*unreserve)(mp_driver *, int device, uintptr_t address, size_t size);
  mp_outcome (*page_create)(mp_driver *, int device, size_t size, uint64_t *page);
  mp_outcome (*page_release)(mp_driver *, int device, uint64_t page);
  mp_outcome (*map)(mp_driver *, int device, uintptr_t address, size_t size, uint64_t page);
  /* Lets each device whose bit is set use these mappings. */
  mp_outcome (*set_access)(mp_driver *, int device, uintptr_t address, size_t size, uint64_t devices);
  /* Whole mappings, side by side. The caller makes sure that no work on them is outstanding. */
  mp_outcome (*unmap)(mp_driver *, int device, uintptr_t address, size_t size);

  /* A page in host memory, near the device, for the same calls as any other. */
  mp_outcome (*host_page_create)(mp_driver *, int device, size_t size, uint64_t *page);
  /* Lets the CPU use these mappings, which are all of host pages. A pointer into one has the type of host memory, so a
   * library that goes by that, as MPI does, reads it from the CPU. */
  mp_outcome (*set_host_access)(mp_driver *, int device, uintptr_t address, size_t size);
  mp_outcome (*host_room)(mp_driver *, int device, mp_host_room *room);

  /* A backup is pinned host memory. Each copy has ended when it returns, and no other work may be using its addresses.
   * A capture bars all four. */
  mp_outcome (*backup_create)(mp_driver *, int device, size_t size, void **backup);
  mp_outcome (*backup_destroy)(mp_driver *, int device, void *backup);
  mp_outcome (*save)(mp_driver *, int device, uintptr_t address, size_t size, void *backup);
  mp_outcome (*restore)(mp_driver *, int device, uintptr_t address, size_t size, void *backup, size_t offset);

  mp_outcome (*event_create)(mp_driver *, int device, void **event);
  mp_outcome (*event_destroy)(mp_driver *, int device, void *event);
  mp_outcome (*record)(mp_driver *, int device, void *event, uintptr_t stream);
  /* Records the work of every stream. UNSUPPORTED before CUDA 12.5. */
  mp_outcome (*record_all)(mp_driver *, int device, void *event);
  /* NOT_READY if the time runs out. A time-out of 0 only asks. */
  mp_outcome (*wait)(mp_driver *, int device, void *event, int64_t timeout_us);
  /* Makes a stream's later work wait for an event of record_all. The thread does not wait. */
  mp_outcome (*stream_wait)(mp_driver *, int device, uintptr_t stream, void *event);
  mp_outcome (*synchronize)(mp_driver *, int device);
  mp_outcome (*is_capturing)(mp_driver *, int device, uintptr_t stream, bool *capturing);
};

/* Opens libcuda.so.1 and starts it; call it until it succeeds, one thread at a time. NULL, with a message, on failure.
 * The driver lasts as long as the process. */
mp_driver *mp_cuda_driver(void);

/* For people, after mp_cuda_driver(). The version is such as 12080 for 12.8, or 0; it may be known though that failed.
 */
int mp_cuda_version(void);
typedef struct {
  char text[256];
} mp_card_name;
mp_card_name mp_cuda_card_name(int device);
