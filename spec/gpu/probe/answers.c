/* How the driver answers at the edges of its calls for memory, events and captures.
 *
 * A line is "answer", the question, the answer, what is expected, and who expects it. */
#include <stdlib.h>
#include <unistd.h>

#include "probe.h"

#define PAGE (20 * MIB)

typedef struct {
  const char *answer, *source;
} expectation;

#define OPEN ((expectation){"", ""})
#define DOCUMENTED(answer) ((expectation){answer, "cuda.h"})
#define NEEDED(answer) ((expectation){answer, "moonpool"})
#define ANY_ERROR "error"

static void say(const char *question, const char *answer, expectation expected) {
  printf("answer\t%s\t%s\t%s\t%s\n", question, answer, expected.answer, expected.source);
}

/* Gives true if the call succeeded. */
static bool call(const char *question, CUresult result, expectation expected) {
  char text[32];
  snprintf(text, sizeof text, "error %d", result);
  say(question, result ? text : "ok", expected);
  return !result;
}

static void number(const char *question, long long value, expectation expected) {
  char text[32];
  snprintf(text, sizeof text, "%lld", value);
  say(question, text, expected);
}

static void whether(const char *question, bool is_so, expectation expected) {
  say(question, is_so ? "yes" : "no", expected);
}

static long long mib_between(unsigned long long from, unsigned long long to) {
  return (long long)(to - from) / (long long)MIB;
}

static CUresult fill(CUdeviceptr at, size_t size, unsigned word) { return cu.MemsetD32Async(at, word, size / 4, NULL); }

/* Each question gets a range and pages of its own, so that a surprising answer does not change the next. */
static CUdeviceptr mapped_pages(int count) {
  CUdeviceptr at = new_range(4 * PAGE);
  for (int i = 0; i < count; i++) MUST(cu.MemMap(at + i * PAGE, PAGE, 0, new_page(PAGE), 0));
  return at;
}

