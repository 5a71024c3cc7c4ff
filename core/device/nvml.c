/* NVML is opened at its first use, and may be missing. Its header is not in every toolkit, so the little that is needed
 * is declared here. */
#include "device/nvml.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

/* nvmlProcessInfo_v2_t */
typedef struct {
  unsigned pid;
  uint64_t bytes; /* UINT64_MAX where the driver cannot tell, as under WSL */
  unsigned gpu_instance, compute_instance;
} process_info;

typedef int list_fn(void *device, unsigned *count, process_info *out);

static int (*find_device)(const char *uuid, void **device);
static const char *const kinds[] = {"Compute", "MPSCompute", "Graphics"};
static list_fn *lists[MP_COUNT(kinds)];

static list_fn *find_list(void *library, const char *kind) {
  list_fn *list = NULL;
  for (int version = 3; !list && version >= 2; version--) {
    char name[64];
    snprintf(name, sizeof name, "nvmlDeviceGet%sRunningProcesses_v%d", kind, version);
    *(void **)&list = dlsym(library, name);
  }
  return list;
}

static void load(void) {
  void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  int (*start)(void) = NULL;
  if (library) *(void **)&start = dlsym(library, "nvmlInit_v2");
  if (!start || start()) return;
  *(void **)&find_device = dlsym(library, "nvmlDeviceGetHandleByUUID");
  for (size_t at = 0; at < MP_COUNT(kinds); at++) lists[at] = find_list(library, kinds[at]);
}

/* CUDA gives a MIG instance its own UUID, which NVML knows under another prefix. */
static bool find_card(const mp_card *card, void **device) {
  static const char *const prefixes[] = {"GPU", "MIG"};
  for (size_t at = 0; find_device && at < MP_COUNT(prefixes); at++) {
    char uuid[48];
    const char *hex = card->uuid;
    snprintf(uuid, sizeof uuid, "%s-%.8s-%.4s-%.4s-%.4s-%.12s", prefixes[at], hex, hex + 8, hex + 12, hex + 16,
             hex + 20);
    if (!find_device(uuid, device)) return true;
  }
  return false;
}

static bool is_listed(const mp_card_process *list, size_t count, unsigned pid) {
  while (count && list[count - 1].pid != (int)pid) count--;
  return count;
}

size_t mp_nvml_processes(mp_driver *unused, const mp_card *card, mp_card_process out[MP_MOST_CARD_PROCESSES]) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  void *device;
  if (!find_card(card, &device)) return 0;
  size_t count = 0;
  for (size_t kind = 0; kind < MP_COUNT(lists); kind++) {
    process_info found[MP_MOST_CARD_PROCESSES];
    unsigned room = MP_MOST_CARD_PROCESSES;
    if (!lists[kind] || lists[kind](device, &room, found)) continue;
    size_t earlier = count; /* A process may be in several lists. */
    for (size_t at = 0; at < mp_min(room, MP_MOST_CARD_PROCESSES) && count < MP_MOST_CARD_PROCESSES; at++) {
      if (found[at].bytes != UINT64_MAX && !is_listed(out, earlier, found[at].pid))
        out[count++] = (mp_card_process){(int)found[at].pid, found[at].bytes};
    }
  }
  return count;
}
