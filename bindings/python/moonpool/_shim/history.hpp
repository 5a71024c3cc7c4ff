// PyTorch's own history: _record_memory_history, _snapshot and trace trackers.
//
// It is apart from moonpool's ring, so a library that turns it on or off cannot cost an OOM dump its trace.
#pragma once

#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDAAllocatorConfig.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "common.hpp"

namespace moonpool_torch {

using Context = std::shared_ptr<c10::GatheredContext>;
using cache::RecordContext;
using cache::TraceEntry;

class History {
 public:
  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;
  static inline thread_local bool is_placing;  // The job has asked for a block at an address.

  // Gathers the thread's stack, which may take the GIL, for the events of the call that follows.
  class Scope {
   public:
    Scope(const History &history, RecordContext level) : gathers_(history.level_.load() >= level) {
      if (C10_UNLIKELY(gathers_)) outer_ = std::exchange(current_, history.recorder_.load()());
    }
    ~Scope() {
      if (C10_UNLIKELY(gathers_)) current_ = std::move(outer_);
    }

   private:
    bool gathers_;
    Context outer_;
  };

  bool enabled() const { return enabled_; }

  bool is_needed() {
    std::lock_guard lock(mutex_);
    return enabled_ || !trackers_->empty();
  }

  void configure(bool enabled, cache::CreateContextFn recorder, size_t most, RecordContext level, bool clear,
                 uint32_t skipped_actions) {
    std::lock_guard lock(mutex_);
    if (recorder) recorder_ = recorder;
    level_ = enabled && recorder ? level : RecordContext::NEVER;
    enabled_ = enabled;
    most_ = std::max<size_t>(most, 1);
    skipped_actions_ = skipped_actions;
    if (enabled && !clear) return;
    traces_.clear();
    annotations_.clear();
    if (!enabled) blocks_.clear(), segments_.clear();
  }

  void attach(cache::AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex_);
    auto more = std::make_shared<Trackers>(*trackers_);
    more->push_back(std::move(tracker));
    trackers_ = std::move(more);
  }

  void hear(const moonpool_event &event) {
    static constexpr TraceEntry::Action actions[] = {
        TraceEntry::ALLOC,        TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED, TraceEntry::SEGMENT_ALLOC,
        TraceEntry::SEGMENT_FREE, TraceEntry::SEGMENT_MAP,    TraceEntry::SEGMENT_UNMAP,  TraceEntry::OOM};
    add(actions[event.action], event, user_metadata);
  }

  void add(TraceEntry::Action action, const moonpool_event &event, const std::string &metadata) {
    std::unique_lock lock(mutex_);
    if (!enabled_ && trackers_->empty()) return;
    Context context = enabled_ ? follow(action, event.address) : nullptr;
    TraceEntry entry(action, static_cast<DeviceIndex>(event.device), reinterpret_cast<size_t>(event.address),
                     event.size, static_cast<cudaStream_t>(event.stream), id_of(event.pool), c10::getApproximateTime(),
                     level_ >= RecordContext::ALLOC ? std::move(context) : nullptr,
                     compile_contexts.empty() ? "N/A" : compile_contexts.back(), metadata);
    if (is_placing) mark_as_placed(entry);
    if (enabled_ && !(skipped_actions_ >> action & 1)) keep(traces_[event.device], entry);
    if (event.is_alias) return;  // The viewer needs a segment under each block, but a tracker would register it.
    auto trackers = trackers_;
    lock.unlock();
    for (const auto &tracker : *trackers) tracker(entry);
  }

  void annotate(DeviceIndex device, const std::vector<std::pair<std::string, std::string>> &metadata) {
    Annotation entry(device, 0);
    for (const auto &[name, value] : metadata) entry.recordUserMetadata(name, value);
    std::lock_guard lock(mutex_);
    keep(annotations_, entry);
  }

  Context context_of(const void *block) {
    std::lock_guard lock(mutex_);
    return find(blocks_, block);
  }

  cache::SnapshotInfo snapshot(DeviceIndex device_count, uint64_t pool, bool with_traces) {
    cache::SnapshotInfo info{};
    if (with_traces) info.device_traces.resize(device_count);
    for (DeviceIndex device = 0; device < device_count; device++) {
      if (!is_used(device)) continue;
      size_t first = info.segments.size();
      walk(device, [&](const moonpool_block *block) {
        if (block && (!pool || block->pool == pool)) add_block(info.segments, *block);
        if (block || !with_traces) return;
        std::lock_guard lock(mutex_);
        info.device_traces[device].assign(traces_[device].begin(), traces_[device].end());
      });
      std::sort(info.segments.begin() + static_cast<ptrdiff_t>(first), info.segments.end(),
                [](const auto &a, const auto &b) { return a.address < b.address; });
      moonpool_event taken{.pool = pool, .device = device};
      for (size_t at = first; at < info.segments.size(); at++) taken.size += info.segments[at].active_size;
      add(TraceEntry::SNAPSHOT, taken, user_metadata);
    }
    describe_settings(info.config_metadata);
    std::lock_guard lock(mutex_);
    if (with_traces) info.external_annotations.assign(annotations_.begin(), annotations_.end());
    return info;
  }

