// What the parts of the PyTorch allocator share: the core, its errors, and the numbers of pools.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <moonpool.h>

#include <atomic>
#include <exception>

namespace moonpool_torch {

namespace cache = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

inline std::atomic<moonpool *> core;  // null until CUDA starts

// In a child forked after CUDA started the core refuses every call, but destructors run there and must not throw.
inline bool is_forked;

// Opening a device makes a context on it, so those that the job has not used are left alone.
inline std::atomic<uint64_t> used_devices;

inline bool is_used(DeviceIndex device) { return used_devices.load(std::memory_order_relaxed) >> (device & 63) & 1; }

inline void (*on_first_use)(DeviceIndex device);  // Set before `core`. Several threads may each call it.

inline moonpool *core_for(DeviceIndex device) {
  if (C10_UNLIKELY(!is_used(device))) {
    if (core) on_first_use(device);
    used_devices |= 1ULL << (device & 63);
  }
  return core.load(std::memory_order_relaxed);
}

inline void check(int status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != MOONPOOL_ERROR_OOM, moonpool_last_error());
  TORCH_CHECK(status != MOONPOOL_ERROR_STICKY && status != MOONPOOL_ERROR_DRIVER,
              "CUDA error: ", moonpool_last_error());
  TORCH_CHECK(status == MOONPOOL_OK, "moonpool: ", moonpool_last_error());
}

// No exception may cross the core, so one from a callback waits here until the core has returned.
inline thread_local std::exception_ptr held_exception;
inline std::atomic<bool> has_ever_held;  // It spares the hot path a look at the thread's own.

template <class Function>
void guarded(Function function) noexcept {
  try {
    function();
  } catch (...) {
    held_exception = std::current_exception();
    has_ever_held = true;
  }
}

inline void throw_held() {
  if (held_exception) std::rethrow_exception(std::exchange(held_exception, nullptr));
}

inline uint64_t number_of(MempoolId_t id) { return id.first << 32 | id.second; }
inline MempoolId_t id_of(uint64_t pool) { return {pool >> 32, pool & 0xffffffff}; }

// Calls `visit` with each block and then with null, under the device's lock.
template <class Visit>
void walk(DeviceIndex device, Visit visit) {
  auto call = [](void *context, const moonpool_block *block) {
    guarded([&] { (*static_cast<Visit *>(context))(block); });
  };
  check(moonpool_walk(core_for(device), device, call, &visit));
  throw_held();
}

inline moonpool_block find_block(const void *ptr) {
  moonpool_block block{sizeof block};
  check(moonpool_find_block(core, const_cast<void *>(ptr), &block));
  return block;
}

inline bool is_live(const void *ptr) {
  moonpool_block block{sizeof block};
  return !moonpool_find_block(core, const_cast<void *>(ptr), &block);
}

// By default, only the members whose cost does not grow with the job.
inline moonpool_stats stats_of(DeviceIndex device, decltype(moonpool_get_stats) *get = moonpool_get_counters) {
  moonpool_stats stats{sizeof stats};
  check(get(core_for(device), device, &stats));
  return stats;
}

}  // namespace moonpool_torch
