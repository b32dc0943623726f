// The calls with which the host asks about a device, or waits for it.
#pragma once

#include "graphs.h"

namespace sim {

inline std::atomic<int64_t> main_thread_synchronizations;

// torch.cuda.set_sync_debug_mode
enum SyncDebugMode { kAllowSync, kWarnOnSync, kRaiseOnSync };
inline std::atomic<int> sync_debug_mode = kAllowSync;

inline void wait_on_host(const MarkPtr& mark) {
  if (gettid() == getpid()) main_thread_synchronizations++;
  await(mark);
  if (has_asserted) fail(kDeviceAssert);
}

// torch sets no device for these calls, so they make a context on the calling thread's current one.
inline void check_event_call(const MarkPtr& mark) {
  use_context(runtime_device);
  if (Lock lock; mark->capture) mark->capture->invalidate(kCapturedEvent);
  forbid_during_capture();
}

inline bool query(const MarkPtr& mark) {
  check_event_call(mark);
  return mark->is_done;
}

inline void synchronize(const MarkPtr& mark) {
  check_event_call(mark);
  wait_on_host(mark);
}

inline void check_stream_call(Stream& stream) {
  use_context(stream.device);
  if (Lock lock; stream.capture) stream.capture->invalidate(kCaptureUnsupported);
  forbid_during_capture();
}

inline bool query(Stream& stream) {
  check_stream_call(stream);
  return stream.is_idle();
}

// cudaStreamSynchronize
inline void drain(Stream& stream) {
  check_stream_call(stream);
  wait_on_host(stream.record());
}

// torch's wrapper of it, which is the only place where the debug mode is checked.
inline void synchronize(Stream& stream) {
  TORCH_CHECK(sync_debug_mode != kRaiseOnSync, "called a synchronizing CUDA operation");
  if (sync_debug_mode == kWarnOnSync) TORCH_WARN("called a synchronizing CUDA operation");
  drain(stream);
}

inline void synchronize_device(int device) {
  device = checked_device(device);
  std::vector<MarkPtr> marks;
  for (auto* stream : side_streams(device)) {
    check_stream_call(*stream);
    marks.push_back(stream->record());
  }
  drain(stream_of(device, 0));
  for (const auto& mark : marks) await(mark);
}

}  // namespace sim
