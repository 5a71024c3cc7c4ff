// A request's stack: its Python frames, and outside them the autograd node that is running and the thread's label.
#pragma once

#include <c10/util/Type.h>
#include <c10/util/intrusive_ptr.h>
#include <dlfcn.h>

#include <typeinfo>
#include <unordered_set>

#include "history.hpp"
#include "stacks.h"

namespace moonpool_torch {

class Frames {
 public:
  static size_t gather(void *, moonpool_frame *frames, size_t room) noexcept {
    size_t depth = mp_python_stack(nullptr, frames, room - 2);
    try {
      if (const char *node = running_node()) frames[depth++] = {"<autograd>", node, 0};
      if (const char *text = label()) frames[depth++] = {"<label>", text, 0};
    } catch (const std::bad_alloc &) {  // NOLINT(bugprone-empty-catch): the request goes on without them
    }
    return depth;
  }

 private:
  // The header of torch::autograd::Node would make the first use take several times as long to compile. Only a node's
  // dynamic type is wanted, so a stand-in serves. compiler.py reads which pointer this PyTorch returns.
#if defined(MP_NODE_IS_INTRUSIVE)
  using NodePointer = c10::intrusive_ptr<c10::intrusive_ptr_target>;
#else
  struct Node {
    virtual ~Node() = default;
  };
  using NodePointer = std::shared_ptr<Node>;
#endif

  static auto find_current_node() -> NodePointer (*)() {
#if defined(MP_NODE_IS_INTRUSIVE) || defined(MP_NODE_IS_SHARED)
    if (void *library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD))
      return reinterpret_cast<NodePointer (*)()>(dlsym(library, "_ZN5torch8autograd16get_current_nodeEv"));
#endif
    return nullptr;
  }

  static const char *running_node() {
    NodePointer node = current_node_ ? current_node_() : nullptr;
    if (C10_LIKELY(!node)) return nullptr;
    const auto &running = *node;
    const std::type_info *type = &typeid(running);
    thread_local std::pair<const std::type_info *, const char *> known[251];
    auto &slot = known[reinterpret_cast<uintptr_t>(type) % std::size(known)];
    if (slot.first != type) slot = {type, keep(node_names_, without_scopes(c10::demangle(type->name())))};
    return slot.second;
  }

  // For CppNode<ns::Function>, the function.
  static std::string without_scopes(std::string name) {
    name.erase(name.find_last_not_of("> ") + 1);
    return name.substr(name.find_last_of(":<") + 1);
  }

  static const char *label() {
    const std::string &text = History::user_metadata;
    if (C10_LIKELY(text.empty())) return nullptr;
    thread_local const char *last = "";
    if (text.compare(0, longest_label, last)) last = keep(labels_, text.substr(0, longest_label));
    return last;
  }

  using Names = std::unordered_set<std::string>;

  // The core never lets go of a name, and a job may make a new label for each request.
  static const char *keep(Names &names, const std::string &name) {
    std::lock_guard lock(mutex_);
    if (names.size() >= most_names && !names.count(name)) return "(later labels)";
    return names.insert(name).first->c_str();
  }

  static constexpr size_t most_names = 1 << 16, longest_label = 200;
  static inline std::mutex mutex_;

  // Never destroyed: snapshots are written while the process exits.
  // NOLINTBEGIN(cert-err58-cpp)
  static inline Names &node_names_ = *new Names, &labels_ = *new Names;
  static inline NodePointer (*const current_node_)() = find_current_node();
  // NOLINTEND(cert-err58-cpp)
};

}  // namespace moonpool_torch
