// Follows one operator from its start to its end. It still runs on the device, so it allocates as it would on a card.
#pragma once

#include "observation.hpp"

namespace moonpool_values {

class Following : public Observation {
 public:
  Following(const Operator &op, c10::ArrayRef<const c10::IValue> arguments) : op_(op), role_(op.role) {
    if (!replies.following) unseen_before_ = thread.unseen.notice();
    if (follows_meta && op.is_opaque_on_meta) role_ = Role::KERNEL;
    if (role_ == Role::EACH && !begin_each(arguments)) role_ = Role::COMPOSITE;
    if (role_ == Role::COMPOSITE) begin_composite(arguments);
    if (role_ == Role::COPY) begin_copy(arguments);
    if (role_ == Role::RESIZE) begin_resize(arguments[0].toTensor());
    if (role_ == Role::READ_SCALAR) begin_read(arguments[0].toTensor());
    if (role_ == Role::KERNEL || role_ == Role::COUNTED) record(op, arguments);
    if (role_ == Role::COUNTED) begin_counted(arguments);
    if (role_ == Role::KERNEL && op.is_dynamic) tell_of_masks_on_host();
    if (op.is_mode && role_ == Role::KERNEL) begin_mode();
    enter(1);
  }

  Following(const Following &) = delete;
  Following &operator=(const Following &) = delete;

  ~Following() override {
    if (recordings_.empty() && !resized_) return;
    std::lock_guard locked(values_lock);
    recordings_.clear();
    resized_ = nullptr;
  }

  void end(c10::ArrayRef<c10::IValue> stack) override {
    enter(-1);
    size_t count = op_.schema().returns().size();
    if (std::uncaught_exceptions() > exceptions_ || stack.size() < count) return thread.unseen.after_followed(nullptr);
    c10::ArrayRef<c10::IValue> returned = stack.slice(stack.size() - count);
    if (role_ == Role::COMPOSITE) return end_composite();
    if (role_ == Role::COUNTED) take_sizes(returned);
    if (host_copy_.defined()) return end_copy_to_host();
    std::lock_guard locked(values_lock);
    if (offloaded_.defined()) host_guesses.note(offloaded_, FAKE_CUDA_WEIGHTS);
    Layout layout;
    if (role_ == Role::ALLOCATE || role_ == Role::RESIZE) {
      const at::Tensor &made = returned[0].toTensor();
      if (!is_plain(made) || !is_on_device(made)) return;
      SlotPtr slot = memory.place(made, layout);
      if (!slot->value) slot->value = resized_;
      return memory.sweep_if_due();
    }
    for (Recording &recording : recordings_) {
      if (role_ == Role::EACH) recording.step().note_values();  // Its tensors may share a storage.
      recording.finish(returned, replies.following > 0);
    }
    thread.unseen.after_followed(recordings_.empty() ? nullptr : &recordings_[0].step());
    recordings_.clear();
  }

 private:
  void enter(int change) {
    if (role_ != Role::COMPOSITE) replies.following += change;
    if (role_ == Role::KERNEL && !op_.is_dynamic) replies.fixed += change;
    if (!op_.is_aten) thread.in_custom += change;
    if (op_.is_aten && !op_.only_reads) replies.in_aten += change;
    if (role_ == Role::COMPOSITE || (role_ == Role::KERNEL && !op_.is_mode)) return;
    thread.is_muted = change > 0;
    replies.answer = change > 0 ? answer_ : at::Tensor();
    replies.is_later = change > 0 && host_copy_.defined();
  }

  void record(const Operator &op, c10::ArrayRef<const c10::IValue> arguments, bool is_raw = false) {
    std::lock_guard locked(values_lock);
    recordings_.emplace_back(op, arguments, is_raw);
  }

  bool begin_each(c10::ArrayRef<const c10::IValue> arguments) {
    bool has_host = false;
    for (const c10::IValue &list : arguments) for_tensors(list, [&](auto &each) { has_host |= !is_on_device(each); });
    c10::ArrayRef<c10::IValue> targets = arguments[0].toListRef();
    if (has_host || (arguments.size() > 1 && arguments[1].toListRef().size() != targets.size())) return false;
    for (size_t at = 0; at < targets.size(); at++) {
      if (arguments.size() == 1) record(*op_.each, {targets[at]});
      if (arguments.size() > 1) record(*op_.each, {targets[at], arguments[1].toListRef()[at], false});
    }
    return true;
  }

  void begin_composite(c10::ArrayRef<const c10::IValue> arguments) {
    for (size_t at = 0; at < arguments.size(); at++) {
      const c10::AliasInfo *alias = op_.schema().arguments()[at].alias_info();
      bool is_written = alias && alias->isWrite();
      if (op_.is_aten && !is_written) continue;
      for_tensors(arguments[at], [&](const at::Tensor &tensor) {
        if (!tensor.defined() || !is_on_device(tensor)) return;
        std::lock_guard locked(values_lock);
        Layout layout;
        SlotPtr slot = memory.place(tensor, layout);  // A collective will ask for it by address.
        if (is_written) written_.emplace_back(slot, layout);
      });
    }
  }

  void end_composite() {
    if (replies.following || thread.unseen.notice() == unseen_before_) return;
    std::lock_guard locked(values_lock);
    for (auto &[written, layout] : written_) {
      if (SlotPtr slot = written.lock()) make_guess(*slot, layout, FAKE_CUDA_KERNEL);
    }
  }

