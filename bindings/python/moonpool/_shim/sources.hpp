// The allocators that MemPools bring for their own segments. Each is kept for as long as it has a segment out.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <map>
#include <mutex>

#include "common.hpp"

namespace moonpool_torch {

using Source = std::shared_ptr<cache::CUDAAllocator>;

class Sources {
 public:
  // Only a job that has asked to empty the cache hears of an error in giving a segment back. Any other call that
  // happens to release one has nothing to do with it, and may be a destructor.
  static inline thread_local bool raises_errors;

  // `source` is a Source, which lasts as long as the pool takes requests.
  static void *supply(void *source, int device, size_t size, void *stream) {
    void *segment = nullptr;
    guarded([&] {
      c10::cuda::CUDAGuard on_device(static_cast<DeviceIndex>(device));
      c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      Source own = *static_cast<Source *>(source);
      segment = own->raw_alloc_with_stream(size, static_cast<cudaStream_t>(stream));
      if (!segment) return void(cudaGetLastError());  // A refusal must not fail the next kernel launch.
      std::lock_guard lock(mutex_);
      by_segment_.emplace(segment, std::move(own));
    });
    return segment;
  }

  static void take_back(void *, int device, void *segment) {
    guarded([&] {
      c10::cuda::CUDAGuard on_device(static_cast<DeviceIndex>(device));
      auto entry = (std::lock_guard(mutex_), by_segment_.extract(segment));
      try {
        if (entry) entry.mapped()->raw_delete(segment);
      } catch (const std::exception &error) {
        if (raises_errors) throw;
        TORCH_WARN("moonpool: a MemPool's own allocator failed to free a segment: ", error.what());
      }
    });
  }

 private:
  static inline std::mutex mutex_;
  // Never destroyed: a source may be Python's, which has ended by then.
  static inline auto &by_segment_ = *new std::map<void *, Source>;  // NOLINT(cert-err58-cpp)
};

}  // namespace moonpool_torch
