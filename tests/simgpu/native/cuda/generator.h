// A device's random number generator. As with CUDA's Philox, its state is a seed and an offset, which the
// host advances at each launch, so the numbers do not depend on when a kernel runs.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/util/hash.h>

#include "devices.h"

namespace sim {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(int device)
      : GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // A CPU generator for one kernel. Philox gives four numbers at a time, so offsets are multiples of four.
  at::Generator for_kernel() {
    std::lock_guard lock(mutex_);
    state_.offset += 4;
    return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(state_.seed) + state_.offset));
  }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "RNG state is wrong size");
    memcpy(&state_, state.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto state = at::detail::empty_cpu({sizeof state_}, at::kByte);
    memcpy(state.data_ptr(), &state_, sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  struct {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;

  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }
};

inline const at::Generator& default_generator(int device) {
  static auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int each = 0; each < device_count(); each++)
      all->emplace_back(at::make_generator<Generator>(each)).seed();
    return all;
  }();
  return generators[checked_device(device)];
}

}  // namespace sim
