// A collective, a send or a receive, as the messages that one rank sends and receives for it.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "../cuda/memory.h"

namespace sim {

struct Message {
  int peer;
  // A host view. Without one the message is empty, and only makes the ranks of a collective wait for each
  // other.
  at::Tensor tensor;
  // The contiguous memory that is sent, or received into.
  at::Tensor buffer;

  size_t size() const { return buffer.defined() ? buffer.nbytes() : 0; }
  char* data() const { return buffer.defined() ? static_cast<char*>(buffer.data_ptr()) : nullptr; }
};

struct Reduction {
  c10d::ReduceOp::RedOpType op;
  // What PREMUL_SUM multiplies by.
  at::Tensor factor;

  Reduction(const c10d::ReduceOp& given, const at::Tensor& input) : op(given.op_) {
    using enum c10d::ReduceOp::RedOpType;
    for (auto [bitwise, name] : {std::pair(BAND, "BAND"), {BOR, "BOR"}, {BXOR, "BXOR"}})
      TORCH_CHECK_VALUE(op != bitwise, "Cannot use ReduceOp.", name, " with NCCL");
    TORCH_CHECK_TYPE(op != AVG || input.dtype() != at::kBool, "Cannot use ReduceOp.AVG with boolean inputs");
    if (op != PREMUL_SUM) return;
    TORCH_CHECK_TYPE(input.is_floating_point(),
                     "PreMulSum Data type must be half, float, bfloat16 or double");
    auto& premul = static_cast<c10d::PreMulSumSupplement&>(*given.supplement_);
    factor = premul.tensor_factor.defined() ? host_view(premul.tensor_factor)
                                            : at::scalar_tensor(premul.double_factor, at::kDouble);
  }

  // In rank order, so that all ranks get the same bits.
  at::Tensor of(const std::vector<Message>& parts) const {
    using enum c10d::ReduceOp::RedOpType;
    // NCCL averages integers by dividing their sum, and all else by scaling each part, which cannot overflow.
    bool divides_sum = op == AVG && at::isIntegralType(parts[0].buffer.scalar_type(), false);
    at::Tensor total;
    for (const auto& message : parts) {
      auto part = op == PREMUL_SUM ? message.buffer * factor : message.buffer;
      if (op == AVG && !divides_sum) part = part * (1.0 / parts.size());
      if (!total.defined())
        total = part;
      else if (op == PRODUCT)
        total = total * part;
      else if (op == MIN)
        total = at::minimum(total, part);
      else if (op == MAX)
        total = at::maximum(total, part);
      else
        total = total + part;
    }
    return divides_sum ? total.div(int64_t(parts.size()), "trunc") : total;
  }
};

struct Operation {
  c10d::OpType type;
  std::vector<Message> sends, receives;
  // If set, all that is received has the same tensor, and is reduced into it.
  std::optional<Reduction> reduction;

  // What the peer's side of a message must agree on. torch has several forms of some of NCCL's calls.
  c10d::OpType wire_type() const {
    using enum c10d::OpType;
    if (type == RECV) return SEND;
    if (type == _ALLGATHER_BASE) return ALLGATHER;
    return type == _REDUCE_SCATTER_BASE ? REDUCE_SCATTER : type;
  }

  // An output may share its memory with an input, so nothing is received in place.
  void stage(int rank) {
    at::Tensor own;
    for (auto& message : sends) {
      if (message.tensor.defined()) message.buffer = message.tensor.contiguous();
      if (message.peer == rank) own = message.buffer;
    }
    for (auto& message : receives) {
      if (!message.tensor.defined()) continue;
      message.buffer = at::empty(message.tensor.sizes(), message.tensor.options());
      if (message.peer == rank && own.defined()) message.buffer.copy_(own.view(message.tensor.sizes()));
    }
  }

  void finish() const {
    for (const auto& message : receives) {
      if (!message.tensor.defined()) continue;
      message.tensor.copy_(reduction ? reduction->of(receives) : message.buffer);
      if (reduction) return;
    }
  }
};

}  // namespace sim