 private:
  using Annotation = decltype(cache::SnapshotInfo::external_annotations)::value_type;
  using Contexts = std::unordered_map<const void *, Context>;
  using Trackers = std::vector<cache::AllocatorTraceTracker>;

  static Context find(const Contexts &contexts, const void *address) {
    auto found = contexts.find(address);
    return found == contexts.end() ? nullptr : found->second;
  }

  // Keeps track of who allocated what. A free that has no stack of its own shows that of the allocation.
  Context follow(TraceEntry::Action action, void *address) {
    bool of_segment = action == TraceEntry::SEGMENT_ALLOC || action == TraceEntry::SEGMENT_FREE;
    bool ends = action == TraceEntry::FREE_COMPLETED || action == TraceEntry::SEGMENT_FREE;
    Contexts &owners = of_segment ? segments_ : blocks_;
    if ((action == TraceEntry::ALLOC || action == TraceEntry::SEGMENT_ALLOC) && current_) owners[address] = current_;
    if (!ends && action != TraceEntry::FREE_REQUESTED) return current_;
    Context context = current_ && level_ == RecordContext::ALL ? current_ : find(owners, address);
    if (ends) owners.erase(address);
    return context;
  }

  template <class Entry>
  void keep(std::deque<Entry> &ring, const Entry &entry) {
    while (ring.size() >= most_) ring.pop_front();
    auto now = std::chrono::system_clock::now().time_since_epoch();
    ring.emplace_back(entry).time_.t_ = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  }

  void add_block(std::vector<cache::SegmentInfo> &segments, const moonpool_block &block) {
    std::lock_guard lock(mutex_);
    if (block.address == block.segment) {
      auto &segment = segments.emplace_back();
      segment.device = static_cast<DeviceIndex>(block.device);
      segment.address = reinterpret_cast<size_t>(block.segment);
      segment.total_size = block.segment_size;
      segment.stream = static_cast<cudaStream_t>(block.stream);
      segment.is_large = !block.small;
      segment.is_expandable = block.mapped;
      segment.owner_private_pool_id = id_of(block.pool);
      set_serial(segment, block.segment_serial);
      segment.context_when_allocated = find(segments_, block.segment);
    }
    auto &segment = segments.back();
    auto &info = segment.blocks.emplace_back();
    info.size = block.size;
    info.requested_size = block.requested;
    info.allocated = block.state == MOONPOOL_LIVE;
    info.active = block.state != MOONPOOL_IDLE;
    info.context_when_allocated = find(blocks_, block.address);
    segment.allocated_size += info.allocated ? block.size : 0;
    segment.active_size += info.active ? block.size : 0;
    segment.requested_size += block.requested;
  }

  static void mark_as_placed(auto &entry) {
    if constexpr (requires { entry.internal_metadata_; }) entry.internal_metadata_ = "mallocWithAddress";
  }

  // NCCL registers a pool's segments in this order, which must be the same on all ranks.
  static void set_serial(auto &segment, uint64_t serial) {
    if constexpr (requires { segment.registration_counter; })
      segment.registration_counter = static_cast<int32_t>(serial);
  }

  static void describe_settings(auto &settings) {
    using Common = c10::CachingAllocator::AcceleratorAllocatorConfig;
    using Cuda = cache::CUDAAllocatorConfig;
    settings.garbage_collection_threshold = Common::garbage_collection_threshold();
    settings.max_split_size = Common::max_split_size();
    settings.expandable_segments = Common::use_expandable_segments();
    settings.last_allocator_settings = Common::last_allocator_settings();
    settings.roundup_power2_divisions = Common::roundup_power2_divisions();
    settings.pinned_num_register_threads = Cuda::pinned_num_register_threads();
    settings.pinned_use_host_register = Cuda::pinned_use_cuda_host_register();
    settings.release_lock_on_malloc = Cuda::release_lock_on_cudamalloc();
    settings.graph_capture_record_stream_reuse = Cuda::graph_capture_record_stream_reuse();
    describe_pinned<Common>(settings);
  }

  template <class Common>
  static void describe_pinned(auto &settings) {
    if constexpr (requires { settings.max_round_threshold = Common::pinned_max_round_threshold(); }) {
      settings.max_round_threshold = Common::pinned_max_round_threshold();
      settings.max_cached_size = Common::pinned_max_cached_size();
    }
  }

  static inline thread_local Context current_;
  std::atomic<bool> enabled_{false};
  std::atomic<RecordContext> level_{RecordContext::NEVER};
  std::atomic<cache::CreateContextFn> recorder_{nullptr};

  std::mutex mutex_;  // Taken under a device's lock, and guards the rest.
  size_t most_ = 1;
  uint32_t skipped_actions_ = 0;
  std::map<int, std::deque<TraceEntry>> traces_;
  std::deque<Annotation> annotations_;
  Contexts blocks_, segments_;
  std::shared_ptr<const Trackers> trackers_ = std::make_shared<Trackers>();
};

}  // namespace moonpool_torch
