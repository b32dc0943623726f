// Which physical GPUs a process sees, and in which order.
#pragma once

#include <numeric>

#include "../machine.h"

namespace sim {

// The one of `gpus` that an index, or a UUID or its unique beginning, names. Otherwise -1.
inline int named_gpu(const std::string& name, const std::vector<int>& gpus) {
  if (!name.starts_with("GPU-") && !name.starts_with("MIG-")) {
    char* end;
    size_t index = strtoul(name.c_str(), &end, 10);
    return end != name.c_str() && index < gpus.size() ? gpus[index] : -1;
  }
  std::vector<int> matches;
  for (int gpu : gpus) {
    auto whole = is_amd() ? "GPU-" + amd_unique_id(gpu) : gpu_uuid(gpu);
    if (whole.starts_with(name) || (is_mig() && mig_uuid(gpu).starts_with(name))) matches.push_back(gpu);
  }
  return matches.size() == 1 ? matches[0] : -1;
}

// The list ends at the first name that is not valid. One that is repeated hides all GPUs.
inline std::vector<int> select_gpus(const char* variable, const std::vector<int>& gpus) {
  if (!getenv(variable)) return gpus;
  std::vector<int> selected;
  for (const auto& name : split(getenv(variable))) {
    int gpu = named_gpu(name, gpus);
    if (gpu < 0) break;
    if (std::ranges::count(selected, gpu)) return {};
    selected.push_back(gpu);
  }
  return selected;
}

inline std::vector<int> read_visible_gpus() {
  std::vector<int> gpus(gpu_count());
  std::iota(gpus.begin(), gpus.end(), 0);
  if (!is_amd()) return select_gpus("CUDA_VISIBLE_DEVICES", gpus);
  // HIP counts within what ROCr shows it.
  auto variable = getenv("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES";
  return select_gpus(variable, select_gpus("ROCR_VISIBLE_DEVICES", gpus));
}

// The physical GPU behind each device index. The driver reads its variables once, at the first call.
inline const std::vector<int>& visible_gpus() {
  static auto& gpus = *new std::vector(read_visible_gpus());
  return gpus;
}

}  // namespace sim
