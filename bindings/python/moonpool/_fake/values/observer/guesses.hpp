// Tells a listener when the host reads a guess, and what for. No lock may be held, since the listener is in Python.
#pragma once

#include <ATen/ops/_local_scalar_dense_native.h>

#include <atomic>
#include <deque>
#include <numeric>

#include "evaluation.hpp"

namespace moonpool_values {

// _fake/guesses/reads.py has the same numbers. A VALUE may only be printed, or may turn out to be a size.
// A COUNT is an integer that nothing is known of. A SELECTION is the shape of the items that pass a cutoff, which is
// that of them all unless the listener answers false. A PART is such a shape that cannot be changed.
enum class Purpose : uint8_t { SHAPE, BRANCH, VALUE, COUNT, SELECTION, PART };

// It is given a place that it has returned before, or -1 for where the thread stands, and returns that place.
// If the job reads one number, the listener may change it, so that a loop goes on.
enum class Kind : uint8_t { NONE, BOOL, INTEGER, FLOAT };
using Listener = int (*)(int purpose, int basis, int place, int kind, double *answer);
inline std::atomic<Listener> listener;

// Integers that the host has just read. If the next few operators take one as a size, a shape has rested on it.
struct RecentRead {
  std::vector<int64_t> numbers;
  Basis basis;
  int place, operators_left;
};

inline thread_local std::deque<RecentRead> recent_reads;
inline thread_local bool has_recent_reads;  // It is quicker to ask.

inline int tell(Purpose purpose, Basis basis, int place = -1) {
  Listener heard = listener;
  return heard && basis != FAKE_CUDA_DATA ? heard(static_cast<int>(purpose), basis, place, 0, nullptr) : -1;
}

// `answer` is one number on the CPU, which the job is about to get.
inline int ask(Purpose purpose, Basis basis, at::Tensor &answer) {
  Listener heard = listener;
  if (!heard || basis == FAKE_CUDA_DATA || answer.is_complex()) return tell(purpose, basis);
  Kind kind = answer.is_floating_point() ? Kind::FLOAT : answer.scalar_type() == at::kBool ? Kind::BOOL : Kind::INTEGER;
  double given = at::native::_local_scalar_dense_cpu(answer).toDouble(), number = given;
  int place = heard(static_cast<int>(purpose), basis, -1, static_cast<int>(kind), &number);
  if (number == given || std::isnan(given)) return place;
  Aside aside;
  answer = at::full({1}, number, at::kDouble).to(answer.scalar_type());
  return place;
}

// `read` is on the CPU. Some item of a long list, such as a text's tokens, equals a size by chance, so only its ends
// and its sum are watched. Bytes are no sizes: they are how a storage of any type is saved.
inline void tell_of_value(at::Tensor &read, Basis basis, bool is_answer) {
  constexpr int OPERATORS_WATCHED = 64, MOST_READS = 8;
  bool is_integer = c10::isIntegralType(read.scalar_type(), false) && read.element_size() > 1;
  bool is_unknown = is_integer && basis >= FAKE_CUDA_SIZE;
  Purpose purpose = is_unknown ? Purpose::COUNT : Purpose::VALUE;
  int place = is_answer ? ask(purpose, basis, read) : tell(purpose, basis);
  bool may_count = is_integer || (read.is_floating_point() && basis > FAKE_CUDA_WEIGHTS);
  if (place < 0 || !may_count || read.numel() > FEW_ITEMS) return;
  at::DisableRecordFunctionGuard unseen;
  at::Tensor items = read.to(at::kLong).contiguous();
  std::vector<int64_t> numbers(items.const_data_ptr<int64_t>(), items.const_data_ptr<int64_t>() + items.numel());
  numbers.push_back(std::accumulate(numbers.begin(), numbers.end(), int64_t{0}));
  std::erase_if(numbers, [&](int64_t number) { return number < 2 && (number || !is_unknown); });
  if (numbers.size() > 3) numbers.erase(numbers.begin() + 1, numbers.end() - 2);
  if (recent_reads.size() == MOST_READS) recent_reads.pop_front();
  recent_reads.push_back({std::move(numbers), basis, place, OPERATORS_WATCHED});
  has_recent_reads = true;
}

// For each operator that the job itself calls.
inline void look_for_sizes(const Operator &op, c10::ArrayRef<const c10::IValue> arguments) {
  std::vector<int64_t> sizes;
  for (size_t at : op.size_arguments) {
    const c10::IValue &given = arguments[at];
    for (const c10::IValue &each : given.isList() ? given.toListRef() : c10::ArrayRef(given)) {
      if (each.isInt()) sizes.push_back(each.toInt());
    }
  }
  for (RecentRead &read : std::exchange(recent_reads, {})) {
    if (std::ranges::find_first_of(sizes, read.numbers) != sizes.end()) {
      tell(Purpose::SHAPE, read.basis, read.place);
    } else if (--read.operators_left) {
      recent_reads.push_back(std::move(read));
    }
  }
  has_recent_reads = !recent_reads.empty();
}

}  // namespace moonpool_values
