// Device memory and pinned memory. Both are the host's, and cost it nothing until they are written.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>

#include "graphs.h"

namespace sim {

// Zeroed memory. The jobs that use it share it with its tensor, so no stream order can free it too early.
using Bytes = std::shared_ptr<char>;

inline Bytes allocate_bytes(size_t size) {
  constexpr size_t kAlignment = 64;
  if (size < kMiB) {
    void* small = aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
    return Bytes(static_cast<char*>(memset(small, 0, size)), free);
  }
  void* large =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(large != MAP_FAILED, "The host cannot map ", size, " bytes for a simulated GPU.");
  return Bytes(static_cast<char*>(large), [size](char* start) { munmap(start, size); });
}

// What a storage owns.
struct Block {
  Bytes bytes;
  std::function<void()> on_free = [] {};

  static void destroy(void* block) {
    static_cast<Block*>(block)->on_free();
    delete static_cast<Block*>(block);
  }

  c10::DataPtr into_data_ptr(c10::Device device) && {
    return {bytes.get(), new Block(*this), destroy, device};
  }

  static Block* of(const c10::Storage& storage) { return storage.data_ptr().cast_context<Block>(destroy); }
};

// A tensor in device memory or in pinned memory, as a CPU tensor. That holds no Python object, so a stream
// never needs the GIL.
inline at::Tensor host_view(const at::Tensor& tensor) {
  const auto& storage = tensor.storage();
  auto* block = Block::of(storage);
  auto data = Block{block ? block->bytes : nullptr}.into_data_ptr(c10::kCPU);
  c10::Storage shared(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data));
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(shared), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

inline int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// torch's caching allocator, without its fragmentation: it keeps what it has reserved until `empty_cache`.
class DeviceMemory final : public c10::DeviceAllocator {
 public:
  // The allocator's smallest block, and the unit of its segments.
  static constexpr int64_t kBlockBytes = 512, kSegmentBytes = 2 * kMiB;

  c10::DataPtr allocate(size_t requested) override {
    int device = checked_device(-1);
    if (requested == 0) return {nullptr, c10::Device(c10::kCUDA, device)};
    use_context(device);
    int64_t size = round_up(requested, kBlockBytes);
    take(device, size);
    auto give_back = [this, device, size] {
      Lock lock;
      stats_[device].allocated_bytes[0].decrease(size);
    };
    return Block{allocate_bytes(requested), give_back}.into_data_ptr(c10::Device(c10::kCUDA, device));
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  void emptyCache(c10::MempoolId_t = {0, 0}) override {
    Lock lock;
    for (int device = 0; device < kMaxGpus; device++) {
      auto& stats = stats_[device];
      int64_t spare =
          stats.reserved_bytes[0].current - round_up(stats.allocated_bytes[0].current, kSegmentBytes);
      if (spare <= 0) continue;
      stats.reserved_bytes[0].decrease(spare);
      usage(device).bytes -= spare;
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    device = checked_device(device);
    Lock lock;
    auto stats = stats_[device];
    stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    reset(device, &c10::CachingAllocator::Stat::reset_accumulated);
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    reset(device, &c10::CachingAllocator::Stat::reset_peak);
  }

  // The free bytes and all bytes.
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    use_context(device = checked_device(device));
    return {free_bytes(device), total_bytes(visible_gpus()[device])};
  }

  // torch.cuda.set_per_process_memory_fraction
  double& fraction(int device) { return fractions_[checked_device(device)]; }

 private:
  c10::CachingDeviceAllocator::DeviceStats stats_[kMaxGpus];
  std::vector<double> fractions_ = std::vector(kMaxGpus, 1.0);

  int64_t allowed_bytes(int device) const { return fractions_[device] * total_bytes(visible_gpus()[device]); }

  static int64_t free_bytes(int device) {
    int gpu = visible_gpus()[device];
    return std::max<int64_t>(0, total_bytes(gpu) - totals(gpu).bytes);
  }

  void reset(int device, void (c10::CachingAllocator::Stat::*how)()) {
    auto& stats = stats_[checked_device(device)];
    Lock lock;
    (stats.allocated_bytes[0].*how)();
    (stats.reserved_bytes[0].*how)();
  }

  void take(int device, int64_t size) {
    auto& in_use = usage(device).bytes;
    Lock lock;
    auto &allocated = stats_[device].allocated_bytes[0], &reserved = stats_[device].reserved_bytes[0];
    if (int64_t more = round_up(allocated.current + size, kSegmentBytes) - reserved.current; more > 0) {
      if (more > free_bytes(device) || reserved.current + more > allowed_bytes(device))
        run_out(device, round_up(size, kSegmentBytes));
      reserved.increase(more);
      in_use += more;
    }
    allocated.increase(size);
  }

  void run_out(int device, int64_t size) {
    using c10::CachingAllocator::format_size;
    auto& stats = stats_[device];
    stats.num_ooms++;
    int64_t allocated = stats.allocated_bytes[0].current, reserved = stats.reserved_bytes[0].current;
    auto limit = fractions_[device] < 1 ? format_size(allowed_bytes(device)) + " allowed; " : "";
    TORCH_CHECK_WITH(
        OutOfMemoryError, false, is_amd() ? "HIP" : "CUDA", " out of memory. Tried to allocate ",
        format_size(size), ". GPU ", device, " has a total capacity of ",
        format_size(total_bytes(visible_gpus()[device])), " of which ", format_size(free_bytes(device)),
        " is free. Including non-PyTorch memory, this process has ", format_size(usage(device).bytes),
        " memory in use. ", limit, "Of the allocated memory ", format_size(allocated),
        " is allocated by PyTorch, and ", format_size(reserved - allocated),
        " is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting ",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  See documentation for ",
        "Memory Management  (https://pytorch.org/docs/stable/notes/cuda.html#environment-variables)");
  }
};
inline auto& device_memory = *new DeviceMemory;

class PinnedMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    // torch allocates in a context that exists, and makes one only if there is none.
    if (std::ranges::none_of(has_context, [](auto& has) { return has.load(); })) use_context(current_device);
    if (!current_stream().is_capturing()) forbid_during_capture();
    auto bytes = allocate_bytes(size);
    auto forget = [this, start = bytes.get()] {
      Lock lock;
      ends_.erase(start);
    };
    Lock lock;
    ends_[bytes.get()] = bytes.get() + size;
    return Block{bytes, forget}.into_data_ptr(c10::kCPU);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }

  bool holds(const void* address) const {
    Lock lock;
    auto next = ends_.upper_bound(address);
    return next != ends_.begin() && address < std::prev(next)->second;
  }

 private:
  std::map<const void*, const void*> ends_;
};
inline auto& pinned_memory = *new PinnedMemory;

}  // namespace sim
