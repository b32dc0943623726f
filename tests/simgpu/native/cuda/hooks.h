// The two interfaces through which torch's device-independent code reaches CUDA.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"
#include "memory.h"
#include "synchronization.h"

namespace sim {

// A c10::Event's handle points to its latest mark. Another thread may be recording a new one.
inline MarkPtr mark_of(void* event) {
  Lock lock;
  return *static_cast<MarkPtr*>(event);
}

struct GuardImpl final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void setDevice(Device device) const override { set_device(device.index()); }

  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) restore_device(device.index());
  }

  void synchronizeDevice(c10::DeviceIndex device) const override { synchronize_device(device); }

  c10::Stream getStream(Device device) const override { return current_stream(device.index()); }
  c10::Stream getDefaultStream(Device device) const override {
    return stream_of(checked_device(device.index()), 0);
  }
  c10::Stream getNewStream(Device device, int priority) const override {
    return stream_from_pool(device.index(), priority < 0);
  }
  c10::Stream getStreamFromGlobalPool(Device device, bool is_high_priority) const override {
    return stream_from_pool(device.index(), is_high_priority);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    auto before = getStream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return before;
  }

  bool queryStream(const c10::Stream& stream) const override { return query(stream_of(stream)); }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream_of(stream)); }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return stream_of(stream).is_capturing();
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "Event device ", int(device),
                " does not match recording stream's device ", int(stream.device_index()), ".");
    auto mark = stream_of(stream).record();
    Lock lock;
    if (!*event) *event = new MarkPtr;
    static_cast<MarkPtr*>(*event)->swap(mark);
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event) stream_of(stream).wait(mark_of(event));
  }

  bool queryEvent(void* event) const override { return !event || query(mark_of(event)); }

  void synchronizeEvent(void* event) const override {
    if (event) synchronize(mark_of(event));
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return float(1000 * (mark_of(end)->time - mark_of(start)->time));
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<MarkPtr*>(event);
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, GuardImpl);

}  // namespace sim

namespace at {

// torch looks this class up by its name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) { c10::SetAllocator(kCUDA, &sim::device_memory); }

  void init() const override { TORCH_CHECK(sim::device_count(), "No CUDA GPUs are available"); }
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return sim::device_count(); }
  bool isAvailable() const override { return hasCUDA(); }
  DeviceIndex deviceCount() const override { return sim::device_count(); }
  int getNumGPUs() const override { return sim::device_count(); }
  DeviceIndex getCurrentDevice() const override { return sim::current_device; }
  DeviceIndex current_device() const override { return sim::current_device; }
  bool hasPrimaryContext(DeviceIndex device) const override { return sim::has_context[device]; }
  void deviceSynchronize(DeviceIndex device) const override { sim::synchronize_device(device); }
  std::string showConfig() const override { return "  - Simulated CUDA\n"; }

  bool isPinnedPtr(const void* address) const override { return sim::pinned_memory.holds(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &sim::pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &sim::device_memory; }

  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return sim::default_generator(device);
  }
  Generator getNewGenerator(DeviceIndex device) const override {
    return make_generator<sim::Generator>(device);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
