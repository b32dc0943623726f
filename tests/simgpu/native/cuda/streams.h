// Streams and events. A stream is a thread with a queue, so the host runs ahead of it, and blocks only where
// CUDA would: in a synchronization, or when the queue is full.
#pragma once

#include <c10/core/Stream.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <thread>

#include "devices.h"

namespace sim {

// CUDA does not document how many launches may be pending. About a thousand is what users measure.
constexpr size_t kLaunchQueue = 1024;
// As in c10::cuda::getStreamFromPool, which hands out this many streams of each priority in turn.
constexpr int kPoolSize = 32;
// A stream keeps its own clock, so that kernels take their nominal time even where the stream's thread has
// to wait for a core. The clock falls at most this far behind, so a longer stall still shows.
constexpr double kMaxLagS = 0.05;

struct Stream;
using Job = std::function<void(Stream&)>;

// For each stream of a capture, how many of its jobs come before some point.
using Dependencies = std::map<const Stream*, int>;

// A stream capture. Jobs are kept in the order of their launch, which respects all their dependencies.
struct Capture {
  enum class Mode { kGlobal, kThreadLocal, kRelaxed } mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Job> jobs;
  std::map<Stream*, Dependencies> streams;
  bool is_invalid = false;

  [[noreturn]] void invalidate(CudaError error) {
    is_invalid = true;
    fail(error);
  }
};

// One recording of an event.
struct Mark {
  std::atomic<bool> is_done = false;
  double time = 0;
  // Set if it was recorded in a capture, where it only stands for dependencies.
  std::shared_ptr<Capture> capture;
  Dependencies dependencies;
};
using MarkPtr = std::shared_ptr<Mark>;

// Notified when a mark is done, or a full queue has room.
inline auto& progress = *new std::condition_variable;

inline void sleep_for(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

inline void await(const MarkPtr& mark) {
  Lock lock;
  progress.wait(lock, [&] { return mark->is_done.load(); });
}

struct Stream {
  const int device;
  const c10::StreamId id;
  // When the last job ended. Only the stream's thread uses it.
  double clock = 0;
  std::shared_ptr<Capture> capture;

  Stream(int device, c10::StreamId id) : device(device), id(id) {}

  operator c10::Stream() const {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, device), id);
  }

  bool is_capturing() const {
    Lock lock;
    return capture != nullptr;
  }

  // Whether a job that was launched now would start at once.
  bool is_idle() const {
    Lock lock;
    return queue_.empty() && !capture;
  }

  void launch(Job job) {
    use_context(device);
    Lock lock;
    if (capture) {
      if (capture->is_invalid) fail(kCaptureInvalidated);
      capture->jobs.push_back(std::move(job));
      capture->streams[this][this]++;
      return;
    }
    enqueue(lock, std::move(job), nullptr);
  }

  // cudaEventRecord
  MarkPtr record() {
    use_context(device);
    auto mark = std::make_shared<Mark>();
    Lock lock;
    if (capture) {
      mark->capture = capture;
      mark->dependencies = capture->streams[this];
    } else if (queue_.empty()) {
      finish(*mark, now());
    } else {
      enqueue(lock, [](Stream&) {}, mark);
    }
    return mark;
  }

  // cudaStreamWaitEvent
  void wait(const MarkPtr& mark) {
    use_context(device);
    if (Lock lock; mark->capture) return join(*mark);
    if (Lock lock; capture) capture->invalidate(kCaptureIsolation);
    if (mark->is_done && is_idle()) return;
    launch([mark](Stream& stream) {
      await(mark);
      stream.clock = std::max(stream.clock, mark->time);
    });
  }

 private:
  struct Launch {
    Job job;
    double time;
    // Done when the job is.
    MarkPtr mark;
  };
  // The job that runs is still its first.
  std::deque<Launch> queue_;
  std::condition_variable launched_;
  bool has_thread_ = false;

  void enqueue(Lock& lock, Job job, MarkPtr mark) {
    progress.wait(lock, [&] { return queue_.size() < kLaunchQueue; });
    queue_.push_back({std::move(job), now(), std::move(mark)});
    if (!std::exchange(has_thread_, true)) std::thread(&Stream::serve, this).detach();
    launched_.notify_one();
  }

  static void finish(Mark& mark, double time) {
    mark.time = time;
    mark.is_done = true;
    progress.notify_all();
  }

  // A stream that waits for a captured event becomes part of the capture.
  void join(const Mark& mark) {
    bool has_ended = mark.capture->streams.empty();
    if (has_ended) fail(kCapturedEvent);
    if (id == 0) mark.capture->invalidate(kCaptureImplicit);
    capture = mark.capture;
    auto& known = capture->streams[this];
    for (auto [stream, jobs] : mark.dependencies) known[stream] = std::max(known[stream], jobs);
  }

  void serve() {
    for (Lock lock;;) {
      launched_.wait(lock, [&] { return !queue_.empty(); });
      Job job = std::move(queue_.front().job);
      clock = std::max({clock, queue_.front().time, now() - kMaxLagS});
      lock.unlock();
      std::exchange(job, nullptr)(*this);
      lock.lock();
      if (queue_.front().mark) finish(*queue_.front().mark, clock);
      if (queue_.size() == kLaunchQueue) progress.notify_all();
      queue_.pop_front();
    }
  }
};

inline auto& all_streams = *new std::map<std::pair<int, c10::StreamId>, Stream>;
inline thread_local c10::StreamId current_stream_ids[kMaxGpus];

inline Stream& stream_of(int device, c10::StreamId id) {
  Lock lock;
  return all_streams.try_emplace({device, id}, device, id).first->second;
}

inline Stream& stream_of(const c10::Stream& stream) { return stream_of(stream.device_index(), stream.id()); }

inline Stream& current_stream(int device = -1) {
  device = checked_device(device);
  return stream_of(device, current_stream_ids[device]);
}

// A device's streams other than the default one.
inline std::vector<Stream*> side_streams(int device) {
  Lock lock;
  std::vector<Stream*> found;
  for (auto& [key, stream] : all_streams)
    if (stream.device == device && stream.id != 0) found.push_back(&stream);
  return found;
}

inline Stream& stream_from_pool(int device, bool is_high_priority) {
  static std::atomic<int> handed_out[kMaxGpus][2];
  use_context(device = checked_device(device));
  return stream_of(device,
                   1 + kPoolSize * is_high_priority + handed_out[device][is_high_priority]++ % kPoolSize);
}

// While it lives, NVML counts the device as busy.
struct RunningKernel {
  Usage& of_device;

  explicit RunningKernel(int device) : of_device(usage(device)) { count(1); }
  ~RunningKernel() { count(-1); }

  void count(int change) {
    Lock lock;
    of_device.count_kernels(change);
  }
};

// torch.cuda._sleep. The simulated clock runs at 1 GHz.
inline void launch_sleep(int64_t cycles) {
  auto& stream = current_stream();
  double seconds = cycles / 1e9 * setting("SIM_SLOWDOWN", 1, visible_gpus()[stream.device]);
  stream.launch([seconds](Stream& stream) {
    RunningKernel running(stream.device);
    stream.clock += seconds;
    sleep_for(stream.clock - now());
  });
}

}  // namespace sim
