// PyTorch's CUDAAllocator over moonpool's public header. It is compiled for the installed PyTorch on first use.
//
// Methods that only newer releases have lack `override`; -Werror=overloaded-virtual catches one whose signature
// changes.
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/env.h>
#include <pthread.h>

#include <optional>

#include "frames.hpp"
#include "history.hpp"
#include "host.hpp"
#include "imports.hpp"
#include "page_server.hpp"
#include "pools.hpp"
#include "regions.hpp"
#include "settings.hpp"
#include "stats.hpp"

namespace moonpool_torch {
namespace {

// Never destroyed: tensors are freed while the process exits.
// NOLINTBEGIN(cert-err58-cpp)
History &history = *new History;
Pools &pools = *new Pools;
PoolStats<> &pool_stats = *new PoolStats<>;
Settings &settings = *new Settings;
// NOLINTEND(cert-err58-cpp)
std::atomic<moonpool_reclaim_fn *> user_reclaim;

// ---- Blocks ----

struct Refusal {
  size_t request, limit, free;
};
thread_local std::optional<Refusal> refusal;

c10::Device cuda(int device) { return {c10::kCUDA, static_cast<DeviceIndex>(device)}; }

void tell_profiler(const moonpool_block &block, int64_t sign) {
  moonpool_stats stats = stats_of(static_cast<DeviceIndex>(block.device));
  c10::reportMemoryUsageToProfiler(block.address, sign * static_cast<int64_t>(block.size),
                                   stats.allocated_bytes.all.current, stats.reserved_bytes.all.current,
                                   cuda(block.device));
}

void *announce(void *ptr) {
  if (C10_UNLIKELY(c10::memoryProfilingEnabled())) tell_profiler(find_block(ptr), 1);
  if (const auto *sanitizer = c10::impl::GPUTrace::get_trace())
    (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
  return ptr;
}

void free_block(void *ptr) {
  if (!ptr) return;
  if (const auto *sanitizer = c10::impl::GPUTrace::get_trace())
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
  History::Scope scope(history, RecordContext::ALL);
  moonpool_block block;
  block.struct_size = sizeof block;
  bool profiled = c10::memoryProfilingEnabled() && !moonpool_find_block(core, ptr, &block);
  PageServer::unshare(ptr);
  if (int status = moonpool_free(core, ptr)) check(status);
  if (profiled) tell_profiler(block, -1);
}

void *take_uncached(size_t size) {
  void *ptr;
  C10_CUDA_CHECK(cudaMalloc(&ptr, size));
  return ptr;
}

void free_uncached(void *ptr) { C10_CUDA_CHECK_WARN(cudaFree(ptr)); }

c10::DataPtr own(void *ptr, DeviceIndex device) { return {ptr, ptr, free_block, cuda(device)}; }

void reclaim(void *, int device, size_t wanted_bytes) {
  if (auto *callback = user_reclaim.load()) callback(nullptr, device, wanted_bytes);
  guarded(Host::collect_shared_blocks);
}

class Allocator final : public cache::CUDAAllocator {
 public:
  explicit Allocator(cache::CUDAAllocator *native) : native_(native) {}

  std::string name() override { return Settings::is_parsing ? native_->name() : "moonpool"; }
  bool initialized() override { return core; }

  void init(int device_count) override {
    if (core) return;
    settings.update();
    moonpool *started = moonpool_default();
    TORCH_CHECK(started, "moonpool cannot start: ", moonpool_last_error());
    Host::attach(started);
    auto note = [](void *, int, size_t request, size_t limit, size_t free) { refusal = {request, limit, free}; };
    check(moonpool_attach_oom_observer(started, note, nullptr));
    check(moonpool_set_reclaim(started, reclaim, nullptr));
    check(moonpool_set_stack_source(started, Frames::gather, nullptr));
    device_count_ = static_cast<DeviceIndex>(device_count);
    settings.limits.start();
    on_first_use = [](DeviceIndex device) { settings.limits.open(device); };
    core = started;
    pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
    settings.update();
    listen();
  }

  // ---- Allocating ----

  c10::DataPtr allocate(size_t size) override {
    if (C10_LIKELY(size && isEnabled())) {
      auto [device, stream] = see_request(std::nullopt);
      return own(take(device, size, stream), device);
    }
    DeviceIndex device = c10::cuda::current_device();
    if (isEnabled()) return own(nullptr, device);
    void *ptr = size ? take_uncached(size) : nullptr;
    return {ptr, ptr, free_uncached, cuda(device)};
  }

  void *raw_alloc(size_t size) override { return take_raw(size, std::nullopt); }
  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override { return take_raw(size, stream); }
  void raw_delete(void *ptr) override {
    bool is_uncached = (has_raw_uncached_ || !isEnabled()) && !is_live(ptr);
    is_uncached ? free_uncached(ptr) : free_block(ptr);
  }

  // PyTorch compares this with a storage's own deleter, so with caching off it follows allocate().
  c10::DeleterFnPtr raw_deleter() const override { return isEnabled() ? free_block : free_uncached; }

  c10::DataPtr allocateWithAddress(size_t size, void *address) {
    DeviceIndex device = c10::cuda::current_device();
    if (!size) return own(nullptr, device);
    History::is_placing = true;
    auto done = c10::make_scope_exit([] { History::is_placing = false; });
    return place(device, size, c10::cuda::getCurrentCUDAStream(device).stream(), address);
  }

  void enable(bool value) override { enabled_ = value; }
  bool isEnabled() const override { return enabled_ && !caching_forbidden_; }

  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr &ptr, c10::cuda::CUDAStream stream) override {
    if (!ptr.get() || ptr.get_deleter() != free_block) return;  // Memory from IPC, for one, is not ours.
    see(stream);
    check(moonpool_record_stream(core_for(stream.device_index()), ptr.get(), stream.device_index(), stream.stream()));
  }

  void emptyCache(MempoolId_t id) override {
    if (is_forked) return;
    History::Scope scope(history, RecordContext::ALL);
    bool outer = std::exchange(Sources::raises_errors, !number_of(id));
    auto done = c10::make_scope_exit([outer] { Sources::raises_errors = outer; });
    for (DeviceIndex device = 0; device < device_count_; device++) {
      if (!is_used(device)) continue;
      if (!number_of(id)) {
        check(moonpool_empty_cache(core, device));
      } else if (moonpool_pool_empty(core, device, number_of(id))) {
        TORCH_WARN("moonpool: ", moonpool_last_error());  // MemPool's destructor is the caller.
      }
    }
    throw_held();
  }

  // ---- Figures ----

  cache::DeviceStats getDeviceStats(DeviceIndex device) override {
    cache::DeviceStats stats =
        convert(is_valid_and_used(device) ? stats_of(device) : moonpool_stats{.max_split_size = -1});
    pool_stats.add_to(stats, device);
    settings.limits.add_to(stats, device);
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    if (is_valid_and_used(device)) check(moonpool_reset_accumulated_stats(core, device));
    pool_stats.reset(device, &Stat::reset_accumulated);
    settings.limits.reset_rejections(device);
  }

  void resetPeakStats(DeviceIndex device) override {
    if (is_valid_and_used(device)) check(moonpool_reset_peak_stats(core, device));
    pool_stats.reset(device, &Stat::reset_peak);
  }

  double getMemoryFraction(DeviceIndex device) override {
    moonpool_stats stats = stats_of(device);
    return stats.limit_bytes < 0 ? 1
                                 : static_cast<double>(stats.limit_bytes) / static_cast<double>(stats.capacity_bytes);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override { settings.limits.set(device, fraction); }

  // cudnn.benchmark sizes its workspace by this.
  void cacheInfo(DeviceIndex device, size_t *largest) override {
    if (!*largest) *largest = getMemoryInfo(device).first;
    *largest = std::max<size_t>(*largest, stats_of(device, moonpool_get_stats).largest_free_block_bytes);
  }

  std::vector<cache::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    std::map<std::pair<void *, bool>, size_t> sums;
    walk(device, [&](const moonpool_block *block) {
      if (block && block->mapped) sums[{block->stream, block->small}] += block->size;
    });
    std::vector<cache::StreamSegmentSize> sizes;
    sizes.reserve(sums.size());
    for (const auto &[key, size] : sums) sizes.emplace_back(static_cast<cudaStream_t>(key.first), key.second, size);
    return sizes;
  }

  // ---- History and observers ----

  bool isHistoryEnabled() override { return history.enabled(); }

#if MP_TORCH_VERSION > 210
  void recordHistory(bool enabled, cache::CreateContextFn recorder, size_t most, RecordContext level, bool clear,
                     const std::vector<std::string> &skipped) override {
    uint32_t mask = 0;
    for (const auto &action : skipped) mask |= 1U << c10::CachingDeviceAllocator::parseTraceEntryAction(action);
    history.configure(enabled, recorder, most, level, clear, mask);
    listen();
  }

  cache::SnapshotInfo snapshot(MempoolId_t id, bool with_traces) override { return take_snapshot(id, with_traces); }
#else
  void recordHistory(bool enabled, cache::CreateContextFn recorder, size_t most, RecordContext level,
                     bool clear) override {
    history.configure(enabled, recorder, most, level, clear, 0);
    listen();
  }

  cache::SnapshotInfo snapshot(MempoolId_t id) override { return take_snapshot(id, true); }
#endif

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &metadata) override {
    if (history.enabled()) history.annotate(c10::cuda::current_device(), metadata);
  }

