// The part of ProcessGroupNCCL that all operations share: its communicators, its streams and its life cycle.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "communicator.h"
#include "work.h"

namespace sim {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class NcclBackend : public c10d::Backend {
 public:
  static constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::minutes(10);

  struct Options : Backend::Options {
    bool is_high_priority_stream;

    explicit Options(bool is_high_priority_stream = false)
        : Backend::Options("nccl", kDefaultTimeout), is_high_priority_stream(is_high_priority_stream) {}
  };

  const c10::intrusive_ptr<Options> options;

  NcclBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, c10::intrusive_ptr<Options> options)
      : Backend(rank, size),
        options(options),
        store_(store),
        watchdog_(std::make_shared<Watchdog>(store, rank)) {
    TORCH_CHECK_VALUE(device_count(), "ProcessGroupNCCL is only supported with GPUs, no GPUs found!");
    setGroupUid(options->group_name);
    if (!setting("TORCH_NCCL_BLOCKING_WAIT", 0)) watchdog_->start();
  }

  ~NcclBackend() override {
    if (!watchdog_->is_stopped() && rank_ % device_count() == 0)
      TORCH_WARN_ONCE("WARNING: destroy_process_group() was not called before program exit, which can leak ",
                      "resources. For more info, please see ",
                      "https://pytorch.org/docs/stable/distributed.html#shutdown");
    NcclBackend::abort();
  }

  int uid() const { return watchdog_->id; }
  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Backend::Options> getBackendOptions() override { return options; }
  void setTimeout(std::chrono::milliseconds timeout) override { options->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const override { return true; }
  void waitForPendingWorks() override { watchdog_->await_all(); }

  void eagerConnectSingleDevice(at::Device device) override {
    communicator(device.index());
    is_eager_ = true;
  }

  void shutdown() override {
    for (auto& [name, each] : communicators_) each->finalize();
    watchdog_->stop();
  }

  void abort() override {
    watchdog_->stop();
    for (auto& [name, each] : communicators_) each->set_abort_flag();
    for (auto& [name, each] : communicators_) each->finalize();
  }

  void startCoalescing() override { coalesced_.emplace(); }

  WorkPtr endCoalescing() override {
    auto batch = *std::exchange(coalesced_, std::nullopt);
    return batch.operations.empty() ? WorkPtr() : launch(std::move(batch));
  }

 protected:
  // The operations of one kernel.
  struct Batch {
    std::vector<Operation> operations;
    Tensors inputs, outputs;
    bool is_async = true;
    // Set for a lone send or receive.
    std::optional<int> peer;
  };

  const c10::intrusive_ptr<c10d::Store> store_;
  std::optional<int> used_device_;

  WorkPtr launch(Batch batch) {
    if (coalesced_) {
      std::ranges::copy(batch.operations, std::back_inserter(coalesced_->operations));
      std::ranges::copy(batch.inputs, std::back_inserter(coalesced_->inputs));
      std::ranges::copy(batch.outputs, std::back_inserter(coalesced_->outputs));
      coalesced_->is_async = batch.is_async;
      return {};
    }
    std::lock_guard in_order(launch_mutex_);
    int device = (batch.inputs.empty() ? batch.outputs : batch.inputs).at(0).get_device();
    auto type = batch.operations.size() > 1 ? c10d::OpType::COALESCED : batch.operations[0].type;
    uint64_t number = c10d::isP2POp(batch.operations[0].type) ? ++sends_and_receives_ : ++collectives_;
    auto connection = communicator(device, is_eager_ ? std::nullopt : batch.peer);
    TORCH_CHECK_WITH(DistBackendError, !watchdog_->is_stopped() && !connection->is_aborted(),
                     "NCCL communicator was aborted on rank ", rank_, ". ");

    // From torch 2.8, a call without async_op runs on the current stream and returns no Work.
    bool is_async = batch.is_async || setting("SIM_TORCH_2_7", 0);
    auto& stream = is_async ? connection->stream : current_stream(device);
    if (is_async) stream.wait(current_stream(device).record());
    auto end = Communicator::launch(connection, stream, std::move(batch.operations));

    double timeout_s = setting("SIM_WATCHDOG_S", options->timeout.count() / 1000.0);
    PendingWork pending{number, type, numel(batch.inputs), numel(batch.outputs), timeout_s, end};
    if (!end->capture)
      watchdog_->add(pending, pg_desc_.empty() ? pg_uid_ : c10::str(pg_uid_, "(", pg_desc_, ")"));
    if (!is_async) return {};
    return c10::make_intrusive<Work>(rank_, pending, connection, stream, batch.outputs);
  }

 private:
  const std::shared_ptr<Watchdog> watchdog_;
  std::mutex launch_mutex_;
  std::map<std::string, std::shared_ptr<Communicator>> communicators_;
  std::optional<Batch> coalesced_;
  std::atomic<uint64_t> collectives_ = 0, sends_and_receives_ = 0;
  int group_communicators_ = 0;
  // Set by a `device_id` for `init_process_group`. Sends and receives then use the group's communicator.
  bool is_eager_ = false;

  static int64_t numel(const Tensors& tensors) {
    int64_t total = 0;
    for (const auto& tensor : tensors) total += tensor.numel();
    return total;
  }

  // There is one for each device that is used, and one for each pair of ranks that send outside a batch.
  std::shared_ptr<Communicator> communicator(int device, std::optional<int> peer = {}) {
    std::vector<int> ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    if (peer) ranks = {std::min(rank_, *peer), std::max(rank_, *peer)};
    auto name = peer ? c10::str(ranks[0], ":", ranks[1]) : c10::str(device);
    if (!communicators_.contains(name)) {
      TORCH_CHECK_WITH(DistBackendError, !bound_device_id_ || bound_device_id_->index() == device,
                       "Attempt to perform collective on tensor not on device passed to init_process_group");
      auto& stream = stream_from_pool(device, options->is_high_priority_stream);
      auto key = peer ? name : c10::str(group_communicators_++);
      communicators_[name] = std::make_shared<Communicator>(*store_, key, rank_, ranks, stream);
      used_device_ = device;
    }
    return communicators_[name];
  }
};

}  // namespace sim
