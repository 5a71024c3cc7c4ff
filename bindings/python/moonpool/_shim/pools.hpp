// PyTorch's private pools: MemPool, the pools of graphs, and their checkpoints.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "sources.hpp"

namespace moonpool_torch {

struct Checkpoint : cache::AllocatorState {
  uint64_t pool;
  std::vector<moonpool_block> live;
};

inline std::vector<moonpool_block> live_blocks(DeviceIndex device, uint64_t pool) {
  std::vector<moonpool_block> live;
  walk(device, [&](const moonpool_block *block) {
    if (block && block->pool == pool && block->state == MOONPOOL_LIVE) live.push_back(*block);
  });
  return live;
}

// Whether the device's current stream is being captured.
inline bool is_capturing(DeviceIndex device) {
  c10::cuda::CUDAGuard on_device(device);
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

// What a graph's capture holds. write_abi.lua gives Python the same struct.
struct Capture {
  uint64_t pool;
  int device;
  bool is_routed, has_reference;
};

class Pools {
 public:
  static inline thread_local Capture *watched;  // while this thread begins, ends or resets that graph

  using Filter = std::function<bool(cudaStream_t)>;

  void retain(DeviceIndex device, uint64_t pool, Source source = nullptr) {
    std::lock_guard lock(mutex_);
    check(moonpool_pool_retain(core_for(device), device, pool));
    Pool &own = pools_[{device, pool}];
    own.uses++;
    if (!source) return;
    own.source = std::move(source);
    own.options.alloc = Sources::supply;
    own.options.free = Sources::take_back;
    own.options.context = &own.source;
    check(moonpool_pool_configure(core, device, pool, &own.options));
  }

  void release(DeviceIndex device, uint64_t pool) {
    Source last;  // Its destructor may wait for Python's GIL, so it runs after the lock is given up.
    std::lock_guard lock(mutex_);
    if (is_watched(device, pool)) watched->has_reference = false;
    if (!pools_.contains({device, pool}) && abandoned_.erase({device, pool})) return;
    Pool &own = find(device, pool);
    if (own.uses == 1 && own.source &&
        !is_forked) {  // The core's pool lasts while it has blocks, and may be used again.
      moonpool_pool_options none{sizeof none};
      check(moonpool_pool_configure(core, device, pool, &none));
    }
    if (own.uses == 1) last = std::move(own.source);
    if (!is_forked) check(moonpool_pool_release(core, device, pool));
    if (!--own.uses) pools_.erase({device, pool});
  }

  int uses(DeviceIndex device, uint64_t pool) {
    std::lock_guard lock(mutex_);
    auto found = pools_.find({device, pool});
    return found == pools_.end() ? 0 : found->second.uses;
  }

  void set(DeviceIndex device, uint64_t pool, int moonpool_pool_options::*option, bool value) {
    std::lock_guard lock(mutex_);
    Pool &own = find(device, pool);
    if (std::exchange(own.options.*option, value) == value) return;
    if (!is_forked) check(moonpool_pool_configure(core, device, pool, &own.options));
  }

  // PyTorch 2.10 and 2.11 announce a capture only by routing to a pool, just before it begins. Such a route takes no
  // stream yet, where one for use_mem_pool takes the current stream at once.
  //
  // A pool that this makes is a graph's. A MemPool exists already, and stays plain: people make one to register it.
  void begin(DeviceIndex device, uint64_t pool, Filter filter, bool may_map) {
    bool captures = !filter(c10::cuda::getCurrentCUDAStream(device)) || is_capturing(device);
    bool is_new = !uses(device, pool);
    retain(device, pool);
    if (is_new || !may_map) set(device, pool, &moonpool_pool_options::mapped, may_map);
    if (captures) check(moonpool_capture_begin(core, device));
    std::lock_guard lock(mutex_);
    Route &route = routes_.emplace_front(Route{device, pool, std::this_thread::get_id(), std::move(filter), captures});
    check(moonpool_route_begin(core, device, pool, matches, &route.filter));
    if (watched) *watched = {pool, device, true, true};
  }

  // The core ends the thread's own newest route, or failing that anyone's.
  void end(DeviceIndex device, uint64_t pool) {
    std::unique_lock lock(mutex_);
    auto leads_there = [&](const Route &route) { return route.device == device && route.pool == pool; };
    auto route = std::find_if(routes_.begin(), routes_.end(), [&](const Route &candidate) {
      return leads_there(candidate) && candidate.thread == std::this_thread::get_id();
    });
    if (route == routes_.end()) route = std::find_if(routes_.begin(), routes_.end(), leads_there);
    if (route == routes_.end() && abandoned_.erase({device, pool})) {
      lock.unlock();
      return retain(device, pool);  // The job is cleaning up after PyTorch too, and will release the pool next.
    }
    if (is_watched(device, pool)) watched->is_routed = false;
    TORCH_CHECK(route != routes_.end(), "endAllocatePool: not currently recording to mempool_id");
    check(moonpool_route_end(core, device, pool));
    bool captures = route->captures;
    routes_.erase(route);
    lock.unlock();
    if (captures) check(moonpool_capture_end(core, device));
  }

  // Some releases of PyTorch leave a failed capture's route open, and more never release its pool.
  void abandon(const Capture &capture) {
    auto device = static_cast<DeviceIndex>(capture.device);
    if (capture.is_routed) end(device, capture.pool);
    if (capture.has_reference) {
      release(device, capture.pool);
      std::lock_guard lock(mutex_);
      abandoned_.emplace(device, capture.pool);
    }
    // The job may well capture again next, and then nothing could be released.
    if (capture.pool && !uses(device, capture.pool)) check(moonpool_pool_empty(core, device, capture.pool));
  }

  bool has_capture(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    return std::any_of(routes_.begin(), routes_.end(),
                       [&](const Route &route) { return route.device == device && route.captures; });
  }

  std::shared_ptr<Checkpoint> checkpoint(DeviceIndex device, uint64_t pool) {
    TORCH_CHECK(uses(device, pool), "moonpool: a pool that does not exist, or was released, has no checkpoint");
    auto state = std::make_shared<Checkpoint>();
    state->pool = pool;
    state->live = live_blocks(device, pool);
    return state;
  }

 private:
  struct Pool {
    int uses = 0;
    Source source;
    moonpool_pool_options options{sizeof options};
  };

  struct Route {
    DeviceIndex device;
    uint64_t pool;
    std::thread::id thread;
    Filter filter;
    bool captures;
  };

  static bool is_watched(DeviceIndex device, uint64_t pool) {
    return watched && watched->device == device && watched->pool == pool;
  }

  Pool &find(DeviceIndex device, uint64_t pool) {
    auto found = pools_.find({device, pool});
    TORCH_CHECK(found != pools_.end(), "moonpool: no pool with that id is in use on device ", int{device});
    return found->second;
  }

  static int matches(void *filter, void *stream) {
    bool match = false;
    guarded([&] { match = (*static_cast<Filter *>(filter))(static_cast<cudaStream_t>(stream)); });
    return match;
  }

  std::mutex mutex_;
  std::map<std::pair<DeviceIndex, uint64_t>, Pool> pools_;
  std::set<std::pair<DeviceIndex, uint64_t>> abandoned_;
  std::list<Route> routes_;  // newest first
};

}  // namespace moonpool_torch
