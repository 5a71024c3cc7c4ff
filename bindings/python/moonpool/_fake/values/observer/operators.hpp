// What each of PyTorch's operators does to values, as far as its schema, tags and name tell.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>

namespace moonpool_values {

enum class Role : uint8_t {
  NONE,         // a view, or another that changes no value
  COMPOSITE,    // It calls other operators, or kernels that cannot be followed.
  KERNEL,       // The CPU's kernel gives its result.
  COUNTED,      // So does this one's, and the host reads the result, or its length, from the device.
  COPY,         // copy_
  EACH,         // `each`, for every tensor of its lists
  ALLOCATE,     // empty()
  RESIZE,       // It may move a storage.
  READ_SCALAR,  // item()
};

struct Operator {
  c10::OperatorHandle handle;  // It lasts only if the operator is PyTorch's, or in C++.
  c10::FunctionSchema declared;
  const char *name;  // the dispatcher's own string, whose address tells overloads apart
  Role role = Role::COMPOSITE;
  const Operator *each = nullptr;
  bool is_aten = false, is_mutable = false, only_reads = false;  // The third hands one value to the job.
  bool is_opaque_on_meta = false;  // There it may not call the operators that it does on a device.
  bool is_foreach = false, is_layer = false, is_mode = false;
  bool is_on_cpu = false, is_random = false;
  bool is_fill = false, ignores_self = false;     // The second overwrites its first argument without reading it.
  bool is_pointwise = false, is_dynamic = false;  // The second gives a shape that depends on values.
  bool is_extreme = false;                        // Repeating its input's items leaves its result as it is.
  bool is_product = false, is_heavy = false;      // The second takes more than linear time.
  bool is_loss = false, is_mean = false, is_sum = false, is_sampler = false, is_suppression = false;
  bool is_order = false, is_equality = false, is_guard = false, is_and = false, is_or = false;
  int dim_argument = -1;
  int beta_argument = -1;  // of a product: what its first argument is multiplied by
  std::vector<size_t> size_arguments;
  std::vector<bool> writes;  // for each argument

