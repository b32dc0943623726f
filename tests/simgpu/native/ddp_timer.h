// The timer that DDP's reducer needs for each kind of device. As torch's does, it waits for its events when
// DDP gathers statistics, which is in each of the first ten steps and then in one of a hundred.
#pragma once

#include <c10/core/Event.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "cuda/synchronization.h"

namespace c10d {

class SimulatedTimer final : public Timer {
 public:
  explicit SimulatedTimer(c10::Device device) : device_(device.index()) {}

  void record(Event event) override {
    Timer::record(event);
    marks_[event] = sim::current_stream(device_).record();
  }

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    if (!marks_.contains(start) || !marks_.contains(end)) return {};
    c10::DeviceGuard guard(c10::Device(c10::kCUDA, device_));
    sim::synchronize(marks_[start]);
    sim::synchronize(marks_[end]);
    int64_t nanoseconds = 1e9 * (marks_[end]->time - marks_[start]->time);
    return nanoseconds < 0 ? std::nullopt : std::optional(nanoseconds);
  }

 private:
  int device_;
  std::map<Event, sim::MarkPtr> marks_;
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, SimulatedTimer)

}  // namespace c10d
