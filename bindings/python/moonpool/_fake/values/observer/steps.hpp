// Decides what a call leaves in the storages that it writes: stand-ins, or results that are worked out if they are
// read.
#pragma once

#include "evaluation.hpp"
#include "memory.hpp"

namespace moonpool_values {

// A call, and the slot of each operand that is on the device.
struct Step {
  std::shared_ptr<Call> call = std::make_shared<Call>();
  c10::SmallVector<SlotPtr, 3> slots;
  // The slots' values as the call began, since it may use other operators that change them.
  c10::SmallVector<ValuePtr, 3> before;

  void note_values() {
    before.clear();
    for (const SlotPtr &slot : slots) before.push_back(slot ? slot->value : nullptr);
  }
};

// An integer keeps its bytes, which are likelier to be in range than any others.
inline void make_guess(Slot &slot, const Layout &layout, Basis basis) {
  ValuePtr old = slot.value;
  if (basis == FAKE_CUDA_KERNEL) basis = of_unknown_kernel(layout);
  if (layout.is_float() || !old) {
    slot.value = stand_in(basis, layout.is_whole ? layout.row() : 0);
  } else if (old->basis < basis) {
    Aside aside;
    settle(old);
    slot.value = value_of(old->bytes, basis, old->repeats);
  }
}

class Decision {
 public:
  explicit Decision(const Step &step) : step_(step), call_(*step.call), op_(*call_.op), basis_(call_.basis) {
    for (size_t at = 0; at < call_.operands.size(); at++) weigh(at);
    // Floats rest on a choice only while they are made of nothing else, as a map of routes is.
    if (reads_stand_ins_ && !writes_integers_ && is_decided(basis_)) basis_ = FAKE_CUDA_WEIGHTS;
  }

  void apply() {
    if (is_whole_copy()) {
      step_.slots[0]->value = step_.before[1];
    } else if (is_loss()) {
      for_written(
          [](Slot &slot, const Layout &) { (slot.value = stand_in(FAKE_CUDA_WEIGHTS))->loss = falling_loss(); });
    } else if (!op_.is_on_cpu || call_.guess != FAKE_CUDA_DATA || (op_.is_heavy && !is_light())) {
      guess(std::max(call_.guess, FAKE_CUDA_WEIGHTS));
    } else if (op_.is_fill && writes_whole_) {
      defer(Corner(call_.operands[0].layout.sizes.size() + 1, 1));
    } else if (has_large_guess_ || (writes_large_float_ && (op_.is_random || basis_ != FAKE_CUDA_DATA))) {
      apply_large();
    } else if (is_chain_too_long()) {
      guess(basis_ == FAKE_CUDA_DATA ? FAKE_CUDA_SIZE : basis_);
    } else {
      defer({});
    }
  }

 private:
  // Pending calls are run, or given up, before they form a longer chain.
  static constexpr int MOST_DEPTH = 64;
  // Data of the job's own that is not in integers is followed up to this many items in a tensor.
  static constexpr int64_t MOST_FLOATS = 1 << 26;

  static bool is_decided(Basis basis) { return basis >= FAKE_CUDA_THRESHOLD && basis <= FAKE_CUDA_CHOICE; }

  void weigh(size_t at) {
    const Operand &operand = call_.operands[at];
    const Layout &layout = operand.layout;
    const ValuePtr &value = step_.before[at];
    if (!step_.slots[at]) return;
    largest_ = std::max(largest_, layout.items);
    if (operand.is_written()) {
      writes_whole_ &= layout.is_whole;
      writes_integers_ |= !layout.is_float();
      writes_large_float_ |= layout.is_float() && layout.storage_items() > SMALL_ITEMS;
      most_written_ = std::max(most_written_, layout.storage_items());
    }
    if (!matters(at) || !layout.storage_bytes || (operand.is_read() && !layout.items && !operand.is_written())) return;
    basis_ = std::max(basis_, basis_of(value, layout));
    has_weights_ |= operand.requires_grad;
    if (value) depth_ = std::max(depth_, value->depth), cost_ = std::max(cost_, value->cost);
    bool is_guess = is_repeating_guess(value, layout);
    guesses_read_ += is_guess && operand.is_read();
    reads_weights_ |= is_guess && operand.is_read() && !(value && value->is_drawn);
    reads_stand_ins_ |= is_guess && operand.is_read() && layout.is_float() && !is_decided(basis_of(value, layout));
    if ((operand.is_written() ? layout.storage_items() : layout.items) > SMALL_ITEMS) {
      has_large_guess_ |= is_guess;
      has_large_data_ |= !is_guess && !(value->repeats && op_.is_pointwise);
    }
  }

