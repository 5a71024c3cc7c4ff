/* driver_probe answers|costs [GROUP]: lists the groups, or runs one on whichever libcuda.so.1 the loader finds.
 *
 * It prints lines of fields with tabs between them. It uses no part of moonpool. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "kernels.h"
#include "probe.h"

enum { NEWEST_INTERFACE = 12080, EXIT_USAGE = 2, EXIT_SKIPPED = 77 };

struct driver cu;
CUcontext context;
bool is_fake;
CUmemAllocationProp usual_page, bare_page, host_page;

void must(CUresult result, const char *call) {
  if (!result) return;
  printf("%s gave error %d\n", call, result);
  exit(EXIT_FAILURE);
}

void skip(const char *why, CUresult result) {
  printf("%s: error %d\n", why, result);
  exit(EXIT_SKIPPED);
}

int attribute(int which) {
  int value;
  return cu.DeviceGetAttribute(&value, (CUdevice_attribute)which, 0) ? -1 : value;
}

size_t free_bytes(void) {
  size_t available, total;
  MUST(cu.MemGetInfo(&available, &total));
  return available;
}

CUdeviceptr new_range(size_t size) {
  CUdeviceptr at;
  MUST(cu.MemAddressReserve(&at, size, 0, 0, 0));
  return at;
}

CUdeviceptr new_segment(size_t size) {
  CUdeviceptr at;
  MUST(cu.MemAlloc(&at, size));
  return at;
}

handle new_page(size_t size) {
  handle page;
  MUST(cu.MemCreate(&page, size, &usual_page, 0));
  return page;
}

CUstream new_stream(void) {
  CUstream stream;
  MUST(cu.StreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

CUevent new_event(void) {
  CUevent event;
  MUST(cu.EventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

CUresult grant(CUdeviceptr at, size_t size) {
  CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return cu.MemSetAccess(at, size, &access, 1);
}

void map(CUdeviceptr at, size_t size, handle page) {
  MUST(cu.MemMap(at, size, 0, page, 0));
  MUST(grant(at, size));
}

void need_host_pages(void) {
  handle page;
  CUresult result = cu.MemCreate(&page, 2 * MIB, &host_page, 0);
  if (result) skip("the driver makes no host pages", result);
  MUST(cu.MemRelease(page));
}

unsigned word_at(CUdeviceptr at) {
  unsigned word = 0;
  return cu.CtxSynchronize() || cu.Memcpy((CUdeviceptr)&word, at, sizeof word) ? 0 : word;
}

static CUresult absent(void) { return CUDA_ERROR_NOT_FOUND; }

static void *find(void *library, const char *name) {
  CUresult (*get_version)(int *) = dlsym(library, "cuDriverGetVersion");
  CUresult (*get_address)(const char *, void **, int, cuuint64_t, void *) = dlsym(library, "cuGetProcAddress_v2");
  int version;
  void *function = NULL;
  if (!get_version || !get_address) must(CUDA_ERROR_NOT_FOUND, "looking for CUDA 12's cuGetProcAddress");
  MUST(get_version(&version));
  get_address(name, &function, version < NEWEST_INTERFACE ? version : NEWEST_INTERFACE, 0, NULL);
  return function ? function : (void *)absent;
}

static void start_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) must(CUDA_ERROR_NOT_FOUND, dlerror());
  is_fake = dlsym(library, "fake_cuda_stall");
#define FIND(name) cu.name = find(library, "cu" #name);
  EACH_FUNCTION(FIND)
  FIND(CtxRecordEvent)
  MUST(cu.Init(0));
  MUST(cu.DevicePrimaryCtxRetain(&context, 0));
  MUST(cu.CtxSetCurrent(context));

  bare_page = (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE}};
  usual_page = host_page = bare_page;
  if (attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) > 0) {
    usual_page.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
  usual_page.allocFlags.gpuDirectRDMACapable =
      attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) > 0;
  int node = attribute(MP_CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
  host_page.location = (CUmemLocation){(CUmemLocationType)MP_CU_MEM_LOCATION_TYPE_HOST_NUMA, node < 0 ? 0 : node};
}

int main(int count, char **words) {
  const char *kind = count > 1 ? words[1] : "";
  if (!strcmp(kind, "kernels")) return fputs(KERNELS_PTX, stdout) < 0;
  const group *groups = !strcmp(kind, "answers") ? answer_groups : !strcmp(kind, "costs") ? cost_groups : NULL;
  setvbuf(stdout, NULL, _IOLBF, 0);
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  for (const group *g = groups; g && g->name; g++) {
    if (count == 2) {
      puts(g->name);
    } else if (!strcmp(g->name, words[2])) {
      start_driver();
      printf("driver\t%s\n", is_fake ? "fake" : "real");
      g->run();
      return EXIT_SUCCESS;
    }
  }
  if (groups && count == 2) return EXIT_SUCCESS;
  fputs("usage: driver_probe answers|costs [GROUP], or driver_probe kernels\n", stderr);
  return EXIT_USAGE;
}
