// ProcessGroupNCCL's operations, each as the tensors that a rank sends to each rank and receives from it.
#pragma once

#include "backend.h"

namespace sim {

class ProcessGroupNCCL final : public NcclBackend {
  using enum c10d::OpType;

 public:
  using NcclBackend::NcclBackend;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& given) override {
    check_single(tensors);
    return allreduce_coalesced(tensors, {given});
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& given) override {
    Batch batch{{}, tensors, tensors, given.asyncOp};
    for (const auto& tensor : tensors)
      batch.operations.push_back(
          {ALLREDUCE, with_all(tensor), with_all(tensor), Reduction(given.reduceOp, tensor)});
    return launch(batch);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& given) override {
    check_single(tensors);
    auto receives = with_all(rank_ == given.rootRank ? tensors[0] : at::Tensor());
    Operation operation{REDUCE, with_one(given.rootRank, tensors[0]), receives,
                        Reduction(given.reduceOp, tensors[0])};
    return launch({{operation}, tensors, tensors, given.asyncOp});
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& given) override {
    check_single(tensors);
    auto sends = with_all(rank_ == given.rootRank ? tensors[0] : at::Tensor());
    return launch(
        {{{BROADCAST, sends, with_one(given.rootRank, tensors[0])}}, tensors, tensors, given.asyncOp});
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& given) override {
    check_single(inputs);
    return launch(
        {{{ALLGATHER, with_all(inputs[0]), with_each(outputs[0])}}, inputs, outputs[0], given.asyncOp});
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& given) override {
    Batch batch{{}, inputs, outputs, given.asyncOp};
    for (size_t i = 0; i < inputs.size(); i++) {
      TORCH_CHECK_TYPE(inputs[i].dtype() == outputs[i].dtype(),
                       "output tensor must have the same type as input tensor");
      TORCH_CHECK_VALUE(inputs[i].numel() * size_ == outputs[i].numel(),
                        "output tensor size must be equal to world_size times input tensor size");
      batch.operations.push_back({_ALLGATHER_BASE, with_all(inputs[i]), in_parts(outputs[i])});
    }
    return launch(batch);
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& given) override {
    Tensors outputs{output}, inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, given);
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& given) override {
    Operation operation{REDUCE_SCATTER, with_each(inputs[0]), with_all(outputs[0]),
                        Reduction(given.reduceOp, outputs[0])};
    return launch({{operation}, inputs[0], outputs, given.asyncOp});
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& given) override {
    Batch batch{{}, inputs, outputs, given.asyncOp};
    for (size_t i = 0; i < inputs.size(); i++) {
      TORCH_CHECK_TYPE(inputs[i].dtype() == outputs[i].dtype(),
                       "input tensor must be the same type as the output tensor.");
      TORCH_CHECK_VALUE(inputs[i].numel() == outputs[i].numel() * size_,
                        "input tensor must be the same size as output size times world size");
      batch.operations.push_back({_REDUCE_SCATTER_BASE, in_parts(inputs[i]), with_all(outputs[i]),
                                  Reduction(given.reduceOp, inputs[i])});
    }
    return launch(batch);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& given) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, given);
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& given) override {
    bool is_root = rank_ == given.rootRank;
    Operation operation{GATHER, with_one(given.rootRank, inputs[0]),
                        is_root ? with_each(outputs[0]) : with_all({})};
    return launch({{operation}, inputs, is_root ? outputs[0] : Tensors(), given.asyncOp});
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& given) override {
    bool is_root = rank_ == given.rootRank;
    Operation operation{SCATTER, is_root ? with_each(inputs[0]) : with_all({}),
                        with_one(given.rootRank, outputs[0])};
    return launch({{operation}, is_root ? inputs[0] : Tensors(), outputs, given.asyncOp});
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& given) override {
    return launch({{{ALLTOALL, with_each(inputs), with_each(outputs)}}, inputs, outputs, given.asyncOp});
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& given) override {
    Operation operation{ALLTOALL_BASE, in_parts(input, input_rows), in_parts(output, output_rows)};
    return launch({{operation}, {input}, {output}, given.asyncOp});
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return launch({{{SEND, {{peer, checked_view(tensors[0])}}, {}}}, tensors, tensors, true, peer});
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return launch({{{RECV, {}, {{peer, checked_view(tensors[0])}}}}, tensors, tensors, true, peer});
  }

  // An all-reduce of one number, after which the host waits for the stream.
  WorkPtr barrier(const c10d::BarrierOptions& given) override {
    int device = !given.device_ids.empty() ? given.device_ids[0]
                 : bound_device_id_        ? bound_device_id_->index()
                                           : used_device_.value_or(Watchdog::global_rank % device_count());
    Tensors tensors{at::zeros({1}, at::TensorOptions(at::kFloat).device(c10::kCUDA, device))};
    auto work = allreduce(tensors, {.asyncOp = given.asyncOp});
    if (work)
      static_cast<Work&>(*work).is_barrier = true;
    else
      synchronize(current_stream(device));
    return work;
  }

  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Backend::Options>& given) override {
    auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return {};
    auto copy = c10::make_intrusive<Options>(dynamic_cast<Options&>(*given));
    return c10::make_intrusive<ProcessGroupNCCL>(store, own - ranks.begin(), ranks.size(), copy);
  }

 private:
  using Messages = std::vector<Message>;

  static void check_single(const Tensors& tensors) {
    TORCH_CHECK(tensors.size() == 1, "Expecting one tensor only but got multiple.");
    TORCH_CHECK_VALUE(tensors[0].is_contiguous(tensors[0].suggest_memory_format()),
                      "Tensors must be contiguous");
  }

  static at::Tensor checked_view(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
    auto type = tensor.scalar_type();
    TORCH_CHECK_TYPE(type != at::kShort && !at::isBarebonesUnsignedType(type),
                     "Input tensor data type is not supported for NCCL process group: ", type);
    return host_view(tensor);
  }

  Messages with_all(const at::Tensor& tensor) const {
    Messages messages;
    auto view = checked_view(tensor);
    for (int peer = 0; peer < size_; peer++) messages.push_back({peer, view});
    return messages;
  }

  Messages with_one(int peer, const at::Tensor& tensor) const {
    auto messages = with_all({});
    messages.at(peer).tensor = checked_view(tensor);
    return messages;
  }

  Messages with_each(const Tensors& tensors) const {
    TORCH_CHECK_VALUE(std::ssize(tensors) == size_,
                      "Tensor list must match number of collective participants");
    auto messages = with_all({});
    for (auto& message : messages) {
      TORCH_CHECK_VALUE(tensors[message.peer].is_cuda(), "Tensors must be CUDA and dense");
      message.tensor = host_view(tensors[message.peer]);
    }
    return messages;
  }

  // Each rank's part has the given number of rows, or else an equal share.
  Messages in_parts(const at::Tensor& tensor, const std::vector<int64_t>& rows = {}) const {
    OnlyCpuKernels only_cpu;
    auto view = checked_view(tensor);
    auto parts = rows.empty() ? view.view(-1).tensor_split(size_) : view.split_with_sizes(rows);
    auto messages = with_all({});
    for (auto& message : messages) message.tensor = parts.at(message.peer);
    return messages;
  }
};

}  // namespace sim
