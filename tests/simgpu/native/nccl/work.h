// What an asynchronous collective returns. Waiting for it orders the current stream, and leaves the host
// free.
#pragma once

#include <c10/core/StreamGuard.h>

#include "../cuda/synchronization.h"
#include "communicator.h"
#include "watchdog.h"

namespace sim {

class Work final : public c10d::Work {
 public:
  // Only the wait for a barrier blocks the host.
  bool is_barrier = false;

  Work(int rank, PendingWork pending, std::shared_ptr<Communicator> communicator, Stream& stream,
       std::vector<at::Tensor> outputs)
      : c10d::Work(rank, pending.type),
        pending_(std::move(pending)),
        communicator_(std::move(communicator)),
        device_(stream.device),
        outputs_(outputs) {
    // The future is complete from the start. It carries an event, for the streams that use its value.
    c10::StreamGuard guard(stream);
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                       std::vector{guard.current_device()});
    future_->markCompleted(outputs);
  }

  bool isCompleted() override { return query(pending_.end); }
  bool isSuccess() const override { return true; }
  void synchronize() override { current_stream(device_).wait(pending_.end); }
  void blockCurrentStream() override { synchronize(); }
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  uint64_t getSequencenumber() const override { return pending_.number; }

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    synchronize();
    if (timeout != kNoTimeout)
      poll_until(timeout.count() / 1000.0);
    else if (setting("TORCH_NCCL_BLOCKING_WAIT", 0))
      poll_until(pending_.timeout_s);
    else if (is_barrier)
      sim::synchronize(current_stream(device_));
    return true;
  }

 private:
  // torch's kSynchronizeBusyWaitMillis.
  static constexpr double kPollS = 0.001;

  PendingWork pending_;
  std::shared_ptr<Communicator> communicator_;
  int device_;
  std::vector<at::Tensor> outputs_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;

  // A timeout aborts the communicator, so the streams that wait for it go on.
  void poll_until(double timeout_s) {
    for (; !isCompleted(); sleep_for(kPollS)) {
      if (now() - pending_.launched < timeout_s) continue;
      communicator_->set_abort_flag();
      communicator_->finalize();
      C10_THROW_ERROR(DistBackendError, pending_.timeout_message(rank_));
    }
  }
};

}  // namespace sim