  void pushCompileContext(std::string &context) override { History::compile_contexts.push_back(context); }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

  bool supportsUserMetadata() { return true; }
  void setUserMetadata(const std::string &metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }
  Context getContextForPointer(const void *ptr) { return history.context_of(ptr); }

  void annotateMemory(const void *ptr, const std::string &metadata) {
    TORCH_CHECK(is_live(ptr), "moonpool: there is no live allocation at ", ptr, " to annotate");
    annotate<TraceEntry>(find_block(ptr), metadata);
  }

  void attachAllocatorTraceTracker(cache::AllocatorTraceTracker tracker) override {
    history.attach(std::move(tracker));
    listen();
  }

  void attachOutOfMemoryObserver(cache::OutOfMemoryObserver observer) override {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  void attachOomRejectionObserver(cache::OutOfMemoryObserver observer) {
    std::lock_guard lock(mutex_);
    rejection_observers_.push_back(std::move(observer));
  }

  // ---- Pools and graphs ----

#if MP_TORCH_VERSION > 210
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, Source source) override {
    count_pools();
    pools.retain(device, number_of(id), std::move(source));
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool lends) override {
    pools.set(device, number_of(id), &moonpool_pool_options::lend_on_oom, lends);
  }
#else
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, CUDAAllocator *source) override {
    pools.retain(device, number_of(id), Source(Source(), source));  // The job owns it.
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t id) override {
    pools.set(device, number_of(id), &moonpool_pool_options::lend_on_oom, true);
  }
#endif

  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    pools.set(device, number_of(id), &moonpool_pool_options::no_split, true);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, Pools::Filter filter) override {
    count_pools();
    pools.begin(device, number_of(id), std::move(filter), !settings.graph_pools_are_plain());
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override { pools.end(device, number_of(id)); }
  void releasePool(DeviceIndex device, MempoolId_t id) override { pools.release(device, number_of(id)); }
  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override { return pools.uses(device, number_of(id)); }

  void markCaptureBegin(DeviceIndex device) {
    check(moonpool_capture_begin(core_for(device), device));
    marked_captures_[device & 63]++;
  }

  void markCaptureEnd(DeviceIndex device) {
    if (!marked_captures_[device & 63]) return;  // The capture failed to begin.
    marked_captures_[device & 63]--;
    check(moonpool_capture_end(core, device));
  }

  bool isCaptureContext(DeviceIndex device) { return marked_captures_[device & 63] && is_capturing(device); }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                const std::unordered_set<void *> &expected) override {
    auto live = live_blocks(device, number_of(id));
    return live.size() == expected.size() &&
           std::all_of(live.begin(), live.end(), [&](const auto &block) { return expected.count(block.address); });
  }

  std::shared_ptr<cache::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    return pools.checkpoint(device, number_of(id));
  }

  cache::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                std::shared_ptr<cache::AllocatorState> state) override {
    const auto *checkpoint = dynamic_cast<const Checkpoint *>(state.get());
    TORCH_CHECK(checkpoint && pools.uses(device, checkpoint->pool), "moonpool: the checkpoint's pool was released");
    cache::CheckpointDelta delta;
    for (const auto &block : live_blocks(device, checkpoint->pool)) {
      free_block(block.address);
      delta.ptrs_freed.push_back(block.address);
    }
    for (const auto &block : checkpoint->live)
      delta.dataptrs_allocd.push_back(place(device, block.requested, block.stream, block.address));
    return delta;
  }

  // ---- Other devices and processes ----

  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    c10::cuda::CUDAGuard on_device(user);
    cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
    if (error == cudaErrorPeerAccessAlreadyEnabled) cudaGetLastError(), error = cudaSuccess;
    C10_CUDA_CHECK(error);
    check(moonpool_enable_peer(core_for(owner), owner, user));
    imports_.enable_peer(owner, user);
  }

  // Without peer access, only the peer call can copy mapped memory between devices. But a graph cannot capture it.
  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream,
                          bool has_peer_access) override {
    if (has_peer_access || to_device == from_device || (is_plain(to) && is_plain(from)))
      return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  void copy_data(void *to, const void *from, size_t size) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice));
  }

  void *getBaseAllocation(void *ptr, size_t *size) override {
    moonpool_block block = find_block(ptr);
    TORCH_CHECK(!block.mapped,
                "moonpool: this tensor is in mapped memory, which has no base that raw CUDA IPC could share. ",
                plain_memory_advice);
    if (size) *size = block.segment_size;
    return block.segment;
  }

  // A plain segment's handle is as PyTorch's own: a version, a letter for cudaMalloc, and CUDA's handle.
  cache::ShareableHandle shareIpcHandle(void *ptr) override {
    moonpool_block block = find_block(ptr);
    check(moonpool_declare_shared(core, ptr));
    if (block.mapped) return PageServer::share(block);
    void *segment = block.segment;
    cudaIpcMemHandle_t handle;
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, segment));
    return {static_cast<char *>(ptr) - static_cast<char *>(segment),
            std::string("\2c").append(handle.reserved, sizeof handle)};
  }

  // Another process's memory is no allocator's, and PyTorch's own knows every other form of handle.
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (handle.size() != sizeof(cudaIpcMemHandle_t) && handle.starts_with(handle_magic)) return imports_.open(handle);
    std::call_once(native_started_, [&] { native_->init(device_count_); });
    return native_->getIpcDevPtr(std::move(handle));
  }

 private:
  // A request's device and stream. PyTorch's allocator makes one call of the driver for a cache hit, to learn the
  // device. So does this, but for a side stream in a process that sees several devices.
  std::pair<DeviceIndex, cudaStream_t> see_request(std::optional<cudaStream_t> given) {
    bool has_several = device_count_ != 1;
    Host::Context context = has_several ? Host::context(device_count_) : Host::Context{};
    cudaStream_t stream = given ? *given : c10::cuda::getCurrentCUDAStream(context.device).stream();
    stream ? see_capture(context.device, stream) : Host::see(has_several ? context : Host::context(device_count_));
    return {context.device, stream};
  }

  void *take_raw(size_t size, std::optional<cudaStream_t> given) {
    if (!size) return nullptr;
    if (C10_UNLIKELY(!isEnabled())) {
      has_raw_uncached_ = true;
      return take_uncached(size);
    }
    auto [device, stream] = see_request(given);
    return take(device, size, stream);
  }

  void *take(DeviceIndex device, size_t size, cudaStream_t stream) {
    History::Scope scope(history, RecordContext::STATE);
    std::optional<OutsideRegions> outside;
    if (C10_UNLIKELY(OutsideRegions::any_exists.load(std::memory_order_relaxed)))
      outside.emplace(pools.has_capture(device));
    void *ptr;
    if (int status = moonpool_alloc(core_for(device), device, size, stream, &ptr)) fail(status, device, size);
    if (C10_UNLIKELY(has_ever_held.load(std::memory_order_relaxed)) && held_exception) {
      moonpool_free(core, ptr);
      throw_held();
    }
    if (C10_UNLIKELY(outside)) outside->note(ptr);
    return announce(ptr);
  }

  cache::SnapshotInfo take_snapshot(MempoolId_t id, bool with_traces) {
    settings.update();
    return history.snapshot(device_count_, number_of(id), with_traces);
  }

  // Another library may be capturing one of PyTorch's streams, and a cache hit asks the driver nothing.
  void see_capture(DeviceIndex device, cudaStream_t stream) {
    if (C10_UNLIKELY(Host::is_captured(device, stream)) && !pools.has_capture(device))
      check(moonpool_declare_stream(core_for(device), device, stream, MOONPOOL_STREAM_CAPTURED));
  }

  // Most jobs pass the same few streams again and again.
  void see(c10::cuda::CUDAStream stream) {
    uint64_t key = static_cast<uint64_t>(stream.id()) << 8 | (stream.device_index() + 1U);
    auto &slot = seen_streams_[key % std::size(seen_streams_)];
    if (slot.load(std::memory_order_relaxed) != key) Host::see(stream);
    slot.store(key, std::memory_order_relaxed);
    if (!stream.id()) Host::see(Host::context(device_count_));
  }

  c10::DataPtr place(DeviceIndex device, size_t size, void *stream, void *address) {
    History::Scope scope(history, RecordContext::STATE);
    int status = moonpool_alloc_at(core_for(device), device, size, stream, address);
    TORCH_CHECK(status != MOONPOOL_ERROR_MISUSE, "moonpool: no block of ", size, " bytes can have the exact address ",
                address, ". It must be aligned to kMinBlockSize (512 bytes), and idle on the block's stream.");
    check(status);
    return own(announce(address), device);
  }

  // Observers may throw, so they are called here and not by the core.
  C10_NOINLINE void fail(int status, DeviceIndex device, size_t size) {
    std::string message = moonpool_last_error();
    auto figures = std::exchange(refusal, std::nullopt);
    throw_held();
    if (status != MOONPOOL_ERROR_OOM) check(status);
    // People search for these words, which come of a size that is negative or has overflowed.
    TORCH_CHECK_WITH(OutOfMemoryError, size < 1ULL << 60,
                     "CUDA out of memory. Tried to allocate more than 1EB memory.");
    moonpool_stats stats = stats_of(device);
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), stats.allocated_bytes.all.current,
                                     stats.reserved_bytes.all.current, cuda(device));
    bool is_rejected = figures && settings.limits.reject(device, stats, size, figures->free);
    auto observers = (std::lock_guard(mutex_), is_rejected ? rejection_observers_ : observers_);
    for (const auto &observer : observers) {
      if (is_rejected) observer(device, size, stats.reserved_bytes.all.current, stats.capacity_bytes);
      if (figures && !is_rejected) observer(device, figures->request, figures->limit, figures->free);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, false, message);
  }

  bool is_valid_and_used(DeviceIndex device) const {
    TORCH_CHECK(device >= 0 && device < device_count_, "Invalid device argument ", int{device}, ": did you call init?");
    return is_used(device);
  }

  template <class Entry>
  void annotate(const moonpool_block &block, const std::string &metadata) {
    if constexpr (requires { Entry::ANNOTATE; }) {
      History::Scope scope(history, RecordContext::ALLOC);
      history.add(Entry::ANNOTATE, {0, block.address, block.stream, block.requested, block.pool, block.device},
                  metadata);
    }
  }

  void count_pools() {
    if (pool_stats.reported && !has_pools_.exchange(true)) listen();
  }

  // The hot path pays for events only while somebody wants them.
  void listen() {
    auto hear = [](void *, const moonpool_event *event) {
      guarded([&] {
        pool_stats.hear(*event);
        history.hear(*event);
      });
    };
    std::lock_guard lock(mutex_);
    if (core) check(moonpool_set_tracker(core, has_pools_ || history.is_needed() ? +hear : nullptr, nullptr));
  }

  cache::CUDAAllocator *const native_;
  std::once_flag native_started_;
  const bool caching_forbidden_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  std::atomic<bool> enabled_{true}, has_pools_{false}, has_raw_uncached_{false};
  std::atomic<int> marked_captures_[64] = {};
  std::atomic<uint64_t> seen_streams_[251] = {};
  DeviceIndex device_count_ = 0;
  std::mutex mutex_;
  std::vector<cache::OutOfMemoryObserver> observers_, rejection_observers_;
  Imports imports_{[this](DeviceIndex device) { return marked_captures_[device & 63] || pools.has_capture(device); }};
};

}  // namespace

