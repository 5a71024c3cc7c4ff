// Keeps the buffers that PyTorch makes once, for all later work, out of regions. Were one asleep, any matrix product or
// graph would fault. They are asked for like any tensor, so only the caller's name tells. regions.py checks that it
// does, before any region is used.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "common.hpp"

namespace moonpool_torch {

// For the length of one request.
class OutsideRegions {
 public:
  static inline std::atomic<bool> any_exists;
  static inline std::atomic<int> open_count;

  // A graph's pool stays in a region after the region has ended.
  explicit OutsideRegions(bool in_capture) : has_begun_((open_count || in_capture || trial) && is_pytorchs_own()) {
    TORCH_CHECK_WITH(OutOfMemoryError, !(has_begun_ && trial && trial->refuses), "moonpool: this was only a trial");
    if (has_begun_) check(moonpool_region_begin(core, nullptr));
  }

  ~OutsideRegions() {
    if (has_begun_) moonpool_region_end(core);
  }

  // While a thread has one, it makes PyTorch ask for its buffers, to see that each is told from a tensor.
  struct Trial {
    bool refuses;                // A workspace could never be freed again, so it is not made.
    std::vector<void *> others;  // the blocks that were taken for tensors
  };
  static inline thread_local std::optional<Trial> trial;

  void note(void *block) const {
    if (trial && !has_begun_) trial->others.push_back(block);
  }

  OutsideRegions(const OutsideRegions &) = delete;
  OutsideRegions &operator=(const OutsideRegions &) = delete;

 private:
  // A PyTorch that has this switch, with it off, makes a workspace for each product. That one is like any tensor.
  static bool keeps_blas_workspaces() {
    void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void *is_on = library ? dlsym(library, "_ZN2at4cuda33isCUDABlasWorkspaceCachingEnabledEv") : nullptr;
    return !is_on || reinterpret_cast<bool (*)()>(is_on)();
  }

  // The workspaces of cuBLAS and cuBLASLt, and the seed and offset that a generator shares among graphs.
  static bool is_pytorchs_own() {
    static constexpr std::string_view all_makers[] = {"getCurrentCUDABlasHandle", "getCUDABlasLtWorkspace",
                                                      "register_graph", "CUDAGraph24register_generator_state",
                                                      "CUDAGraph13capture_begin"};
    static const auto makers = std::span(all_makers).subspan(keeps_blas_workspaces() ? 0 : 1);
    moonpool_frame frames[24];
    size_t depth = moonpool_native_stack(nullptr, frames, std::size(frames));
    return std::any_of(frames, frames + depth, [](const moonpool_frame &frame) {
      return std::ranges::any_of(makers, [name = std::string_view(frame.name)](std::string_view maker) {
        return name.find(maker) != std::string_view::npos;
      });
    });
  }

  const bool has_begun_;
};

}  // namespace moonpool_torch
