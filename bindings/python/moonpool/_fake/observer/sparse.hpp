// Sparse tensors. Most of their operators come down to dense ones on their indices and values.
#pragma once

#include <ATen/ops/_unique.h>

#include "observation.hpp"

namespace moonpool_values {

// Of a sparse tensor's own operators, only this one decides a shape that its dense ones do not show.
class Coalescing : public Observation {
 public:
  explicit Coalescing(const at::Tensor &sparse) {
    {
      Aside aside;
      auto [indices, basis] = fetch(sparse._indices());
      at::Tensor order = at::zeros({indices.size(1)}, at::kLong);
      for (int64_t dim = 0; dim < indices.size(0); dim++) order = order.mul(sparse.size(dim)).add(indices[dim]);
      order = std::get<0>(at::_unique(order));
      indices_ = at::empty({indices.size(0), order.numel()}, at::kLong);
      for (int64_t dim = indices.size(0) - 1; dim >= 0; order = order.div(sparse.size(dim--), "floor"))
        indices_[dim].copy_(order.remainder(sparse.size(dim)));
      replies.answer = at::full({1}, indices_.size(1), at::kLong);
      basis_ = basis;
    }
    tell(Purpose::SHAPE, basis_);
    thread.is_muted = true;
  }

  void end(c10::ArrayRef<c10::IValue> stack) override {
    thread.is_muted = false;
    replies.answer = at::Tensor();
    thread.unseen.after_followed(nullptr);
    if (stack.empty() || !stack.back().isTensor()) return;
    Aside aside;
    at::Tensor made = stack.back().toTensor()._indices();
    if (made.sizes() != indices_.sizes()) return;
    Recording copy(operator_named("aten::copy_"), {made, indices_, false});
    copy.step().call->basis = basis_;
    copy.finish({});
  }

 private:
  at::Tensor indices_;
  Basis basis_ = FAKE_CUDA_DATA;
};

inline std::unique_ptr<at::ObserverContext> begin_sparse(const Operator &op,
                                                         c10::ArrayRef<const c10::IValue> arguments) {
  auto is_sparse = [](const c10::IValue &given) {
    return given.isTensor() && given.toTensor().defined() && given.toTensor().is_cuda() &&
           given.toTensor().layout() != at::kStrided && given.toTensor().layout() != at::kJagged;
  };
  if (std::ranges::none_of(arguments, is_sparse)) return nullptr;
  if (op.schema().name() == "aten::_coalesce") return std::make_unique<Coalescing>(arguments[0].toTensor());
  return std::make_unique<Passing>();
}

}  // namespace moonpool_values
