// The simulated node: its settings, its physical GPUs, and what all processes on it do with them.
// Settings are read at each use, so a process that was forked before its first CUDA call may change them.
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace sim {

constexpr int kMaxGpus = 16;
constexpr int64_t kMiB = 1 << 20, kGiB = 1 << 30;

// Seconds on a clock that all processes share.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <typename... Values>
std::string format(const char* pattern, Values... values) {
  char text[256];
  snprintf(text, sizeof text, pattern, values...);
  return text;
}

inline std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream rest(list);
  for (std::string item; std::getline(rest, item, ',');) items.push_back(item);
  return items;
}

// A variable holds one number, or one for each physical GPU. The last one stands for the GPUs after it.
inline double setting(const char* name, double otherwise, size_t gpu = 0) {
  auto values = split(getenv(name) ? getenv(name) : "");
  return values.empty() ? otherwise : atof(values[std::min(gpu, values.size() - 1)].c_str());
}

inline int gpu_count() { return std::min<int>(setting("SIM_GPUS", 0), kMaxGpus); }
inline bool is_amd() { return setting("SIM_AMD", 0); }
inline bool is_mig() { return setting("SIM_MIG", 0); }
inline int node() { return setting("SIM_NODE", setting("SLURM_NODEID", 0)); }
inline const char* gpu_name() { return is_amd() ? "Simulated MI300X" : "Simulated H100"; }
inline int64_t total_bytes(int gpu) { return setting("SIM_MEMORY_GIB", 80, gpu) * kGiB; }
inline int pci_bus(int gpu) { return 0x10 * (gpu + 1) % 0xff; }

inline std::string uuid(int number) { return format("%08x-%04x-0000-0000-000000000000", number, node()); }
inline std::string gpu_uuid(int gpu) { return "GPU-" + uuid(gpu + 1); }
inline std::string mig_uuid(int gpu) { return "MIG-" + uuid(gpu + 101); }
// What amdgpu shows in sysfs as `unique_id`.
inline std::string amd_unique_id(int gpu) { return format("%08x%08x", node(), gpu + 1); }

// What one process does with one GPU.
struct Usage {
  // NVML averages utilisation over a period of between 1/6 s and 1 s.
  static constexpr double kAveragingS = 0.5;

  std::atomic<int64_t> bytes;
  std::atomic<int> kernels;
  std::atomic<double> load_then, then;

  // The share of the recent past in which a kernel ran.
  double load() const {
    double target = kernels > 0;
    return target + (load_then - target) * std::exp(std::min(0.0, then - now()) / kAveragingS);
  }

  void count_kernels(int change) {
    load_then = load();
    then = now();
    kernels += change;
  }
};

// A row of the table that all simulated processes map. It is free again when its process has ended.
struct Process {
  std::atomic<pid_t> pid;
  std::atomic<size_t> machine;
  Usage gpus[kMaxGpus];
};
constexpr int kMaxProcesses = 512;
using ProcessTable = Process[kMaxProcesses];

inline ProcessTable& process_table() {
  static void* table = [] {
    auto path = std::string(getenv("SIM_BUILD")) + "/processes";
    int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, sizeof(ProcessTable))) throw std::runtime_error("cannot write " + path);
    void* memory = mmap(nullptr, sizeof(ProcessTable), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return memory;
  }();
  return *static_cast<ProcessTable*>(table);
}

// Jobs with different values of SIM_MACHINE, such as two tests, do not see each other.
inline size_t machine() {
  return std::hash<std::string>()(getenv("SIM_MACHINE") ? getenv("SIM_MACHINE") : "") + node();
}

inline bool is_alive(pid_t pid) { return pid && (kill(pid, 0) == 0 || errno == EPERM); }

inline Process& add_this_process() {
  for (auto& row : process_table()) {
    pid_t owner = row.pid;
    if (is_alive(owner) || !row.pid.compare_exchange_strong(owner, getpid())) continue;
    for (auto& usage : row.gpus) usage.bytes = usage.kernels = 0, usage.load_then = 0;
    row.machine = machine();
    return row;
  }
  throw std::runtime_error("too many processes use simulated GPUs");
}

// Pids and bytes.
using Holders = std::vector<std::pair<pid_t, int64_t>>;

// The processes that NVML lists for a GPU. In a container it gives the host's pids, which are other numbers.
inline Holders holders(int gpu) {
  constexpr pid_t kAboveAnyPid = 1 << 22;
  Holders found;
  for (auto& row : process_table())
    if (int64_t bytes = row.gpus[gpu].bytes; bytes && row.machine == machine() && is_alive(row.pid))
      found.emplace_back(row.pid + (setting("SIM_CONTAINER", 0) ? kAboveAnyPid : 0), bytes);
  return found;
}

struct Totals {
  int64_t bytes = 0;
  double load = 0;
};

// What the living processes of this node do with a GPU, all together.
inline Totals totals(int gpu) {
  Totals sum;
  size_t here = machine();
  for (auto& row : process_table()) {
    if (row.machine != here || !is_alive(row.pid)) continue;
    sum.bytes += row.gpus[gpu].bytes;
    sum.load = std::min(1.0, sum.load + row.gpus[gpu].load());
  }
  return sum;
}

}  // namespace sim
