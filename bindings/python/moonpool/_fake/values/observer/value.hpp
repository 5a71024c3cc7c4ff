// What a storage holds, and how a tensor lies in it. One lock guards all values.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <values.h>

#include <cstring>
#include <memory>
#include <mutex>

namespace moonpool_values {

using Basis = fake_cuda_basis;

// Up to so many items, a tensor is worked on whole. Of a larger one that holds stand-ins, a corner this large is.
constexpr int64_t SMALL_ITEMS = 1 << 18;
// So few items cost less to work on than the operator costs to call.
constexpr int64_t FEW_ITEMS = 4096;

// Never destroyed, since threads may run operators while the process ends.
inline auto &values_lock = *new std::recursive_mutex;
inline size_t budget_bytes, held_bytes;

inline bool is_real_number(at::ScalarType type) { return c10::isFloatingType(type) || c10::isComplexType(type); }

struct Layout {
  at::ScalarType type = at::kByte;
  at::DimVector sizes, strides;
  int64_t offset = 0, items = 0;
  size_t storage_bytes = 0;
  bool is_whole = false;  // It covers the storage, and each item once.
  bool is_conjugate = false, is_negative = false;

  size_t item_bytes() const { return c10::elementSize(type); }
  int64_t storage_items() const { return static_cast<int64_t>(storage_bytes / item_bytes()); }
  bool is_float() const { return is_real_number(type); }
  int64_t row() const { return sizes.empty() ? 1 : sizes.back(); }

  // The items from the first to the last.
  int64_t span() const {
    int64_t last = 0;
    for (size_t dim = 0; dim < sizes.size(); dim++) last += (sizes[dim] - 1) * strides[dim];
    return items ? last + 1 : 0;
  }

  at::Tensor view_of(const at::Storage &bytes) const { return view_of(bytes, offset); }

  at::Tensor view_of(const at::Storage &bytes, int64_t first) const {
    at::Tensor view = at::empty({0}, type).set_(bytes, first, sizes, strides);
    view._set_conj(is_conjugate);
    view._set_neg(is_negative);
    return view;
  }
};

struct Pending;

// A value never changes once it has bytes, so storages and pending calls can share it. It is one of three things:
// bytes, which repeat if the storage is longer; the result of a pending call; or else a stand-in.
struct Value {
  Basis basis = FAKE_CUDA_DATA;
  at::Storage bytes;
  std::shared_ptr<Pending> pending;
  bool repeats = true;    // It takes little memory, however large the storage is.
  bool is_drawn = false;  // It is a guess only because its random numbers were too many to draw.
  int64_t row = 0;        // of a stand-in: the length of the last dimension, if it is known
  double loss = 0;        // of a stand-in for a loss: every item
  int depth = 0;          // of the pending calls, and the items that the costliest chain of them works on
  int64_t cost = 0;

  Value() = default;
  Value(const Value &) = delete;
  Value &operator=(const Value &) = delete;
  ~Value() { set_bytes({}); }

  bool is_guess() const { return basis != FAKE_CUDA_DATA; }
  bool is_stand_in() const { return !bytes && !pending; }

  void set_bytes(at::Storage given) {
    held_bytes += (given ? given.nbytes() : 0) - (bytes ? bytes.nbytes() : 0);
    bytes = std::move(given);
  }
};

// Null for memory that nothing has been seen to write.
using ValuePtr = std::shared_ptr<Value>;

// A stand-in is as good for a kernel's floats as for a layer's, but nothing is plausible for its integers.
inline Basis of_unknown_kernel(const Layout &layout) {
  return layout.is_float() ? FAKE_CUDA_WEIGHTS : FAKE_CUDA_KERNEL;
}

inline Basis basis_of(const ValuePtr &value, const Layout &layout) {
  if (!layout.items && !layout.sizes.empty()) return FAKE_CUDA_DATA;  // All of an empty tensor is known.
  return value ? value->basis : of_unknown_kernel(layout);
}

inline ValuePtr stand_in(Basis basis, int64_t row = 0) {
  auto made = std::make_shared<Value>();
  made->basis = std::max(basis, FAKE_CUDA_WEIGHTS);
  made->row = row;
  return made;
}

inline ValuePtr value_of(at::Storage bytes, Basis basis, bool repeats) {
  auto made = std::make_shared<Value>();
  made->basis = basis;
  made->repeats = repeats;
  made->set_bytes(std::move(bytes));
  return made;
}

// Copying all of a model's weights, or every batch of images, would cost time and memory for nothing, and they cannot
// be told from floats that decide shapes. So large copies of floats from the host draw on an allowance. It is full
// again whenever something that rests on such a copy is read.
class Allowance {
 public:
  void refill() { bytes_ = MOST_BYTES; }
  void trickle() { bytes_ = std::min(bytes_ + BYTES_PER_OPERATOR, MOST_BYTES); }

  bool take(size_t size) {
    if (size > bytes_ || held_bytes > budget_bytes / 4) return false;
    bytes_ -= size;
    return true;
  }

 private:
  static constexpr size_t MOST_BYTES = 256 << 20, BYTES_PER_OPERATOR = 1 << 10;
  size_t bytes_ = MOST_BYTES;
};

inline Allowance allowance;

struct OverBudget : std::exception {};

inline bool has_room(size_t size) { return size <= SMALL_ITEMS || held_bytes + size <= budget_bytes; }

inline at::Storage new_bytes(size_t size) {
  if (!has_room(size)) throw OverBudget();
  return at::empty({static_cast<int64_t>(size)}, at::kByte).storage();
}

// Writes `size` bytes of an endless repetition of `pattern`, from its byte `first` on.
inline void repeat(const at::Storage &pattern, size_t first, void *to, size_t size) {
  auto *out = static_cast<char *>(to);
  const auto *in = static_cast<const char *>(pattern.data());
  size_t period = pattern.nbytes(), start = first % period;
  size_t head = std::min(size, period - start), done = std::min(size, period);
  std::memcpy(out, in + start, head);
  std::memcpy(out + head, in, done - head);
  for (; done < size; done *= 2) std::memcpy(out + done, out, std::min(done, size - done));
}

}  // namespace moonpool_values
