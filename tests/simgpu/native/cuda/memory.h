// Device memory and pinned memory. Both are the host's, and cost it nothing until they are written.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>

#include "graphs.h"
#include "segments.h"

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

// torch's caching allocator, with one set of pools for all streams and graphs.
class DeviceMemory final : public c10::DeviceAllocator {
 public:
  // Each is told of an error before it is raised: the device, and the bytes asked for, allowed and free.
  std::vector<std::function<void(int64_t, int64_t, int64_t, int64_t)>> observers;

  c10::DataPtr allocate(size_t requested) override {
    int device = checked_device(-1);
    if (requested == 0) return {nullptr, c10::Device(c10::kCUDA, device)};
    use_context(device);
    int64_t size = round_up(requested, Pools::kBlockBytes);
    auto give_back = is_expandable() ? take_pages(device, size) : take_block(device, size);
    if (!give_back) run_out(device, Pools::segment_for(size));
    return Block{allocate_bytes(requested), give_back}.into_data_ptr(c10::Device(c10::kCUDA, device));
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  void emptyCache(c10::MempoolId_t = {0, 0}) override {
    Lock lock;
    for (int device = 0; device < kMaxGpus; device++) release(device);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    device = checked_device(device);
    Lock lock;
    auto stats = stats_[device];
    stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    auto& pools = pools_[device];
    stats.inactive_split_bytes[0].current =
        pools.small.inactive_split_bytes() + pools.large.inactive_split_bytes();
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
  Pools pools_[kMaxGpus];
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

  static bool is_expandable() {
    static bool is_set = std::ranges::any_of(
        std::array{"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"},
        [](auto* name) { return getenv(name) && strstr(getenv(name), "expandable_segments:True"); });
    return is_set;
  }

  // Asks the driver for more. This and `release` are called with the lock held.
  bool reserve(int device, int64_t size) {
    auto& reserved = stats_[device].reserved_bytes[0];
    if (size > free_bytes(device) || reserved.current + size > allowed_bytes(device)) return false;
    reserved.increase(size);
    usage(device).bytes += size;
    return true;
  }

  void release(int device) {
    auto &allocated = stats_[device].allocated_bytes[0], &reserved = stats_[device].reserved_bytes[0];
    if (!reserved.current) return;
    int64_t spare = is_expandable() ? reserved.current - round_up(allocated.current, Pools::kPageBytes)
                                    : pools_[device].small.release() + pools_[device].large.release();
    reserved.decrease(spare);
    usage(device).bytes -= spare;
  }

  // These two return what frees the memory again, or nothing if there is no room.
  std::function<void()> take_block(int device, int64_t size) {
    Lock lock;
    auto& pool = pools_[device].of(size);
    auto address = pool.take(size);
    if (!address) {
      int64_t segment = Pools::segment_for(size);
      if (!reserve(device, segment)) {
        release(device);
        if (!reserve(device, segment)) return nullptr;
      }
      pool.add_segment(segment);
      address = pool.take(size);
    }
    auto& allocated = stats_[device].allocated_bytes[0];
    allocated.increase(pool.size_at(*address));
    return [&pool, &allocated, address] {
      Lock lock;
      allocated.decrease(pool.size_at(*address));
      pool.give_back(*address);
    };
  }

  std::function<void()> take_pages(int device, int64_t size) {
    Lock lock;
    auto &allocated = stats_[device].allocated_bytes[0], &reserved = stats_[device].reserved_bytes[0];
    int64_t more = round_up(allocated.current + size, Pools::kPageBytes) - reserved.current;
    if (more > 0 && !reserve(device, more)) return nullptr;
    allocated.increase(size);
    return [&allocated, size] {
      Lock lock;
      allocated.decrease(size);
    };
  }

  // torch has this from NVML.
  static std::string list_processes(int device) {
    std::string text;
    for (auto [pid, bytes] : is_amd() ? Holders() : holders(visible_gpus()[device]))
      text += (pid == getpid() ? "Including non-PyTorch memory, this process" : format("Process %d", pid)) +
              " has " + c10::CachingAllocator::format_size(bytes) + " memory in use. ";
    return text;
  }

  void run_out(int device, int64_t size) {
    using c10::CachingAllocator::format_size;
    auto& stats = stats_[device];
    Lock lock;
    stats.num_ooms++;
    int64_t allocated = stats.allocated_bytes[0].current, reserved = stats.reserved_bytes[0].current;
    int64_t free = free_bytes(device);
    auto processes = list_processes(device);
    lock.unlock();
    for (auto& observer : observers) observer(device, size, allowed_bytes(device), free);
    auto limit = fractions_[device] < 1 ? format_size(allowed_bytes(device)) + " allowed; " : "";
    TORCH_CHECK_WITH(
        OutOfMemoryError, false, is_amd() ? "HIP" : "CUDA", " out of memory. Tried to allocate ",
        format_size(size), ". GPU ", device, " has a total capacity of ",
        format_size(total_bytes(visible_gpus()[device])), " of which ", format_size(free), " is free. ",
        processes, limit, "Of the allocated memory ", format_size(allocated),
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