// ---- For Python ----

#pragma GCC visibility push(default)

// False if PyTorch's allocator has started.
extern "C" bool moonpool_torch_install() {
  if (cache::get()->initialized()) return false;
  auto *allocator = new Allocator(cache::get());
  cache::allocator = allocator;
  c10::SetAllocator(c10::kCUDA, allocator, UINT8_MAX);  // torch.accelerator looks here. The highest priority wins.
  settings.watch();
  return true;
}

extern "C" moonpool *moonpool_torch_core() { return core; }
extern "C" void moonpool_torch_set_reclaim(moonpool_reclaim_fn *callback) { user_reclaim = callback; }
extern "C" void moonpool_torch_set_garbage_collector(void (*collect)(int, size_t)) {
  Host::garbage_collector = collect;
}
extern "C" void moonpool_torch_set_census_taker(void (*take)()) { Host::census_taker = take; }
extern "C" void moonpool_torch_set_workspace_test(int (*test)()) { Host::workspace_test = test; }
extern "C" void moonpool_torch_set_miss_watcher(void (*watch)()) { Host::miss_watcher = watch; }
extern "C" void moonpool_torch_count_regions(int change) {
  OutsideRegions::any_exists = true;
  OutsideRegions::open_count += change;
}

extern "C" void moonpool_torch_begin_trial(bool refuses) {
  OutsideRegions::any_exists = true;
  OutsideRegions::trial = {refuses, {}};
}

// The blocks that were taken for tensors, and that PyTorch has kept.
extern "C" int moonpool_torch_end_trial() {
  auto trial = std::exchange(OutsideRegions::trial, std::nullopt);
  return trial ? static_cast<int>(std::ranges::count_if(trial->others, is_live)) : 0;
}

extern "C" void moonpool_torch_watch_capture(Capture *capture) { Pools::watched = capture; }

// An error in one of these two is raised by the thread's next request.
extern "C" void moonpool_torch_need_plain(Plain plain) {
  guarded([&] { settings.need(plain); });
}

extern "C" void moonpool_torch_abandon_capture(const Capture *capture) {
  guarded([&] { pools.abandon(*capture); });
}

#pragma GCC visibility pop

}  // namespace moonpool_torch
