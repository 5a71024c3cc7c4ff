/* Keeps count of the device memory that is held outside the allocator, and finds whose it is. */
#include "bindings/fake_cuda/state/overhead.h"

#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unwind.h>

#include "bindings/fake_cuda/state/state.h"

enum { MOST_PARTS = 32, NAME_ROOM = 96, MOST_FRAMES = 16 };

struct overhead_part {
  char name[NAME_ROOM];
  atomic_size_t bytes; /* The fake GPU lowers it as memory is freed. */
  size_t bytes_at_peak;
  atomic_size_t refusals;
};

static struct {
  overhead_part parts[MOST_PARTS];
  int count;
  size_t peak_bytes;
  overhead_part *_Atomic supplier;
} devices[MP_MAX_DEVICES];

/* Nothing is called while it is held. */
static pthread_mutex_t parts_mutex = PTHREAD_MUTEX_INITIALIZER;

/* The last place is shared by all names that come after the others are taken. */
static overhead_part *part_named(int device, const char *name) {
  pthread_mutex_lock(&parts_mutex);
  overhead_part *parts = devices[device].parts;
  int at = 0, count = devices[device].count;
  while (at < count && at < MOST_PARTS - 1 && strncmp(parts[at].name, name, NAME_ROOM - 1) != 0) at++;
  if (at == count) {
    snprintf(parts[at].name, NAME_ROOM, "%s", at < MOST_PARTS - 1 ? name : "other libraries");
    devices[device].count++;
  }
  pthread_mutex_unlock(&parts_mutex);
  return &parts[at];
}

static void record_peak(int device) {
  pthread_mutex_lock(&parts_mutex);
  overhead_part *parts = devices[device].parts;
  size_t total = 0;
  for (int at = 0; at < devices[device].count; at++) total += parts[at].bytes;
  if (total > devices[device].peak_bytes) {
    devices[device].peak_bytes = total;
    for (int at = 0; at < devices[device].count; at++) parts[at].bytes_at_peak = parts[at].bytes;
  }
  pthread_mutex_unlock(&parts_mutex);
}

bool charge(int device, const char *name, size_t bytes) {
  if (!bytes) return true;
  overhead_part *part = part_named(device, name);
  if (!mp_fake_charge(gpu, device, bytes)) {
    part->refusals++;
    return false;
  }
  part->bytes += bytes;
  record_peak(device);
  return true;
}

void refund(int device, const char *name, size_t bytes) {
  if (!bytes || process_stage != RUNNING) return;
  part_named(device, name)->bytes -= bytes;
  mp_fake_refund(gpu, device, bytes);
}

/* ---- Who is asking ---- */

typedef struct {
  uintptr_t address;
  const char *path;
} lookup;

static int match_object(struct dl_phdr_info *info, size_t size, void *data) {
  lookup *wanted = data;
  for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
    if (header->p_type == PT_LOAD && wanted->address - (info->dlpi_addr + header->p_vaddr) < header->p_memsz)
      wanted->path = *info->dlpi_name ? info->dlpi_name : program_invocation_name;
  }
  return wanted->path != NULL;
}

/* Unlike dladdr, this reads no symbols and does not wait for another thread's dlopen to run its constructors. */
static const char *file_at(uintptr_t address) {
  lookup wanted = {address};
  dl_iterate_phdr(match_object, &wanted);
  if (!wanted.path) return "generated code";
  const char *slash = strrchr(wanted.path, '/');
  return slash ? slash + 1 : wanted.path;
}

typedef struct {
  const char *own_file, *caller;
  int frames;
  bool is_allocator;
} stack_walk;

static bool begins_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

/* The allocator may be several frames up: a pool's own function, such as ncclMemAlloc, makes segments for it. */
static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *frame, void *data) {
  stack_walk *walk = data;
  const char *file = file_at(_Unwind_GetIP(frame) - 1);
  if (!walk->own_file) walk->own_file = file;
  if (!walk->caller && file != walk->own_file) walk->caller = begins_with(file, "libffi") ? "ctypes" : file;
  walk->is_allocator = begins_with(file, "libmoonpool.so");
  return walk->is_allocator || (walk->caller && ++walk->frames == MOST_FRAMES) ? _URC_END_OF_STACK : _URC_NO_REASON;
}

bool is_job_library(const void *caller) {
  const char *file = file_at((uintptr_t)caller - 1);
  return !begins_with(file, "libmoonpool.so") && strstr(file, ".so") && !begins_with(file, "libcuda.so");
}

overhead_part *begin_allocation(int device, bool is_page) {
  if (device < 0 || device >= driver->device_count) return NULL;
  stack_walk walk = {0};
  _Unwind_Backtrace(visit_frame, &walk);
  if (walk.is_allocator && is_page && !begins_with(walk.caller, "libmoonpool.so"))
    devices[device].supplier = part_named(device, walk.caller);
  if (walk.is_allocator) return NULL;
  overhead_part *part = part_named(device, walk.caller ? walk.caller : "unknown code");
  mp_fake_tally = &part->bytes;
  return part;
}

void end_allocation(overhead_part *part, int device, bool was_refused) {
  if (!part) return;
  mp_fake_tally = NULL;
  part->refusals += was_refused;
  record_peak(device);
}

static bool is_running(int device) { return process_stage == RUNNING && device >= 0 && device < driver->device_count; }

int fake_cuda_peaks(int device, uint64_t *added_bytes, uint64_t *own_bytes, uint64_t *card_bytes) {
  if (!is_running(device)) return -1;
  mp_fake_reading reading = mp_fake_read(gpu, device);
  *added_bytes = reading.added_peak_bytes;
  *own_bytes = reading.own_peak_bytes;
  *card_bytes = reading.shared_peak_bytes;
  return installed_ordinal(device);
}

const char *fake_cuda_supplier(int device) {
  const overhead_part *part = is_running(device) ? devices[device].supplier : NULL;
  return part ? part->name : NULL;
}

void fake_cuda_note_size_read(void) {
  static atomic_bool is_noted;
  const char *folder = getenv("MOONPOOL_FIT_FOLDER");
  char path[PATH_MAX];
  if (!folder || atomic_exchange(&is_noted, true)) return;
  snprintf(path, sizeof path, "%s/size-read", folder);
  mkdir(path, 0700);
}

int fake_cuda_overhead(int device, int index, const char **name, uint64_t *bytes, uint64_t *bytes_at_peak,
                       uint64_t *refusals) {
  if (!is_running(device)) return 1;
  pthread_mutex_lock(&parts_mutex);
  bool exists = index >= 0 && index < devices[device].count;
  if (exists) {
    const overhead_part *part = &devices[device].parts[index];
    *name = part->name;
    *bytes = part->bytes;
    *bytes_at_peak = part->bytes_at_peak;
    *refusals = part->refusals;
  }
  pthread_mutex_unlock(&parts_mutex);
  return !exists;
}
