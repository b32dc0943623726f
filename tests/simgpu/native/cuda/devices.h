// Each thread's current device, the process's contexts, and CUDA's errors.
#pragma once

#include <c10/util/Exception.h>
#include <pthread.h>

#include <mutex>

#include "visibility.h"

namespace sim {

// One lock guards all of the simulator's state. That state is never destroyed, as threads outlive `main`.
inline std::mutex& state_mutex = *new std::mutex;
struct Lock : std::unique_lock<std::mutex> {
  Lock() : unique_lock(state_mutex) {}
};

struct CudaError {
  int code;
  const char* text;
};
constexpr CudaError kNotInitialized{3, "initialization error"};
constexpr CudaError kInvalidDevice{101, "invalid device ordinal"};
constexpr CudaError kDeviceAssert{710, "device-side assert triggered"};
constexpr CudaError kCaptureUnsupported{900, "operation not permitted when stream is capturing"};
constexpr CudaError kCaptureInvalidated{901, "operation failed due to a previous error during capture"};
constexpr CudaError kCaptureUnjoined{904, "capturing stream has unjoined work"};
constexpr CudaError kCaptureIsolation{905, "dependency created on uncaptured work in another stream"};
constexpr CudaError kCaptureImplicit{
    906, "operation would make the legacy stream depend on a capturing blocking stream"};
constexpr CudaError kCapturedEvent{907,
                                   "operation not permitted on an event last recorded in a capturing stream"};

[[noreturn]] inline void fail(CudaError error) {
  auto message = c10::str(is_amd() ? "HIP" : "CUDA", " error: ", error.text);
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, error.code, message);
}

// About what a context takes of an H100's memory.
inline int64_t context_bytes() { return setting("SIM_CONTEXT_MIB", 500) * kMiB; }

inline std::atomic<bool> has_context[kMaxGpus];
// A child that was forked after the first context was made, such as a DataLoader's worker, cannot use CUDA.
inline bool is_forked = false;
// A kernel has failed. Every later call fails as well.
inline std::atomic<bool> has_asserted;

inline Usage& usage(int device) {
  static Process& process = []() -> Process& {
    auto in_child = [] { is_forked = true, state_mutex.unlock(); };
    pthread_atfork([] { state_mutex.lock(); }, [] { state_mutex.unlock(); }, in_child);
    return add_this_process();
  }();
  return process.gpus[visible_gpus()[device]];
}

// torch's current device differs from the runtime's after a guard has returned to a device that has no
// context. torch then leaves the runtime where it is, because cudaSetDevice would make one.
inline thread_local int current_device = 0, runtime_device = 0;

inline int device_count() { return visible_gpus().size(); }

// -1 stands for the current device.
inline int checked_device(int device) {
  if (device < 0) device = current_device;
  if (device >= device_count()) fail(kInvalidDevice);
  return device;
}

// What every call of the runtime does first.
inline void use_context(int device) {
  if (is_forked) fail(kNotInitialized);
  if (has_asserted) fail(kDeviceAssert);
  if (!has_context[checked_device(device)].exchange(true)) usage(device).bytes += context_bytes();
}

inline void set_device(int device) {
  device = checked_device(device);
  if (device != runtime_device) use_context(device);
  current_device = runtime_device = device;
}

inline void restore_device(int device) {
  current_device = device;
  if (has_context[device]) runtime_device = device;
}

}  // namespace sim