static void device(void) {
  size_t available, total, least, best;
  MUST(cu.MemGetInfo(&available, &total));
  number("MiB in all", mib_between(0, total), OPEN);
  number("MiB that a bare context takes", mib_between(available, total), OPEN);
  number("attribute: mapping", attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED), NEEDED("1"));
  number("attribute: descriptors", attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED), OPEN);
  number("attribute: RDMA on pages", attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED), OPEN);
  number("attribute: fabric handles", attribute(MP_CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED), OPEN);
  number("attribute: host pages", attribute(MP_CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED),
         OPEN);
  MUST(cu.MemGetAllocationGranularity(&least, &usual_page, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  MUST(cu.MemGetAllocationGranularity(&best, &usual_page, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
  number("least granularity, KiB", (long long)least >> 10, OPEN);
  number("recommended granularity, KiB", (long long)best >> 10, OPEN);

  handle page;
  CUmemAllocationProp fabric = usual_page;
  fabric.requestedHandleTypes = (CUmemAllocationHandleType)MP_CU_MEM_HANDLE_TYPE_FABRIC;
  call("create a page with a fabric handle", cu.MemCreate(&page, least, &fabric, 0), OPEN);
  call("create half the granularity", cu.MemCreate(&page, least / 2, &usual_page, 0), DOCUMENTED(ANY_ERROR));
  call("create 0 bytes", cu.MemCreate(&page, 0, &usual_page, 0), OPEN);
  call("create 1 TiB", cu.MemCreate(&page, 1024 * GIB, &usual_page, 0), NEEDED("error 2"));
  call("record an event for the whole context", cu.CtxRecordEvent(context, new_event()), OPEN);
  call("query an event that was never recorded", cu.EventQuery(new_event()), DOCUMENTED("ok"));
}

static CUresult map_part(size_t shift, size_t size, size_t offset) {
  return cu.MemMap(new_range(4 * PAGE) + shift, size, offset, new_page(PAGE), 0);
}

static void mapping(void) {
  call("map a page", map_part(0, PAGE, 0), NEEDED("ok"));
  call("map the start of a page", map_part(0, 4 * MIB, 0), OPEN);
  call("map the middle of a page", map_part(0, 4 * MIB, 4 * MIB), DOCUMENTED(ANY_ERROR));
  call("map the end of a page", map_part(0, PAGE - 4 * MIB, 4 * MIB), DOCUMENTED(ANY_ERROR));
  call("map more than the page", map_part(0, PAGE + 2 * MIB, 0), DOCUMENTED(ANY_ERROR));
  call("map at an odd MiB", map_part(MIB, PAGE, 0), DOCUMENTED(ANY_ERROR));
  call("map over a mapping", cu.MemMap(mapped_pages(1), PAGE, 0, new_page(PAGE), 0), DOCUMENTED(ANY_ERROR));
  call("set access past a mapping", grant(mapped_pages(1), 2 * PAGE), DOCUMENTED(ANY_ERROR));
  call("set access on part of a mapping", grant(mapped_pages(1), 2 * MIB), OPEN);
  CUdeviceptr pair = mapped_pages(2);
  call("set access on two mappings at once", grant(pair, 2 * PAGE), NEEDED("ok"));
  call("set access again", grant(pair, 2 * PAGE), NEEDED("ok"));
  call("unmap two mappings at once", cu.MemUnmap(pair, 2 * PAGE), NEEDED("ok"));
  call("unmap part of a mapping", cu.MemUnmap(mapped_pages(1), 2 * MIB), DOCUMENTED(ANY_ERROR));
  call("unmap what is not mapped", cu.MemUnmap(mapped_pages(0), PAGE), OPEN);
  CUdeviceptr gapped = mapped_pages(1);
  map(gapped + 2 * PAGE, PAGE, new_page(PAGE));
  call("unmap two mappings and the gap between them", cu.MemUnmap(gapped, 3 * PAGE), OPEN);
  call("free part of a range", cu.MemAddressFree(mapped_pages(0), PAGE), DOCUMENTED(ANY_ERROR));
  call("free a range that has mappings", cu.MemAddressFree(mapped_pages(1), 4 * PAGE), OPEN);
}

/* Two pages at one address, and in the other order at a second. */
typedef struct {
  handle first, second;
  CUdeviceptr home, alias;
} stitch;

static stitch new_stitch(void) {
  stitch s = {new_page(PAGE), new_page(PAGE), new_range(2 * PAGE), new_range(2 * PAGE)};
  map(s.home, PAGE, s.first);
  map(s.home + PAGE, PAGE, s.second);
  map(s.alias, PAGE, s.second);
  map(s.alias + PAGE, PAGE, s.first);
  return s;
}

static void aliases(void) {
  size_t before = free_bytes();
  new_page(PAGE);
  number("MiB that an unmapped page of 20 takes", mib_between(free_bytes(), before), OPEN);

  stitch s = new_stitch();
  call("fill across two pages", fill(s.home, 2 * PAGE, 7), NEEDED("ok"));
  MUST(fill(s.home + PAGE, 4, 9));
  whether("a write shows at the other address", word_at(s.alias) == 9 && word_at(s.alias + PAGE) == 7, NEEDED("yes"));

  before = free_bytes();
  if (!call("release a page that is mapped", cu.MemRelease(s.first), DOCUMENTED("ok"))) return;
  number("MiB back after that", mib_between(before, free_bytes()), DOCUMENTED("0"));
  MUST(cu.MemUnmap(s.home, PAGE));
  number("MiB back after one of its two unmaps", mib_between(before, free_bytes()), DOCUMENTED("0"));
  MUST(cu.MemUnmap(s.alias + PAGE, PAGE));
  number("MiB back after both", mib_between(before, free_bytes()), DOCUMENTED("20"));
}

static void pointers(void) {
  stitch s = new_stitch();
  CUdeviceptr inside = s.home + PAGE + 10 * MIB, base;
  size_t size;
  if (call("address range of a pointer into the second page", cu.MemGetAddressRange(&base, &size, inside),
           NEEDED("ok"))) {
    number("its base, in MiB from the reservation", mib_between(s.home, base), NEEDED("20"));
    number("its size, MiB", mib_between(0, size), NEEDED("20"));
  }
  CUresult result = cu.PointerGetAttribute(&base, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, inside);
  if (call("that pointer's range start", result, DOCUMENTED("ok"))) {
    number("that start, in MiB from the reservation", mib_between(s.home, base), OPEN);
  }
  handle found;
  if (call("retain that pointer's handle", cu.MemRetainAllocationHandle(&found, (void *)inside), DOCUMENTED("ok"))) {
    whether("it is the handle that was mapped", found == s.second, DOCUMENTED("yes"));
  }
  CUipcMemHandle legacy;
  call("legacy IPC handle of mapped memory", cu.IpcGetMemHandle(&legacy, s.home), OPEN);
  call("cuMemFree inside mapped memory", cu.MemFree(s.home + 2 * MIB), OPEN);
}

static void descriptors(void) {
  CUmemAllocationHandleType kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  handle bare, imported, page = new_page(PAGE);
  int descriptor;
  MUST(cu.MemCreate(&bare, PAGE, &bare_page, 0));
  call("export a page that was not made for it", cu.MemExportToShareableHandle(&descriptor, bare, kind, 0), OPEN);
  if (!call("export a page", cu.MemExportToShareableHandle(&descriptor, page, kind, 0), DOCUMENTED("ok"))) return;
  CUdeviceptr at = new_range(2 * PAGE);
  map(at, PAGE, page);
  MUST(fill(at, PAGE, 7));
  MUST(cu.CtxSynchronize());
  size_t before = free_bytes();
  MUST(cu.MemUnmap(at, PAGE));
  MUST(cu.MemRelease(page));
  number("MiB back while only a descriptor holds it", mib_between(before, free_bytes()), DOCUMENTED("0"));
  CUresult result = cu.MemImportFromShareableHandle(&imported, (void *)(intptr_t)descriptor, kind);
  if (!call("import it in the same process", result, OPEN)) return;
  close(descriptor);
  map(at + PAGE, PAGE, imported);
  whether("it has kept its contents", word_at(at + PAGE) == 7, DOCUMENTED("yes"));
}

static void addresses(void) {
  enum { MOST_RESERVATIONS = 4000 };
  CUdeviceptr first = new_segment(200 * MIB), second = new_segment(200 * MIB), at;
  number("MiB from one segment of 200 to the next", mib_between(first, second), OPEN);
  MUST(cu.MemFree(first));
  whether("a freed address is used again", new_segment(200 * MIB) == first, OPEN);
  size_t before = free_bytes();
  new_segment(21 * MIB);
  number("MiB that a segment of 21 takes", mib_between(free_bytes(), before), OPEN);
  call("allocate 0 bytes", cu.MemAlloc(&at, 0), DOCUMENTED("error 1"));
  int made = 0;
  CUresult result = CUDA_SUCCESS;
  while (made < MOST_RESERVATIONS && !(result = cu.MemAddressReserve(&at, 90 * GIB, 0, 0, 0))) made++;
  number("reservations of 90 GiB that succeed, of 4,000", made, OPEN);
  call("the last of them", result, OPEN);
}

static void host_pages(void) {
  size_t least, before = free_bytes();
  handle page;
  if (call("granularity", cu.MemGetAllocationGranularity(&least, &host_page, CU_MEM_ALLOC_GRANULARITY_MINIMUM), OPEN)) {
    number("that granularity, KiB", (long long)least >> 10, OPEN);
  }
  if (!call("create on the nearest node", cu.MemCreate(&page, PAGE, &host_page, 0), OPEN)) return;
  number("MiB of the card that it takes", mib_between(free_bytes(), before), OPEN);
  CUdeviceptr at = mapped_pages(1);
  if (!call("map it beside a device page", cu.MemMap(at + PAGE, PAGE, 0, page, 0), OPEN)) return;
  if (!call("set the device's access on both", grant(at, 2 * PAGE), OPEN)) return;
  CUmemAccessDesc for_cpu = {host_page.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  call("set the CPU's access on the device's part", cu.MemSetAccess(at, PAGE, &for_cpu, 1), OPEN);
  call("set the CPU's access on the host's part", cu.MemSetAccess(at + PAGE, PAGE, &for_cpu, 1), OPEN);
  call("fill across both", fill(at, 2 * PAGE, 5), OPEN);
  whether("both read back", word_at(at) == 5 && word_at(at + PAGE) == 5, OPEN);
  unsigned type = 0;
  cu.PointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, at + PAGE);
  number("memory type of the host's part (1 host, 2 device)", type, OPEN);
  static char buffer[2 * PAGE];
  call("copy both to the host at once", cu.Memcpy((CUdeviceptr)buffer, at, 2 * PAGE), OPEN);
  call("copy both to the device at once", cu.Memcpy(new_segment(2 * PAGE), at, 2 * PAGE), OPEN);
  call("synchronise", cu.CtxSynchronize(), OPEN);
  CUmemAllocationProp exportable = host_page;
  exportable.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  int file;
  if (call("create one that can be exported", cu.MemCreate(&page, PAGE, &exportable, 0), OPEN))
    call("export it", cu.MemExportToShareableHandle(&file, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0), OPEN);
}

/* ---- One call in the middle of a capture in global mode, by the thread that captures ---- */

/* clang-format off */
#define EACH_INTRUDER(X) \
  X(ALLOC, "cuMemAlloc", cu.MemAlloc(&at, PAGE)) \
  X(FREE, "cuMemFree", cu.MemFree(spare)) \
  X(RESERVE, "cuMemAddressReserve", cu.MemAddressReserve(&at, PAGE, 0, 0, 0)) \
  X(CREATE, "cuMemCreate", cu.MemCreate(&page, small, &usual_page, 0)) \
  X(MAP, "cuMemMap", cu.MemMap(range + 2 * small, small, 0, page, 0)) \
  X(ACCESS, "cuMemSetAccess", grant(range + small, small)) \
  X(UNMAP, "cuMemUnmap", cu.MemUnmap(range, small)) \
  X(RELEASE, "cuMemRelease", cu.MemRelease(page)) \
  X(INFO, "cuMemGetInfo", cu.MemGetInfo(&available, &total)) \
  X(QUERY, "query an older event", cu.EventQuery(older)) \
  X(WAIT, "wait for an older event", cu.EventSynchronize(older)) \
  X(RECORD, "record on another stream", cu.EventRecord(fresh, other)) \
  X(SYNC_OTHER, "synchronise another stream", cu.StreamSynchronize(other)) \
  X(RECORD_ALL, "cuCtxRecordEvent", cu.CtxRecordEvent(context, fresh)) \
  X(SYNC_ALL, "cuCtxSynchronize", cu.CtxSynchronize())
#define ENUMERATE(id, name, code) id,
#define NAME(id, name, code) name,
#define TRY(id, name, code) if (which == id) result = code;
typedef enum { EACH_INTRUDER(ENUMERATE) INTRUDERS } intruder;
static const char *const intruder_names[] = {EACH_INTRUDER(NAME)};
/* clang-format on */

static void intrude(intruder which, bool relaxed) {
  size_t small = 2 * MIB, available, total;
  CUstream capturing = new_stream(), other = new_stream();
  CUevent older = new_event(), fresh = new_event();
  CUdeviceptr target = new_segment(small), spare = new_segment(PAGE), range = new_range(3 * small), at;
  handle page = new_page(small);
  map(range, small, new_page(small));
  MUST(cu.MemMap(range + small, small, 0, new_page(small), 0));
  MUST(cu.EventRecord(older, other));
  MUST(cu.CtxSynchronize());

  CUstreamCaptureMode mode = relaxed ? CU_STREAM_CAPTURE_MODE_RELAXED : CU_STREAM_CAPTURE_MODE_GLOBAL;
  CUresult result = CUDA_SUCCESS;
  CUgraph graph;
  MUST(cu.StreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_GLOBAL));
  MUST(cu.MemsetD32Async(target, 1, 4, capturing));
  MUST(cu.ThreadExchangeStreamCaptureMode(&mode));
  EACH_INTRUDER(TRY)
  MUST(cu.ThreadExchangeStreamCaptureMode(&mode));
  CUresult ended = cu.StreamEndCapture(capturing, &graph);

  expectation of_call = relaxed && (which == ALLOC || which == INFO) ? NEEDED("ok") : OPEN, of_end = of_call;
  if (which == RECORD_ALL && result != CUDA_ERROR_NOT_FOUND) {
    of_call = DOCUMENTED("error 900");
    of_end = DOCUMENTED("error 901");
  }
  char question[128];
  snprintf(question, sizeof question, "%s%s", intruder_names[which], relaxed ? ", relaxed" : "");
  call(question, result, of_call);
  snprintf(question, sizeof question, "%s%s: end the capture", intruder_names[which], relaxed ? ", relaxed" : "");
  call(question, ended, of_end);
}

static void capture(void) {
  for (intruder which = 0; which < INTRUDERS; which++) {
    intrude(which, false);
    intrude(which, true);
  }
}

static void graphs(void) {
  CUstream stream = new_stream();
  CUgraph graph;
  CUgraphExec runnable;
  MUST(cu.StreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  stitch s = new_stitch();
  MUST(cu.MemsetD32Async(s.alias, 3, 2 * PAGE / 4, stream));
  if (!call("end a capture that mapped and stitched", cu.StreamEndCapture(stream, &graph), OPEN)) return;
  if (!call("instantiate it", cu.GraphInstantiateWithFlags(&runnable, graph, 0), OPEN)) return;
  call("launch it", cu.GraphLaunch(runnable, stream), OPEN);
  whether("it wrote through the stitch", word_at(s.home) == 3, OPEN);
  MUST(cu.MemUnmap(s.alias, 2 * PAGE));
  map(s.alias, 2 * PAGE, new_page(2 * PAGE));
  MUST(fill(s.alias, 2 * PAGE, 1));
  MUST(cu.CtxSynchronize());
  call("launch it after its addresses got another page", cu.GraphLaunch(runnable, stream), OPEN);
  call("synchronise", cu.CtxSynchronize(), OPEN);
  whether("it wrote to the new page", word_at(s.alias + PAGE) == 3, OPEN);
}

const group answer_groups[] = {{"device", device},       {"mapping", mapping},
                               {"aliases", aliases},     {"capture", capture},
                               {"graphs", graphs},       {"descriptors", descriptors},
                               {"pointers", pointers},   {"host pages", host_pages},
                               {"addresses", addresses}, {0}};
