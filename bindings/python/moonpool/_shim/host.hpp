// What PyTorch does for the core: it supplies plain segments, knows its streams, and can free memory at a miss.
#pragma once

#include "driver.hpp"

namespace moonpool_torch {

class Host {
 public:
  static inline std::atomic<void (*)(int, size_t)> garbage_collector;
  static inline std::atomic<void (*)()> census_taker, miss_watcher;

  static void attach(moonpool *allocator) {
    auto collect_garbage = [](int device, size_t size) {
      if (auto *collect = garbage_collector.load()) collect(device, size);
      guarded(collect_shared_blocks);
    };
    auto take_census = [] {
      if (auto *take = census_taker.load()) take();
    };
    moonpool_host host{sizeof host, alloc, free, on_miss, collect_garbage, true, take_census, "PyTorch"};
    check(moonpool_set_host(allocator, &host));
  }

  // PyTorch never destroys a stream of its own. An external one has its handle for an id.
  static void see(c10::cuda::CUDAStream stream) {
    if (!stream.id() || stream.id() != reinterpret_cast<c10::StreamId>(stream.stream()))
      check(moonpool_declare_stream(core_for(stream.device_index()), stream.device_index(), stream,
                                    MOONPOOL_STREAM_LASTS));
  }

  // For each request on the NULL stream, which under a green context is another stream.
  static void see_context() {
    CUcontext current = current_context();
    if (C10_UNLIKELY(current != last_context_.load(std::memory_order_relaxed)) && current) see_new_context(current);
  }

  static bool is_captured(DeviceIndex device, cudaStream_t stream) {
    static MP_FUNCTION(cuStreamIsCapturing);
    ensure_context(device);
    CUstreamCaptureStatus status;
    return !cuStreamIsCapturing(stream, &status) && status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  // PyTorch's callbacks drop shared tensors that their receivers have finished with.
  static void collect_shared_blocks() {
    for (const auto &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys())
      c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }

 private:
  // A refusal must not fail the next kernel launch.
  static int cleared(cudaError_t error) {
    if (error) cudaGetLastError();
    return error;
  }

  static int alloc(void **segment, size_t size) { return cleared(cudaMalloc(segment, size)); }
  static int free(void *segment) { return cleared(cudaFree(segment)); }

  // Libraries that call the driver count on the context that PyTorch's own cudaMalloc would leave on the thread.
  static void on_miss(int device) {
    guarded([&] {
      ensure_context(device);
      see(c10::cuda::getCurrentCUDAStream(static_cast<DeviceIndex>(device)));
      collect_shared_blocks();
    });
    if (auto *watch = miss_watcher.load()) watch();
  }

  C10_NOINLINE static void see_new_context(CUcontext current) {
    static MP_FUNCTION(cuDevicePrimaryCtxRetain);
    static std::atomic<CUcontext> primaries[64];
    int device = 0;
    C10_CUDA_CHECK(cudaGetDevice(&device));
    CUcontext primary = primaries[device & 63];
    if (!primary && !cuDevicePrimaryCtxRetain(&primary, device)) primaries[device & 63] = primary;
    if (current != primary)
      check(
          moonpool_declare_stream(core_for(static_cast<DeviceIndex>(device)), device, nullptr, MOONPOOL_STREAM_VARIES));
    last_context_ = current;
  }

  static inline std::atomic<CUcontext> last_context_;
};

}  // namespace moonpool_torch
