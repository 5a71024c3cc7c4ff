/* The program with which `moonpool doctor` tries the driver, by the calls that the allocator makes. A driver may crash
 * or hang, so it is a process of its own. lua/moonpool/doctor/probe.lua describes its records. */
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <link.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "device/driver.h"
#include "support/error.h"

static mp_driver *driver;

MP_PRINTF(1) static void report(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  printf("\nmoonpool-probe\t");
  vprintf(format, arguments);
  printf("\n");
  fflush(stdout);
  va_end(arguments);
}

static void report_trial(const char *key, int device, mp_outcome outcome) {
  const char *word = !outcome ? "works" : outcome == MP_DRIVER_NO_MEMORY ? "full" : "fails";
  report("%s\t%d\t%s\t%s", key, device, word, outcome ? moonpool_last_error() : "");
}

/* dlsym alone would also search the libraries that this one needs. */
static bool defines(void *library, const char *function) {
  void *address = dlsym(library, function);
  struct link_map *own, *holder;
  Dl_info info;
  return address && !dlinfo(library, RTLD_DI_LINKMAP, &own) &&
         dladdr1(address, &info, (void **)&holder, RTLD_DL_LINKMAP) && own == holder;
}

/* A library that has cuMemCreate sees pages too, and one that has cudaLaunchKernel is a whole runtime. */
static void report_hooks(void) {
  static const char *const plain[] = {"cudaMalloc", "cuMemAlloc_v2"};
  const char *setting = getenv("LD_PRELOAD");
  char *list = strdup(setting ? setting : ""), *rest = list;
  for (const char *name; (name = strsep(&rest, ": "));) {
    void *library = *name ? dlopen(name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (*name && !library) report("unloaded\t%s", name);
    if (!library || defines(library, "cuMemCreate") || defines(library, "cudaLaunchKernel")) continue;
    for (size_t i = 0; i < MP_COUNT(plain); i++) {
      if (defines(library, plain[i])) report("hook\t%s\t%s", name, plain[i]);
    }
  }
  free(list);
}

/* Writes at one address, and expects to read the same at the other. */
static mp_outcome try_copy(int device, uintptr_t written, uintptr_t read) {
  char pattern[] = "moonpool doctor", found[sizeof pattern] = "";
  mp_outcome outcome = driver->restore(driver, device, written, sizeof pattern, pattern, 0);
  if (!outcome) outcome = driver->synchronize(driver, device);
  if (!outcome) outcome = driver->save(driver, device, read, sizeof pattern, found);
  if (!outcome && memcmp(pattern, found, sizeof pattern) != 0)
    return MP_FAIL(MP_DRIVER_FAILED, "what was written did not read back");
  return outcome;
}

static mp_outcome try_plain(int device) {
  uintptr_t address;
  mp_outcome outcome = driver->alloc(driver, device, MP_SEGMENT_UNIT, &address);
  if (!outcome) outcome = try_copy(device, address, address);
  return outcome ? outcome : driver->free(driver, device, address);
}

/* The page is mapped twice, as in a stitch. What a failure leaves goes when the process does. */
static mp_outcome try_page(int device, size_t size, bool on_host) {
  if (!size) return MP_FAIL(MP_DRIVER_UNSUPPORTED, "the driver has no virtual memory management for this card");
  uint64_t page = 0;
  uintptr_t address = 0;
  mp_outcome outcome = (on_host ? driver->host_page_create : driver->page_create)(driver, device, size, &page);
  if (!outcome) outcome = driver->reserve(driver, device, 2 * size, &address);
  if (!outcome) outcome = driver->map(driver, device, address, size, page);
  if (!outcome) outcome = driver->map(driver, device, address + size, size, page);
  if (!outcome) outcome = driver->set_access(driver, device, address, 2 * size, 1ULL << device);
  if (!outcome && on_host) outcome = driver->set_host_access(driver, device, address, 2 * size);
  if (!outcome) outcome = try_copy(device, address, address + size);
  if (!outcome) outcome = driver->unmap(driver, device, address, 2 * size);
  if (!outcome) outcome = driver->page_release(driver, device, page);
  return outcome ? outcome : driver->unreserve(driver, device, address, 2 * size);
}

static void try_device(int device) {
  mp_device_facts facts = {0};
  size_t free_bytes = 0;
  report("checking\tGPU %d", device);
  mp_outcome outcome = driver->open(driver, device, &facts);
  if (!outcome) outcome = driver->available(driver, device, &free_bytes);
  if (!outcome) outcome = try_plain(device);
  report_trial("plain", device, outcome);
  report("card\t%d\t%s\t%zu\t%zu", device, mp_cuda_card_name(device).text, facts.capacity_bytes, free_bytes);
  if (outcome) return;
  report("checking\tmapped memory");
  report_trial("mapped", device, try_page(device, facts.granularity, false));
  report("checking\thost pages");
  report_trial("host_pages", device, try_page(device, facts.granularity, true));
}

int main(void) {
  struct utsname system;
  if (!uname(&system)) report("system\t%s\t%s\t%s", system.release, system.machine, gnu_get_libc_version());
  mp_host_memory host = mp_read_host_memory("");
  size_t override_bytes;
  const char *problem = mp_read_host_override(&override_bytes) ? "" : moonpool_last_error();
  report("host\t%zu\t%zu\t%zu\t%zu\t%s", host.available_bytes, host.cgroup_limit_bytes, host.cgroup_room_bytes,
         override_bytes, problem);
  report_hooks();
  report("checking\tdriver");
  driver = mp_cuda_driver();
  report("driver\t%d\t%s", mp_cuda_version(), driver ? "" : moonpool_last_error());
  for (int device = 0; driver && device < driver->device_count; device++) try_device(device);
  report("done");
  return 0;
}
