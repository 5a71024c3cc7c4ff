/* What the parts of the fake libcuda.so.1 share. It puts the strict fake GPU behind CUDA's interfaces.
 *
 * Each folder uses only those before it: state, driver, runtime, nccl, libraries.
 *
 * The driver's functions are the implementation. Called by symbol, as the allocator calls them, they apply the
 * allocator's rules. The runtime, and the pointers that cuGetProcAddress hands out, call them AS_JOB, under CUDA's.
 * Those for memory apply CUDA's to any other library that calls them by symbol, too.
 *
 * Only cuda.h is included: one binary serves the runtimes of CUDA 12 and 13, whose headers disagree. The runtime's
 * handles, flags and error numbers are the driver's. */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <pthread.h>
#include <stdatomic.h>

#include "bindings/fake_cuda/state/card.h"
#include "device/cuda_names.h"
#include "tools/fake/fake.h"

/* These define a function that cuda.h does not declare, or declares differently from version to version. Its C name is
 * export_NAME, and no macro of cuda.h renames it. */
#define EXPORT_AS(type, name, ...) DEFINE_SYMBOL(type, export_##name, #name, __VA_ARGS__)
#define EXPORT(name, ...) DEFINE_SYMBOL(int, export_##name, #name, __VA_ARGS__)
#define DEFINE_SYMBOL(type, function, symbol, ...)                                   \
  __attribute__((visibility("default"))) type function(__VA_ARGS__) __asm__(symbol); \
  type function(__VA_ARGS__)

#define TRY(call)                \
  do {                           \
    CUresult failure = (call);   \
    if (failure) return failure; \
  } while (0)

#define AS_JOB(call)                    \
  __extension__({                       \
    bool outer = mp_fake_for_job;       \
    mp_fake_for_job = true;             \
    CUresult answer = (CUresult)(call); \
    mp_fake_for_job = outer;            \
    answer;                             \
  })

/* ---- process.c ---- */

typedef enum { UNSTARTED, RUNNING, NO_DEVICE, FORKED } stage;

extern _Atomic stage process_stage;
extern mp_fake *gpu;
extern mp_driver *driver;
extern size_t kernel_bytes;
extern bool backed, can_map, nccl_takes_memory, least_workspaces;
/* False while all work finishes at once, so that a launch need not tell the fake GPU. */
extern atomic_bool work_is_async;

/* Guards this library's lists. It comes before the fake GPU's mutex, and is not held during a wait. */
extern pthread_mutex_t lists_mutex;
static inline void unlock_lists(const int *unused) { pthread_mutex_unlock(&lists_mutex); }
#define LISTS_LOCKED() __attribute__((cleanup(unlock_lists), unused)) int locked_ = pthread_mutex_lock(&lists_mutex)

/* Such as 12080 for CUDA 12.8. It does not start CUDA. */
int driver_version(void);
/* The number of devices before CUDA_VISIBLE_DEVICES hides any. It does not start CUDA. */
int installed_devices(void);
/* A visible device's place among those. */
int installed_ordinal(int device);
/* Processes share cards if both of these are the same, and the job is not 0. */
uint64_t this_job(void);
uint64_t this_machine(void);
void installed_uuid(int ordinal, char bytes[16]);
/* Fails if the driver has not started, is older than the function, or a fault was injected. */
CUresult check_call(const char *function);
CUresult result_of(mp_outcome outcome);
static inline CUresult ensure_started(void) { return process_stage == RUNNING ? CUDA_SUCCESS : AS_JOB(cuInit(0)); }

/* ---- versions.c ---- */

bool has_attribute(int version, int attribute);
/* By its symbol's name. */
bool has_function(int version, const char *name);
/* Whether pages can be made at a CUmemLocationType that is on the host. */
bool has_host_location(int version, int type);

/* ---- last_error.c ---- */

/* Makes a failure the thread's last error in the runtime, and returns it. */
int set_last_error(CUresult result);
/* Returns that error, and clears it if asked to. */
int read_last_error(bool clear);