  void begin_copy(c10::ArrayRef<const c10::IValue> arguments) {
    const at::Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
    if (!(is_on_device(to) && is_on_device(from)) && is_capturing()) return;  // The graph's own copy will tell.
    if (is_on_device(to)) return record(op_, arguments, !replies.in_aten && to.scalar_type() == at::kByte);
    answer_ = thread.next_compiled_read();
    if (answer_.defined()) return;
    // What a job offloads is left as zeros, which take none of the host's memory.
    if (to.nbytes() > 4 * SMALL_ITEMS && is_real_number(to.scalar_type()) && is_guess(from) && is_pinned(to)) {
      Aside aside;
      answer_ = at::empty({0});
      offloaded_ = to;
      return;
    }
    host_copy_ = to;
    source_ = from;
  }

  static bool is_pinned(const at::Tensor &tensor) {
    Aside aside;
    return tensor.is_pinned();
  }

  void end_copy_to_host() {
    thread.unseen.after_followed(nullptr);
    auto [read, basis] = fetch(source_, host_copy_);
    {
      std::lock_guard locked(values_lock);
      host_guesses.note(read, basis);
    }
    if (!replies.following) tell_of_value(read, basis, false);
  }

  void begin_resize(const at::Tensor &tensor) {
    std::lock_guard locked(values_lock);
    Layout layout;
    resized_ = memory.place(tensor, layout)->value;
  }

  void begin_read(const at::Tensor &tensor) {
    answer_ = thread.next_compiled_read();
    if (answer_.defined() || tensor.numel() != 1 || is_capturing()) return;
    auto [read, basis] = fetch(tensor);
    answer_ = read;
    if (replies.fixed) return;
    if (tensor.scalar_type() == at::kBool) {
      ask(Purpose::BRANCH, basis, answer_);
    } else if (!replies.in_aten) {
      tell_of_value(answer_, basis, true);
    } else if (!is_real_number(tensor.scalar_type())) {
      tell(Purpose::SHAPE, basis);
    }
  }

  // The kernel for long rows searches on the device, and must hear that it has found what it looks for.
  void begin_mode() {
    Aside aside;
    answer_ = at::full({4}, 1, at::kLong);
  }

  void tell_of_masks_on_host() {
    const Call &call = *recordings_[0].step().call;
    auto is_mask = [](const Operand &each) { return each.host.defined() && each.host.scalar_type() == at::kBool; };
    if (std::ranges::none_of(call.operands, is_mask)) return;
    tell(call.basis == FAKE_CUDA_CUTOFF ? Purpose::PART : Purpose::SHAPE, call.basis);
  }

  // Real weights might pass every item. The mask's own value changes, so that whatever reads it later agrees.
  void select_all(c10::ArrayRef<const c10::IValue> arguments) {
    at::Tensor all = (Aside(), at::full({1}, true, at::kBool)), agreed = all;
    ask(Purpose::SELECTION, FAKE_CUDA_CUTOFF, agreed);
    Aside aside;
    const ValuePtr &mask = recordings_[0].step().before[0];
    if (!agreed.item<bool>() || !mask) return;
    mask->set_bytes(all.storage());
    mask->repeats = true;
    count(arguments);
  }

  // The CPU's kernel runs first, so that the device's can be told the length that it reads.
  void begin_counted(c10::ArrayRef<const c10::IValue> arguments) {
    answer_ = thread.next_compiled_read();
    if (answer_.defined() || is_capturing()) return;
    Basis basis = count(arguments);
    bool selects = op_.schema().name() == "aten::nonzero" && arguments[0].toTensor().scalar_type() == at::kBool;
    if (selects && basis == FAKE_CUDA_CUTOFF) return select_all(arguments);
    if (answer_.scalar_type() != at::kBool) return (void)tell(Purpose::SHAPE, basis);
    ask(Purpose::BRANCH, basis == FAKE_CUDA_DATA ? basis : std::max(basis, FAKE_CUDA_THRESHOLD), answer_);
  }

  Basis count(c10::ArrayRef<const c10::IValue> arguments) {
    Aside aside;
    const Step &step = recordings_[0].step();
    Pending pending{step.call, {}, step.before};
    pending.after.resize(step.before.size());
    answer_ = at::zeros({1}, at::kLong);
    try {
      at::Tensor result = Evaluation(pending).call().at(0);
      if (op_.schema().returns()[0].type() == c10::BoolType::get()) {
        answer_ = result;
      } else {
        bool has_dim = op_.dim_argument >= 0 && arguments[op_.dim_argument].isInt();
        answer_.fill_(result.size(has_dim ? arguments[op_.dim_argument].toInt() : 0));
        sizes_ = result.sizes().vec();
      }
    } catch (const OverBudget &) {
      return FAKE_CUDA_SIZE;
    } catch (const std::exception &) {
      return FAKE_CUDA_KERNEL;
    }
    Basis basis = step.call->basis;
    for (size_t at = 0; at < step.before.size(); at++) {
      if (step.call->operands[at].is_read())
        basis = std::max(basis, basis_of(step.before[at], step.call->operands[at].layout));
    }
    return basis;
  }

  // For a kernel that reads something other than the length.
  void take_sizes(c10::ArrayRef<c10::IValue> returned) const {
    at::DisableRecordFunctionGuard unseen;
    at::AutoDispatchBelowADInplaceOrView plain;
    if (!sizes_.empty() && returned[0].toTensor().sizes() != sizes_) returned[0].toTensor().resize_(sizes_);
  }

  const Operator &op_;
  Role role_;
  int exceptions_ = std::uncaught_exceptions();
  uint64_t unseen_before_ = 0;
  c10::SmallVector<Recording, 1> recordings_;
  std::vector<std::pair<std::weak_ptr<Slot>, Layout>> written_;
  std::vector<int64_t> sizes_;
  at::Tensor answer_, host_copy_, source_, offloaded_;
  ValuePtr resized_;
};

}  // namespace moonpool_values
