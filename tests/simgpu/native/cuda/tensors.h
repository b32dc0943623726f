// Making, resizing and copying CUDA tensors.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include "kernels.h"
#include "memory.h"
#include "synchronization.h"

namespace sim {

constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA), kCpuKeys(c10::DispatchKey::CPU);

inline c10::Device cuda_device(int index) { return c10::Device(c10::kCUDA, checked_device(index)); }

inline at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<c10::Device> device, std::optional<bool>,
                        std::optional<at::MemoryFormat> format) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::DeviceGuard guard(cuda_device(device ? device->index() : -1));
  return at::detail::empty_generic(size, &device_memory, kCudaKeys, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<c10::Device> device, std::optional<bool>) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::DeviceGuard guard(cuda_device(device ? device->index() : -1));
  return at::detail::empty_strided_generic(size, stride, &device_memory, kCudaKeys,
                                           c10::dtype_or_default(dtype));
}

// FSDP frees and restores its parameters with this.
inline void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  size_t kept = std::min(size, storage.nbytes());
  Bytes from = kept ? Block::of(storage)->bytes : nullptr;
  storage.set_data_ptr_noswap(device_memory.allocate(size));
  storage.set_nbytes(size);
  if (kept)
    launch_kernel(current_stream(),
                  [=, to = Block::of(storage)->bytes] { memcpy(to.get(), from.get(), kept); });
}

inline const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef size,
                                std::optional<at::MemoryFormat> format) {
  size_t needed =
      at::detail::computeStorageNbytesContiguous(size, tensor.itemsize(), tensor.storage_offset());
  if (tensor.sizes() != size && needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return at::native::resize_(tensor, size, format);
}

// The copy runs on the source's stream, and the destination's stream is ordered before and after it.
inline void copy_on_devices(const at::Tensor& to, const at::Tensor& from) {
  auto &source = current_stream(from.get_device()), &destination = current_stream(to.get_device());
  if (&source != &destination) source.wait(destination.record());
  launch_kernel(source, [to = host_view(to), from = host_view(from)] { to.copy_(from); });
  if (&source != &destination) destination.wait(source.record());
}

// Pageable memory is staged: it is read before the call returns, and written only by a call that waits.
inline void copy_with_host(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  auto& stream = current_stream((to.is_cuda() ? to : from).get_device());
  auto is_pageable = [](const at::Tensor& tensor) { return !Block::of(tensor.storage()); };
  OnlyCpuKernels only_cpu;
  auto source = is_pageable(from) ? from.clone() : host_view(from);
  auto destination = is_pageable(to) ? at::empty_like(to) : host_view(to);
  launch_kernel(stream, [=] { destination.copy_(source); });
  if (!non_blocking)
    synchronize(stream);
  else if (is_pageable(to))
    drain(stream);
  if (is_pageable(to)) to.copy_(destination);
}

inline at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  TORCH_CHECK(at::is_expandable_to(from.sizes(), to.sizes()), "The size of tensor a ", to.sizes(),
              " must match the size of tensor b ", from.sizes());
  if (to.numel() == 0 || to.is_meta()) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.is_cuda() && from.is_cuda())
    copy_on_devices(to, from);
  else
    copy_with_host(to, from, non_blocking);
  return to;
}

}  // namespace sim
