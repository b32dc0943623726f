// CUDA graphs, and the calls that a capture forbids.
#pragma once

#include <set>

#include "streams.h"

namespace sim {

inline auto& open_captures = *new std::set<std::shared_ptr<Capture>>;

// For the calls that CUDA names "potentially unsafe": queries, synchronizations and pinned allocations.
inline void forbid_during_capture() {
  Lock lock;
  for (const auto& capture : open_captures) {
    bool is_own = capture->thread == std::this_thread::get_id();
    if (capture->mode == Capture::Mode::kGlobal || (capture->mode == Capture::Mode::kThreadLocal && is_own))
      capture->invalidate(kCaptureUnsupported);
  }
}

// torch._C._CUDAGraph
class Graph {
 public:
  void capture_begin(Capture::Mode mode) {
    TORCH_CHECK(!jobs_, "This CUDAGraph instance already owns a captured graph. To capture a new graph, ",
                "create a new instance.");
    origin_ = &current_stream();
    TORCH_CHECK(origin_->id != 0, "CUDA graphs must be captured on a non-default stream. (However, after ",
                "capture, it's ok to replay them on the default stream.)");
    use_context(origin_->device);
    Lock lock;
    if (origin_->capture) fail(kCaptureUnsupported);
    origin_->capture = std::make_shared<Capture>(mode);
    origin_->capture->streams[origin_];
    open_captures.insert(origin_->capture);
  }

  void capture_end() {
    TORCH_CHECK(&current_stream() == origin_ && origin_->is_capturing(),
                "Capture must end on the same stream it began on.");
    Lock lock;
    auto capture = origin_->capture;
    open_captures.erase(capture);
    auto streams = std::exchange(capture->streams, {});
    auto jobs = std::exchange(capture->jobs, {});
    bool is_joined = true;
    for (auto& [stream, known] : streams) {
      stream->capture = nullptr;
      is_joined &= streams[origin_][stream] == known[stream];
    }
    if (capture->is_invalid) fail(kCaptureInvalidated);
    if (!is_joined) fail(kCaptureUnjoined);
    jobs_ = std::make_shared<std::vector<Job>>(std::move(jobs));
  }

  void replay() {
    TORCH_CHECK(jobs_, "Called CUDAGraph::replay without a preceding successful capture.");
    current_stream(origin_->device).launch([jobs = jobs_](Stream& stream) {
      for (auto& job : *jobs) job(stream);
    });
  }

  void reset() { jobs_ = nullptr; }

 private:
  Stream* origin_ = nullptr;
  std::shared_ptr<std::vector<Job>> jobs_;
};

}  // namespace sim
