// What PyTorch does for the core: it supplies plain segments, knows its streams, and can free memory at a miss.
#pragma once

#include "driver.hpp"

namespace moonpool_torch {

class Host {
 public:
  static inline std::atomic<void (*)(int, size_t)> garbage_collector;
  static inline std::atomic<void (*)()> census_taker, miss_watcher;
  static inline std::atomic<int (*)()> workspace_test;

  static void attach(moonpool *allocator) {
    auto collect_garbage = [](int device, size_t size) {
      if (auto *collect = garbage_collector.load()) collect(device, size);
      guarded(collect_shared_blocks);
    };
    auto take_census = [] {
      if (auto *take = census_taker.load()) take();
    };
    auto is_optional = [] {
      auto *test = workspace_test.load();
      return test ? test() : 0;
    };
    moonpool_host host{sizeof host, alloc, free, on_miss, collect_garbage, true, take_census, "PyTorch", is_optional};
    check(moonpool_set_host(allocator, &host));
  }

  // PyTorch never destroys a stream of its own. An external one has its handle for an id.
  static void see(c10::cuda::CUDAStream stream) {
    if (!stream.id() || stream.id() != reinterpret_cast<c10::StreamId>(stream.stream()))
      check(moonpool_declare_stream(core_for(stream.device_index()), stream.device_index(), stream,
                                    MOONPOOL_STREAM_LASTS));
  }

  struct Context {
    DeviceIndex device;
    bool is_foreign;  // as a green context is, under which the NULL stream is another stream
  };

  // One call of the driver tells both, once the device's primary context is known.
  static Context context(DeviceIndex device_count) {
    c10::cuda::SetTargetDevice();  // PyTorch puts off changing to a device that has no context.
    CUcontext current = current_context();
    for (DeviceIndex device = 0; current && device < device_count; device++) {
      if (primaries_[device & 63].load(std::memory_order_relaxed) == current) return {device, false};
    }
    return unknown_context(current);
  }

  // For each use of the NULL stream.
  static void see(Context context) {
    if (C10_UNLIKELY(context.is_foreign))
      check(moonpool_declare_stream(core_for(context.device), context.device, nullptr, MOONPOOL_STREAM_VARIES));
  }

  static bool is_captured(DeviceIndex device, cudaStream_t stream) {
    static MP_FUNCTION(cuStreamIsCapturing);
    static thread_local bool has_had_context;
    CUstreamCaptureStatus status;
    CUresult code = has_had_context ? cuStreamIsCapturing(stream, &status) : CUDA_ERROR_INVALID_CONTEXT;
    if (C10_UNLIKELY(code == CUDA_ERROR_INVALID_CONTEXT)) {
      ensure_context(device);
      has_had_context = true;
      code = cuStreamIsCapturing(stream, &status);
    }
    return !code && status != CU_STREAM_CAPTURE_STATUS_NONE;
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

  C10_NOINLINE static Context unknown_context(CUcontext current) {
    static MP_FUNCTION(cuDevicePrimaryCtxRetain);
    DeviceIndex device = c10::cuda::current_device();
    CUcontext primary = primaries_[device & 63];
    if (current && !primary && !cuDevicePrimaryCtxRetain(&primary, device)) primaries_[device & 63] = primary;
    return {device, current && current != primary};
  }

  static inline std::atomic<CUcontext> primaries_[64];
};

}  // namespace moonpool_torch
