/* What the fake driver's files share, and offer to the runtime and the libraries. */
#pragma once

#include "bindings/fake_cuda/state/overhead.h"
#include "bindings/fake_cuda/state/state.h"
#include "bindings/fake_cuda/values.h"

/* Defines `device`, or returns the failure. */
#define IN_CONTEXT() \
  int device = 0;    \
  TRY(check_context(__func__, &device))

/* What all cards have in common. */
enum { MOST_THREADS = 1024, SHARED_BYTES = 48 << 10, REGISTERS = 65536, HIGHEST_PRIORITY = -5 };

/* What every kernel claims. */
enum { KERNEL_REGISTERS = 32, BLOCKS_AT_ONCE = 2 };

/* ---- context.c ---- */

/* As check_call, and gives the device of the thread's current context. */
CUresult check_context(const char *function, int *device);
CUresult check_device(const char *function, int device);
int device_of(CUcontext context);
CUcontext context_of(int device);
CUcontext green_context_of(int device);
/* The device of the thread's context, or 0 if it has none. */
int current_device(void);
bool has_context(int device);
/* Makes a device's primary context if it has none, which takes some of its memory. */
CUresult make_context(int device);
CUresult select_device(int device);
/* Starts CUDA and gives the thread a context, as any call of the runtime does. */
CUresult ensure_context(void);

/* ---- streams.c ---- */

typedef struct CUgraph_st graph;

typedef struct stream_state {
  int device, priority;
  unsigned flags;
  bool green; /* An event of the primary context cannot be recorded on it. */
  graph *_Atomic capture;
  struct stream_state *next; /* in the same capture */
} stream_state;

/* NULL for the default streams, and for any other handle that was not made here. */
stream_state *state_of(CUstream stream);
CUstream handle_of(const stream_state *state);
int stream_device(CUstream stream);

/* ---- copies.c ---- */

/* Work on a stream, as a graph holds it. */
typedef struct {
  enum { KERNEL, COPY, PEER_COPY, FILL, OVERWRITE, HOST_CALL } kind; /* An OVERWRITE leaves unknown bytes. */
  uintptr_t to, from; /* HOST_CALL: the function and its argument. FILL: `from` is four bytes to repeat. */
  size_t size;
  bool is_followed; /* The host works out the result itself. */
} operation;

/* The host's heap and mappings lie above the fake GPU's addresses. */
static inline bool on_device(uintptr_t address) { return address - MP_FAKE_FIRST_ADDRESS < (uintptr_t)48 << 40; }
/* Does the work, or adds it to the stream's capture. */
CUresult submit(CUstream stream, operation work);

/* ---- contents.c ---- */

/* So many bytes are always worth moving, whatever they hold. */
enum { SMALL_BYTES = 64 << 10 };
/* These move bytes at once and check nothing, as values.h describes. The address may be the host's. */
bool is_followed(void);
int64_t product_entries(void);
void copy_to_host(uintptr_t from, void *bytes, size_t size);
fake_cuda_basis load_bytes(uintptr_t from, void *bytes, size_t size, int type);
void store_bytes(uintptr_t to, const void *bytes, size_t size, int type, fake_cuda_basis basis);

/* ---- pinned.c and managed.c ---- */

typedef enum { PAGEABLE, REGISTERED, PINNED, MANAGED } host_memory;

/* PAGEABLE unless all these bytes lie in one allocation that CUDA knows. */
host_memory host_memory_at(uintptr_t address, size_t size);
/* The device that was current when it was allocated or registered. */
int host_memory_device(uintptr_t address);
CUresult allocate_on_host(void **out, size_t size, host_memory kind);
CUresult free_on_host(void *address, host_memory kind);
CUresult free_managed(int device, CUdeviceptr pointer);
/* Stands for any advice on where managed memory should be, which the fake only checks. */
CUresult advise_managed(CUdeviceptr pointer, size_t size);

/* ---- captures.c ---- */

/* Fails, and invalidates the capture, if a capture's mode prohibits this thread's calls that may synchronise. */
CUresult check_unsafe_call(const char *function);
/* Fails, and invalidates the capture, if `stream` is in one; or with a NULL stream, if any stream of the device is. */
CUresult check_wait(int device, const stream_state *stream);
/* Fails if this is the legacy stream and a blocking one is being captured; a use invalidates that capture too. */
CUresult check_legacy_stream(CUstream stream, int device, bool is_use);
CUresult capture_work(stream_state *stream, operation work);
/* The capture that a stream is in, and its status; 0 for none. */
uint64_t capture_id(stream_state *stream, CUstreamCaptureStatus *status);
CUresult join_capture(stream_state *stream, uint64_t id);
CUresult describe_capture(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *out,
                          const void **dependencies, const void **edges, size_t *count);

/* ---- The other files ---- */

/* Charges the device for a kernel or a library, the first time. Any address that is its own will do to name it. */
CUresult load_code(int device, const void *code);
/* Loads a kernel, and runs it. */
CUresult launch_kernel(CUstream stream, const void *kernel);
/* Runs one that is loaded, or adds it to the stream's capture. */
CUresult run_kernel(CUstream stream);
CUresult elapsed_ms(float *ms, CUevent start, CUevent end);
bool is_pinned(uintptr_t address);
/* Zeroes a whole allocation of pinned memory without touching it. False if these bytes are anything else. */
bool discard_pinned(uintptr_t address, size_t size);
/* Ends the sharing of a segment that has been freed. */
void remove_export(uintptr_t physical);
/* These check nothing. */
int attribute_of(int device, CUdevice_attribute attribute);
CUuuid uuid_of(int device);
/* Such as "cudaErrorInvalidValue". */
const char *runtime_error_name(CUresult code);
