// The bounds that a job puts on its devices: its memory fraction, and that of throw_on_cudamalloc_oom.
//
// PyTorch reads per_process_memory_fraction as it starts, and set_per_process_memory_fraction replaces that. Under
// throw_on_cudamalloc_oom it also reads the key at each growth, and counts what fails there as a rejection.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>

#include <array>
#include <mutex>

#include "common.hpp"

namespace moonpool_torch {

class Limits {
 public:
  // Before the first request.
  void start() {
    std::lock_guard lock(mutex_);
    for (Device &device : devices_) device.fraction = cache::CUDAAllocatorConfig::per_process_memory_fraction();
  }

  void open(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    apply(device);
  }

  void set(DeviceIndex device, double fraction) {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "moonpool: a memory fraction is from 0 to 1, not ", fraction);
    core_for(device);
    std::lock_guard lock(mutex_);
    devices_[device & 63].fraction = fraction;
    apply(device, true);
  }

  void read_settings() {
    std::lock_guard lock(mutex_);
    rejects_above_ = rejection_fraction<cache::CUDAAllocatorConfig>();
    for (DeviceIndex device = 0; device < 64; device++) {
      if (is_used(device) && !is_forked) apply(device);
    }
  }

  // Counts a failed request as a rejection, unless the job's own fraction or other processes kept it out.
  bool reject(DeviceIndex device, const moonpool_stats &stats, size_t size, size_t free_bytes) {
    std::lock_guard lock(mutex_);
    Device &own = devices_[device & 63];
    if (!rejects_above_ || (own.fraction < 1 && own.fraction <= *rejects_above_)) return false;
    auto bound = static_cast<int64_t>(*rejects_above_ * static_cast<double>(stats.capacity_bytes));
    int64_t room = bound - stats.reserved_bytes.all.current;
    bool rejects = std::cmp_greater(size, room) || std::cmp_greater_equal(free_bytes, room);
    own.rejections += rejects;
    return rejects;
  }

  void reset_rejections(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    devices_[device & 63].rejections = 0;
  }

  // The core counts each as an OOM.
  void add_to(auto &stats, DeviceIndex device) {
    if constexpr (requires { stats.num_oom_rejections; }) {
      std::lock_guard lock(mutex_);
      stats.num_oom_rejections = devices_[device & 63].rejections;
      stats.num_ooms -= std::min(stats.num_ooms, stats.num_oom_rejections);
    }
  }

 private:
  struct Device {
    double fraction = 1, applied = 1;
    int64_t rejections = 0;
  };

  template <class Config>
  static std::optional<double> rejection_fraction() {
    if constexpr (requires { Config::throw_on_cudamalloc_oom(); }) {
      if (Config::throw_on_cudamalloc_oom()) return Config::per_process_memory_fraction();
    }
    return std::nullopt;
  }

  // The job may have set a limit through moonpool's own interface, which only a change here replaces.
  void apply(DeviceIndex device, bool always = false) {
    Device &own = devices_[device & 63];
    double fraction = std::min(own.fraction, rejects_above_.value_or(1));
    if (always || fraction != own.applied) check(moonpool_set_limit_fraction(core, device, fraction));
    own.applied = fraction;
  }

  std::mutex mutex_;  // It guards the rest.
  std::array<Device, 64> devices_;
  std::optional<double> rejects_above_;
};

}  // namespace moonpool_torch