  // Whether what the storage held before is part of the result. Memory that was never written is not.
  bool matters(size_t at) const {
    const Operand &operand = call_.operands[at];
    return operand.is_read() || (operand.is_argument() && !operand.layout.is_whole && step_.before[at]);
  }

  template <typename Action>
  void for_written(Action action) const {
    for (size_t at = 0; at < call_.operands.size(); at++) {
      if (call_.operands[at].is_written()) action(*step_.slots[at], call_.operands[at].layout);
    }
  }

  bool is_whole_copy() const {
    if (op_.role != Role::COPY || !step_.slots[1]) return false;
    const Layout &to = call_.operands[0].layout, &from = call_.operands[1].layout;
    return to.is_whole && from.is_whole && to.type == from.type && to.sizes == from.sizes &&
           to.strides == from.strides && to.is_conjugate == from.is_conjugate && to.is_negative == from.is_negative;
  }

  // Jobs print these at every step, so they must cost nothing. A short sum may be of probabilities, and be checked.
  bool is_loss() const {
    if (!reads_stand_ins_ || writes_integers_ || !writes_whole_) return false;
    if (op_.is_loss) return true;
    bool is_total = most_written_ == 1 && largest_ > 1;
    return is_total && (op_.is_mean || (op_.is_sum && largest_ > FEW_ITEMS && call_.dims(1) == ~0ULL));
  }

  // Whether it asks if numbers are finite, which comes down to comparing them with themselves or with infinity.
  bool is_guard() const {
    if (!op_.is_equality) return op_.is_guard;
    const c10::IValue &other = call_.arguments[1].plain;
    return other.isDouble() ? std::isinf(other.toDouble()) : step_.slots[0] == step_.slots[1] && is_same_view();
  }

  bool is_same_view() const {
    const Layout &left = call_.operands[0].layout, &right = call_.operands[1].layout;
    return left.offset == right.offset && left.strides == right.strides;
  }

  // Zero, or next to it, asks only whether an item is there, as in a table of routes.
  bool is_cutoff() const {
    constexpr double LEAST = 0.01;
    if (!op_.is_order || guesses_read_ != 1 || !reads_weights_) return false;
    const c10::IValue &other = call_.arguments[1].plain;
    return !other.isScalar() || std::abs(other.toScalar().toDouble()) >= LEAST;
  }

  // A product of data is followed if it is small, or has as few terms in each sum as geometry and rotations have.
  bool is_light() const {
    constexpr int64_t FEW_TERMS = 16;
    if (basis_ != FAKE_CUDA_DATA || has_weights_) return false;
    if (largest_ <= SMALL_ITEMS) return true;
    if (!op_.is_product) return false;
    auto left = op_.schema().arguments()[1].name().ends_with("2") ? 0 : 1;
    return call_.operands[left].layout.row() <= FEW_TERMS;
  }

  bool is_chain_too_long() const {
    if (writes_integers_) return false;
    if (basis_ == FAKE_CUDA_DATA) return most_written_ > MOST_FLOATS || (depth_ >= MOST_DEPTH && cost_ > MOST_FLOATS);
    // Running totals and the scores of beams go on. An optimiser's updates do not, since nothing reads those.
    bool updates = call_.operands[0].use == Operand::Use::UPDATE;
    return depth_ >= MOST_DEPTH && most_written_ > (updates ? 1 : FEW_ITEMS);
  }

  void guess(Basis basis) const {
    for (size_t at = 0; at < call_.operands.size(); at++) {
      const Operand &operand = call_.operands[at];
      if (!operand.is_written()) continue;
      const ValuePtr &old = step_.before[at];
      step_.slots[at]->value = matters(at) ? old : nullptr;
      bool is_good_enough = matters(at) && old && old->is_stand_in() && old->loss == 0;
      if (!is_good_enough) make_guess(*step_.slots[at], operand.layout, basis);
    }
  }

  // Large tensors of stand-ins are never worked on whole for the sake of more floats.
  void apply_large() {
    basis_ = std::max(basis_, FAKE_CUDA_WEIGHTS);
    bool may_repeat = writes_whole_ && op_.role != Role::COUNTED && !(writes_integers_ && has_large_data_);
    Corner corner = may_repeat ? find_corner() : Corner();
    bool updates = call_.operands[0].use == Operand::Use::UPDATE;
    bool is_filler = !is_decided(basis_) || std::max(largest_, most_written_) > MOST_FLOATS;
    if (!writes_integers_ && ((is_filler && (corner.empty() || updates)) || depth_ >= MOST_DEPTH)) return guess(basis_);
    defer(corner);
  }

