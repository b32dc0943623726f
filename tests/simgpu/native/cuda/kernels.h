// Runs CPU code on host views as a stream's kernel.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "streams.h"

namespace sim {

// While it lives, operators go straight to their CPU kernels, whatever modes the calling thread is in.
struct OnlyCpuKernels : c10::impl::ForceDispatchKeyGuard {
  OnlyCpuKernels()
      : ForceDispatchKeyGuard(
            c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

// A process may exit with kernels pending. None may run while torch's static objects are destroyed.
class ExitGate {
 public:
  ExitGate() {
    [[maybe_unused]] static int registered = std::atexit([] {
      is_exiting_ = true;
      while (inside_ && !is_forked) sleep_for(0.001);
    });
    inside_++;
    if (!is_exiting_) return;
    inside_--;
    for (;;) pause();
  }
  ~ExitGate() { inside_--; }

 private:
  static inline std::atomic<int> inside_;
  static inline std::atomic<bool> is_exiting_;
};

inline double thread_cpu_seconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

// On a stream's thread. The kernel lasts as long as it uses the CPU, and its error shows at a later call.
inline void run_kernel(Stream& stream, const std::function<void()>& kernel) {
  ExitGate gate;
  OnlyCpuKernels only_cpu;
  RunningKernel running(stream.device);
  double start = thread_cpu_seconds();
  try {
    kernel();
  } catch (const c10::Error& error) {
    if (!has_asserted.exchange(true))
      fprintf(stderr, "Assertion failed: %s\n", error.what_without_backtrace());
  }
  stream.clock += thread_cpu_seconds() - start;
}

// On an idle stream the calling thread runs the kernel itself, which saves two thread switches.
inline void launch_kernel(Stream& stream, std::function<void()> kernel) {
  if (!stream.is_idle()) return stream.launch([kernel](Stream& stream) { run_kernel(stream, kernel); });
  use_context(stream.device);
  OnlyCpuKernels only_cpu;
  RunningKernel running(stream.device);
  kernel();
}

}  // namespace sim
