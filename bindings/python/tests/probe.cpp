// What only C++ can reach: a trace tracker, as NCCL has, and an allocator for a MemPool.
#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

namespace cache = c10::cuda::CUDACachingAllocator;

static std::string &events = *new std::string;

static bool is_backed(size_t address) {
  cudaPointerAttributes attributes{};
  cudaPointerGetAttributes(&attributes, reinterpret_cast<void *>(address));
  return attributes.type == cudaMemoryTypeDevice;
}

// As NCCL does, which asserts that each has a place in that order.
static void sort_for_registration(auto &segments) {
  if constexpr (requires { segments[0].registration_counter; }) {
    std::erase_if(segments, [](const auto &segment) { return segment.registration_counter < 0; });
    std::ranges::sort(segments, {}, [](const auto &segment) { return segment.registration_counter; });
  }
}

static void observe_rejections_of(auto *allocator, size_t *figures) {
  auto note = [=](int64_t, size_t size, size_t reserved, size_t capacity) {
    std::ranges::copy(std::array{size, reserved, capacity}, figures);
  };
  if constexpr (requires { allocator->attachOomRejectionObserver(note); }) allocator->attachOomRejectionObserver(note);
}

extern "C" {

int supplied, taken_back;
size_t rejection[3];

void observe_rejections() { observe_rejections_of(cache::get(), rejection); }

// Each event is a line: its action, size, pool, and whether its memory was there at the time.
void track() {
  cache::attachAllocatorTraceTracker([](const cache::TraceEntry &entry) {
    events +=
        c10::str(int{entry.action_}, " ", entry.size_, " ", entry.mempool_.second, " ", is_backed(entry.addr_), "\n");
  });
}

void refuse_segments() {
  cache::attachAllocatorTraceTracker([](const cache::TraceEntry &entry) {
    TORCH_CHECK(entry.action_ != cache::TraceEntry::SEGMENT_MAP, "it cannot be registered");
  });
}

const char *tracked() { return events.c_str(); }

// Allocates and frees once another thread is inside await_churn(), which holds the GIL until that is done.
void churn(std::atomic<int> *started, std::atomic<int> *stage) {
  *started = 1;
  while (*stage != 1) usleep(100);
  cache::raw_delete(cache::raw_alloc(512));
  *stage = 2;
}

int await_churn(std::atomic<int> *stage) {
  *stage = 1;
  for (int naps = 0; naps < 30000 && *stage != 2; naps++) usleep(1000);
  return *stage == 2;
}

size_t largest_workspace() {
  size_t largest = 0;
  cache::cacheInfo(0, &largest);
  return largest;
}

void *supply(size_t size, int, void *) {
  void *segment = nullptr;
  supplied += cudaMalloc(&segment, size) == cudaSuccess;
  return segment;
}

// Each segment lies below the one before.
void *supply_downwards(size_t size, int, void *) {
  static char *next;
  if (!next && !cudaMalloc(&next, 512 << 20)) next += 512 << 20;
  return next -= size;
}

// One segment, whose page can be released and made again behind the allocator's back, as vLLM's can.
static CUdeviceptr sleeper;
static size_t sleeper_bytes;
static CUmemGenericAllocationHandle sleeper_page;

int wake_up() {
  CUmemAllocationProp page{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemAccessDesc access{page.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return cuMemCreate(&sleeper_page, sleeper_bytes, &page, 0) || cuMemMap(sleeper, sleeper_bytes, 0, sleeper_page, 0) ||
         cuMemSetAccess(sleeper, sleeper_bytes, &access, 1);
}

int fall_asleep() { return cuMemUnmap(sleeper, sleeper_bytes) || cuMemRelease(sleeper_page); }

void *supply_sleeper(size_t size, int, void *) {
  sleeper_bytes = size;
  return cuMemAddressReserve(&sleeper, size, 0, 0, 0) || wake_up() ? nullptr : reinterpret_cast<void *>(sleeper);
}

void keep(void *, size_t, int, void *) {}

void *refuse(size_t, int, void *) { return nullptr; }

void take_back_and_throw(void *segment, size_t, int, void *) {
  cudaFree(segment);
  throw std::runtime_error("it was not mine");
}

size_t registration_order(uint64_t first, uint64_t second, size_t *addresses) {
  auto segments = cache::snapshot({first, second}).segments;
  sort_for_registration(segments);
  for (const auto &segment : segments) *addresses++ = segment.address;
  return segments.size();
}

void take_back(void *segment, size_t, int, void *) { taken_back += cudaFree(segment) == cudaSuccess; }
}
