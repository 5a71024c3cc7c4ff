// PyTorch's allocator settings. Libraries guard themselves by its expandable_segments flag, so that is kept true to
// what moonpool does; and a job that changes it is obeyed.
#pragma once

#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <mutex>

#include "limits.hpp"

namespace moonpool_torch {

// What the software beside the job needs; see _runtime/plain.py. Each includes those before it.
enum class Plain { NOTHING, GRAPH_POOLS, EVERYTHING };

class Settings {
 public:
  using Parsed = c10::CachingAllocator::AcceleratorAllocatorConfig;

  // PyTorch's parser asserts that `backend` is the allocator's name, so meanwhile ours takes the name of PyTorch's.
  static inline thread_local bool is_parsing;

  Limits limits;

  // There is room for one hook, so ours does the work of PyTorch's too.
  void watch() {
    Parsed::registerDeviceConfigParserHook([this](const std::string &changes) { update(&changes); }, {});
  }

  // Brings the core and the flag up to date. The first call reads the environment.
  void update(const std::string *changes = nullptr) {
    std::lock_guard lock(mutex_);
    is_parsing = true;
    auto done = c10::make_scope_exit([] { is_parsing = false; });
    auto &parsed = cache::CUDAAllocatorConfig::instance();
    if (changes) parsed.parseArgs(*changes);
    if (changes) warn_of_ignored(*changes);
    bool in_environment = !std::exchange(has_read_environment_, true) && mentions(environment(), flag);
    if (in_environment || (changes && mentions(*changes, flag))) may_map_ = Parsed::use_expandable_segments();

    bool plain = !may_map_ || plain_ == Plain::EVERYTHING;
    if (core && !is_forked && plain != std::exchange(core_is_plain_, plain)) check(moonpool_require_plain(core, plain));
    if (changes) max_split_ = mentions(*changes, split_key) ? Parsed::max_split_size() : 0;
    if (core && !is_forked && max_split_ != std::exchange(core_max_split_, max_split_))
      check(moonpool_set_max_split(core, max_split_));
    publish(!plain && is_mapping());
    if (core) limits.read_settings();
  }

  // A job may still be about to set the environment, so before CUDA starts this reads none.
  void need(Plain plain) {
    plain_ = plain;
    if (core) update();
  }

  bool graph_pools_are_plain() const { return plain_ >= Plain::GRAPH_POOLS; }

 private:
  static constexpr char flag[] = "expandable_segments", split_key[] = "max_split_size_mb";

  // One key may begin with another.
  static size_t find_key(const std::string &settings, const std::string &key) {
    size_t at = settings.find(key);
    auto is_whole = [&] { return settings.find_first_not_of(' ', at + key.size()) == settings.find(':', at); };
    while (at != std::string::npos && !is_whole()) at = settings.find(key, at + 1);
    return at;
  }

  static bool mentions(const std::string &settings, const std::string &key) {
    return find_key(settings, key) != std::string::npos;
  }

  static std::string environment() {
    for (const char *name : {MP_SETTINGS_VARIABLES}) {
      if (auto value = c10::utils::get_env(name)) return *value;
    }
    return "";
  }

  // Some libraries write the whole string back to change one key, and the policy has seen those of the environment.
  static void warn_of_ignored(const std::string &changes) {
    for (const auto &key : Parsed::getKeys()) {
      bool is_limit = key == "per_process_memory_fraction" || key == "throw_on_cudamalloc_oom";
      if (key == flag || key == split_key || key == "backend" || key.starts_with("pinned_") || is_limit) continue;
      if (mentions(changes, key) && !mentions(environment(), key)) {
        TORCH_WARN_ONCE("moonpool ignores ", key, " when it is set at run time");
      }
    }
  }

  // Until a device has grown, it is taken to.
  static bool is_mapping() {
    if (!used_devices || is_forked) return true;
    for (DeviceIndex device = 0; device < 64; device++) {
      if (is_used(device) && stats_of(device).is_mapping) return true;
    }
    return false;
  }

  // Some read the flag and some the string. Only parsing a string sets either.
  static void publish(bool maps) {
    std::string settings = Parsed::last_allocator_settings();
    if (Parsed::use_expandable_segments() == maps && (!maps || mentions(settings, flag))) return;
    for (size_t at; (at = find_key(settings, flag)) != std::string::npos;)
      settings.erase(at, std::min(settings.find(',', at), settings.size()) + 1 - at);
    settings.erase(settings.find_last_not_of(", ") + 1);
    Parsed::instance().parseArgs(c10::str(settings, settings.empty() ? "" : ",", flag, maps ? ":True" : ":False"));
    if (!maps) Parsed::instance().parseArgs(settings);  // The flag stays, and the string is as under PyTorch's default.
  }

  std::atomic<Plain> plain_{Plain::NOTHING};
  std::mutex mutex_;  // It guards the rest.
  bool has_read_environment_ = false, may_map_ = true, core_is_plain_ = false;
  size_t max_split_ = 0, core_max_split_ = 0;
};

}  // namespace moonpool_torch