  // The first few rows, each whole along the dimensions in which the operator works. Empty if that saves nothing.
  Corner find_corner() const {
    Corner corner;
    for (const Operand &operand : call_.operands) {
      if (operand.use == Operand::Use::HOST && operand.host.dim()) return {};
      if (!operand.is_argument() || operand.use == Operand::Use::OUT || operand.use == Operand::Use::HOST) continue;
      const at::DimVector &sizes = operand.layout.sizes;
      if (!op_.is_pointwise && !sizes.empty() && !corner.empty() && sizes.size() != corner.size()) return {};
      if (sizes.size() > corner.size()) corner.insert(corner.begin(), sizes.size() - corner.size(), 1);
      for (size_t back = 1; back <= sizes.size(); back++)
        corner[corner.size() - back] = std::max(corner[corner.size() - back], sizes[sizes.size() - back]);
    }
    auto rank = static_cast<int64_t>(corner.size());
    // A pointwise operator keeps rows whole too, for the sake of the operators that follow.
    bool keeps_rows = op_.is_pointwise && rank && corner.back() <= 4 * SMALL_ITEMS;
    uint64_t whole = keeps_rows ? 1ULL << (rank - 1) : call_.dims(rank);
    whole |= ~whole + 1;  // So are all later ones, or the corner would not be where the tensor begins.
    int64_t whole_items = 1;
    for (int64_t dim = 0; dim < rank; dim++) whole_items *= whole >> dim & 1 ? corner[dim] : 1;
    if (!whole_items || whole_items > (writes_integers_ ? MOST_FLOATS : 4 * SMALL_ITEMS)) return {};
    for (int64_t dim = rank - 1, room = SMALL_ITEMS / whole_items; dim >= 0; dim--) {
      if (whole >> dim & 1 || !corner[dim]) continue;
      corner[dim] = std::clamp<int64_t>(room, 1, corner[dim]);
      room /= corner[dim];
    }
    return op_.is_pointwise || whole != ~0ULL ? corner : Corner();
  }

  void defer(const Corner &corner) const {
    auto pending = std::make_shared<Pending>();
    pending->call = step_.call;
    pending->corner = corner;
    pending->after.resize(call_.operands.size());
    for (size_t at = 0; at < call_.operands.size(); at++)
      pending->before.push_back(step_.slots[at] && matters(at) ? step_.before[at] : nullptr);
    ValuePtr last;
    for (size_t at = 0; at < call_.operands.size(); at++) {
      const Layout &layout = call_.operands[at].layout;
      if (!call_.operands[at].is_written()) continue;
      ValuePtr &held = step_.slots[at]->value;
      if (has_large_guess_ && reads_stand_ins_ && corner.empty() && layout.is_float()) {
        held = stand_in(basis_, layout.row());
        continue;
      }
      if (!held || held->pending != pending) held = result(pending, layout);  // Operands may share a storage.
      pending->after[at] = last = held;
    }
    if (depth_ < MOST_DEPTH) return;
    Aside aside;
    for (const ValuePtr &value : pending->before) settle(value);
    if (last) last->depth = 1, last->cost = 0;
  }

  ValuePtr result(const std::shared_ptr<Pending> &pending, const Layout &layout) const {
    auto made = std::make_shared<Value>();
    made->basis = basis_;
    bool compares = op_.is_pointwise || layout.type == at::kBool;
    if (reads_stand_ins_ && !layout.is_float() && !is_guard())
      made->basis = std::max(basis_, is_cutoff() ? FAKE_CUDA_CUTOFF
                                     : compares  ? FAKE_CUDA_THRESHOLD
                                                 : FAKE_CUDA_CHOICE);
    made->is_drawn = !reads_weights_;
    made->pending = pending;
    made->repeats = !pending->corner.empty();
    made->row = layout.row();
    made->depth = depth_ + 1;
    made->cost = cost_ + (made->repeats ? std::min(largest_, SMALL_ITEMS) : largest_) * (op_.is_heavy ? MOST_DEPTH : 1);
    return made;
  }

  const Step &step_;
  const Call &call_;
  const Operator &op_;
  Basis basis_;
  int depth_ = 0, guesses_read_ = 0;
  int64_t cost_ = 0, largest_ = 0, most_written_ = 0;
  bool reads_weights_ = false;
  bool has_weights_ = false, reads_stand_ins_ = false, has_large_guess_ = false, has_large_data_ = false;
  bool writes_whole_ = true, writes_integers_ = false, writes_large_float_ = false;
};

inline void apply(const Step &step) {
  Decision(step).apply();
  memory.sweep_if_due();
}

}  // namespace moonpool_values
