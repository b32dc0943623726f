// Gloo's all-reduce of CUDA tensors, through pinned memory. The CPU build has this for the other collectives.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "cuda/memory.h"

// What torch's header uses of gloo's own, which the wheel lacks. No object of these is made or used here.
namespace gloo {
struct Context {
  void setTimeout(std::chrono::milliseconds);
};
namespace transport {
class Device;
class UnboundBuffer {};
}  // namespace transport
namespace rendezvous {
struct Store {
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous
}  // namespace gloo
namespace c10d {
struct ProcessGroupStatus {};
}  // namespace c10d

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace c10d {

// From ProcessGroupGlooDetail.hpp, which needs much more of gloo.
TORCH_DECLARE_TYPED_REGISTRY(GlooAllreduceRegistry, c10::DeviceType, ProcessGroupGloo::AsyncWork,
                             c10::intrusive_ptr, std::shared_ptr<gloo::Context>, std::vector<at::Tensor>&,
                             ReduceOp, uint32_t, uint64_t, std::chrono::milliseconds);

class SimulatedAllreduce final : public ProcessGroupGloo::AsyncWork {
 public:
  SimulatedAllreduce(std::shared_ptr<gloo::Context> context, std::vector<at::Tensor>& tensors, ReduceOp op,
                     uint32_t tag, uint64_t number, std::chrono::milliseconds timeout)
      : AsyncWork(context, {tensors}, OpType::ALLREDUCE, number, timeout),
        tensors_(tensors),
        stream_(sim::stream_from_pool(tensors[0].get_device(), true)) {
    stream_.wait(sim::current_stream(stream_.device).record());
    c10::StreamGuard guard(stream_);
    for (const auto& tensor : tensors)
      pinned_.push_back(tensor.detach().to(at::kCPU, tensor.scalar_type(), true));
    on_cpu_ = GlooAllreduceRegistry()->Create(at::kCPU, context, pinned_, op, tag, number, timeout);
  }

  void run() override {
    c10::StreamGuard guard(stream_);
    sim::drain(stream_);
    on_cpu_->run();
    for (size_t i = 0; i < tensors_.size(); i++) tensors_[i].tensor_data().copy_(pinned_[i], true);
    end_ = stream_.record();
  }

  void synchronize() override { sim::current_stream(stream_.device).wait(end_); }
  const std::vector<at::Tensor> getInputTensors() override { return tensors_; }
  const std::vector<at::Tensor> getOutputTensors() override { return tensors_; }

 private:
  std::vector<at::Tensor> tensors_, pinned_;
  sim::Stream& stream_;
  c10::intrusive_ptr<AsyncWork> on_cpu_;
  sim::MarkPtr end_;
};

inline c10::intrusive_ptr<ProcessGroupGloo::AsyncWork> make_simulated_allreduce(
    std::shared_ptr<gloo::Context> context, std::vector<at::Tensor>& tensors, ReduceOp op, uint32_t tag,
    uint64_t number, std::chrono::milliseconds timeout) {
  return c10::make_intrusive<SimulatedAllreduce>(context, tensors, op, tag, number, timeout);
}
C10_REGISTER_TYPED_CREATOR(GlooAllreduceRegistry, c10::kCUDA, make_simulated_allreduce)

}  // namespace c10d