  const c10::FunctionSchema &schema() const { return declared; }
};

using Names = std::initializer_list<std::string_view>;

inline bool is_one_of(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }

// Only whole words count, so "sqrt" has no "qr".
inline bool has_one_of(std::string_view name, Names words) {
  auto padded = [](std::string_view text) { return "_" + std::string(text) + "_"; };
  return std::ranges::any_of(words, [&](auto word) { return padded(name).find(padded(word)) != std::string::npos; });
}

inline Role role_of(const c10::OperatorHandle &handle, std::string_view name) {
  const c10::FunctionSchema &schema = handle.schema();
  if (schema.name() == "torchvision::nms") return Role::COUNTED;
  if (schema.name().starts_with("moonpool_values::")) return Role::NONE;
  // Another library's kernel for the CPU may be in Python, which cannot run under the lock.
  if (!schema.name().starts_with("aten::")) return Role::COMPOSITE;
  if (name == "copy_") return Role::COPY;
  if (name == "resize_") return Role::RESIZE;
  if (name == "_local_scalar_dense") return Role::READ_SCALAR;
  if (is_one_of(name, {"_foreach_copy_", "_foreach_zero_"})) return Role::EACH;
  if (is_one_of(name, {"empty", "empty_strided"})) return Role::ALLOCATE;
  if (is_one_of(name, {"set_", "record_stream"})) return Role::NONE;
  if (is_one_of(name, {"mv", "cummax", "cummin"})) return Role::KERNEL;  // These update tensors that are empty.
  if (handle.hasTag(at::Tag::inplace_view) || (!schema.is_mutable() && schema.hasAnyAliasInfo())) return Role::NONE;
  if (!handle.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) return Role::COMPOSITE;
  return is_one_of(name, {"nonzero", "equal"}) || has_one_of(name, {"unique", "unique2"}) ? Role::COUNTED
                                                                                          : Role::KERNEL;
}

inline const Operator &operator_named(const char *name);

inline Operator describe(const c10::OperatorHandle &handle) {
  const c10::FunctionSchema &schema = handle.schema();
  std::string_view name = std::string_view(schema.name()).substr(schema.name().find("::") + 2);
  Operator op{handle, schema, schema.name().c_str(), role_of(handle, name)};
  if (op.role == Role::EACH) op.each = &operator_named(name == "_foreach_copy_" ? "aten::copy_" : "aten::zero_");
  op.is_aten = schema.name().starts_with("aten::");
  op.is_mutable = schema.is_mutable();
  op.is_foreach = op.role == Role::KERNEL && name.starts_with("_foreach_") && schema.arguments()[0].name() == "self";
  op.only_reads = is_one_of(name, {"item", "is_nonzero"});
  op.is_random = handle.hasTag(at::Tag::nondeterministic_seeded);
  // Without a generator of its own it would draw from the job's.
  bool is_batch_norm = has_one_of(name, {"batch_norm"}), unscales = has_one_of(name, {"unscale"});
  op.is_on_cpu = handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) && !is_batch_norm && !unscales &&
                 (!op.is_random || schema.argumentIndexWithName("generator"));
  op.is_opaque_on_meta = op.role == Role::COMPOSITE && op.is_aten && !op.is_random && !has_one_of(name, {"empty"}) &&
                         handle.hasKernelForDispatchKey(c10::DispatchKey::Meta);
  op.is_fill = is_one_of(name, {"fill_", "zero_"});
  op.ignores_self = op.is_fill || name == "copy_" || (op.is_random && name.ends_with('_'));
  op.is_pointwise = handle.hasTag(at::Tag::pointwise) || op.ignores_self ||
                    is_one_of(name, {"where", "masked_fill_", "floor_divide", "bernoulli", "gelu", "softplus"});
  op.is_dynamic = handle.hasTag(at::Tag::dynamic_output_shape) || has_one_of(name, {"sparse"});
  op.is_extreme = is_one_of(name, {"all", "any", "max", "min", "aminmax"});
  op.is_product = is_one_of(name, {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_"});
  if (op.is_product) op.beta_argument = schema.argumentIndexWithName("beta").value_or(-1);
  op.is_heavy = op.is_product ||
                has_one_of(name, {"mm", "addbmm", "addmm", "conv", "conv2d", "conv3d", "convolution", "attention",
                                  "dist", "cdist", "pdist", "cholesky", "solve", "geqrf", "ormqr", "lu_unpack", "fused",
                                  "transformer"}) ||
                (has_one_of(name, {"linalg"}) && !has_one_of(name, {"norm", "cross"}));
  op.is_layer = op.role == Role::KERNEL && !op.is_mutable && !op.is_dynamic &&
                (op.is_product || is_batch_norm || has_one_of(name, {"convolution"}));
  op.is_mode = name == "mode";
  op.is_loss = has_one_of(name, {"loss", "cross_entropy"}) && !has_one_of(name, {"backward"});
  op.is_mean = is_one_of(name, {"mean", "_foreach_norm"});
  op.is_sum = is_one_of(name, {"sum", "linalg_vector_norm"});
  op.is_order = is_one_of(name, {"gt", "ge", "lt", "le"});
  op.is_equality = is_one_of(name, {"eq", "ne"});
  op.is_guard = is_one_of(name, {"isnan", "isinf", "isposinf", "isneginf"});
  op.is_and = has_one_of(name, {"bitwise_and", "logical_and"});
  op.is_or = has_one_of(name, {"bitwise_or", "logical_or"});
  op.is_sampler = name == "multinomial";
  op.is_suppression = name == "nms";
  op.dim_argument = schema.argumentIndexWithName("dim").value_or(-1);
  for (size_t at = 0; at < schema.arguments().size(); at++) {
    std::string_view argument = schema.arguments()[at].name();
    const c10::AliasInfo *alias = schema.arguments()[at].alias_info();
    // A batch norm names its statistics only as inputs, and a gradient scaler finds every gradient finite.
    op.writes.push_back((is_batch_norm && argument.starts_with("running_")) ||
                        (alias && alias->isWrite() && !(unscales && argument == "found_inf")));
    if (argument.find("split_size") != std::string_view::npos ||
        is_one_of(argument, {"size", "shape", "length", "end", "repeats", "output_size", "k", "n"}))
      op.size_arguments.push_back(at);
  }
  return op;
}

// The result lasts for ever.
inline const Operator &operator_of(const c10::OperatorHandle &handle) {
  static auto &lock = *new std::recursive_mutex;
  static auto &known = *new std::map<std::pair<const void *, std::string>, Operator>;
  std::pair<const void *, std::string> key(handle.schema().name().c_str(), handle.schema().name());
  std::lock_guard locked(lock);
  auto found = known.find(key);
  return found != known.end() ? found->second : known.try_emplace(key, describe(handle)).first->second;
}

inline const Operator &operator_named(const char *name) {
  return operator_of(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""));
}

// Null for what is no operator, such as an autograd.Function.
inline const Operator *operator_of(const at::RecordFunction &function) {
  constexpr size_t PLACES = 8191;
  static std::array<std::atomic<const Operator *>, PLACES> recent;
  const char *name = function.name();
  std::atomic<const Operator *> &place = recent[reinterpret_cast<uintptr_t>(name) % PLACES];
  const Operator *op = place.load(std::memory_order_acquire);
  if (op && op->name == name && (op->is_aten || op->schema().name() == name)) return op;
  std::optional<c10::OperatorName> named = function.operator_name();
  auto handle = named ? c10::Dispatcher::singleton().findSchema(*named) : std::nullopt;
  return handle ? place = &operator_of(*handle) : nullptr;
}

}  // namespace moonpool_values
