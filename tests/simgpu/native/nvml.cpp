// libnvidia-ml.so.1, for the real pynvml and for torch. With SIM_MIG, each GPU is cut into one slice.
#include <cstring>

#include "machine.h"

using namespace sim;

namespace {

enum Result { kOk, kInvalid = 2, kUnsupported, kNoPermission, kNotFound = 6, kTooSmall, kNoDriver = 9 };

// A GPU's handle is its index plus one, so that none is null. Its slice's is kSlice more.
using Handle = long;
constexpr Handle kSlice = 100;
int gpu_of(Handle handle) { return handle % kSlice - 1; }
bool is_slice(Handle handle) { return handle > kSlice; }
std::string uuid_of(Handle handle) { return (is_slice(handle) ? mig_uuid : gpu_uuid)(gpu_of(handle)); }

// An H100 SXM at rest, and what a full load adds.
constexpr double kIdleW = 70, kLoadW = 560, kIdleC = 32, kLoadC = 38;

template <typename Field, typename Value>
Result answer(Field* field, Value value) {
  *field = value;
  return kOk;
}

// Sensors belong to the whole GPU, and NVML refuses to read them for a slice.
template <typename Field, typename Value>
Result sensor(Handle handle, Field* field, Value value) {
  return is_slice(handle) ? kInvalid : answer(field, value);
}

Result text(char* buffer, unsigned size, const std::string& value) {
  snprintf(buffer, size, "%s", value.c_str());
  return kOk;
}

double load(Handle handle) { return totals(gpu_of(handle)).load; }

struct Memory {
  unsigned long long total, free, used;
};

struct Utilization {
  unsigned gpu, memory;
};

struct ProcessInfo {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance, compute_instance;
};

struct PciInfo {
  char legacy_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

}  // namespace

extern "C" {

Result nvmlInit() { return is_amd() ? kNoDriver : kOk; }
Result nvmlInit_v2() { return nvmlInit(); }
Result nvmlInitWithFlags(unsigned) { return nvmlInit(); }
Result nvmlShutdown() { return kOk; }
const char* nvmlErrorString(int) { return "simulated error"; }

Result nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, gpu_count()); }

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* handle) {
  return index < unsigned(gpu_count()) ? answer(handle, index + 1) : kInvalid;
}

Result nvmlDeviceGetHandleByUUID(const char* wanted, Handle* handle) {
  for (Handle whole = 1; whole <= gpu_count(); whole++) {
    if (uuid_of(whole) == wanted) return answer(handle, whole);
    if (is_mig() && uuid_of(whole + kSlice) == wanted) return answer(handle, whole + kSlice);
  }
  return kNotFound;
}

Result nvmlDeviceGetHandleByPciBusId_v2(const char* address, Handle* handle) {
  int domain, bus;
  if (sscanf(address, "%x:%x:", &domain, &bus) != 2) return kInvalid;
  for (int gpu = 0; gpu < gpu_count(); gpu++)
    if (domain == 0 && bus == pci_bus(gpu)) return answer(handle, gpu + 1);
  return kNotFound;
}

Result nvmlDeviceGetMigMode(Handle handle, unsigned* current, unsigned* pending) {
  return sensor(handle, current, *pending = is_mig());
}

Result nvmlDeviceIsMigDeviceHandle(Handle handle, unsigned* is) { return answer(is, is_slice(handle)); }
Result nvmlDeviceGetMaxMigDeviceCount(Handle, unsigned* count) { return answer(count, 7); }

Result nvmlDeviceGetMigDeviceHandleByIndex(Handle handle, unsigned index, Handle* slice) {
  return is_mig() && index == 0 ? sensor(handle, slice, handle + kSlice) : kNotFound;
}

Result nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle handle, Handle* whole) {
  return is_slice(handle) ? answer(whole, handle - kSlice) : kInvalid;
}

Result nvmlDeviceGetIndex(Handle handle, unsigned* index) { return sensor(handle, index, gpu_of(handle)); }
Result nvmlDeviceGetUUID(Handle handle, char* to, unsigned size) { return text(to, size, uuid_of(handle)); }
Result nvmlDeviceGetName(Handle, char* to, unsigned size) { return text(to, size, gpu_name()); }

Result nvmlDeviceGetPciInfo_v3(Handle handle, PciInfo* info) {
  PciInfo found{.bus = unsigned(pci_bus(gpu_of(handle)))};
  text(found.legacy_bus_id, sizeof found.legacy_bus_id, format("0000:%02X:00.0", found.bus));
  text(found.bus_id, sizeof found.bus_id, format("00000000:%02X:00.0", found.bus));
  return sensor(handle, info, found);
}

Result nvmlDeviceGetMemoryInfo(Handle handle, Memory* memory) {
  if (is_mig() && !is_slice(handle)) return kNoPermission;
  unsigned long long total = total_bytes(gpu_of(handle)), used = totals(gpu_of(handle)).bytes;
  return answer(memory, Memory{total, total - used, used});
}

Result nvmlDeviceGetUtilizationRates(Handle handle, Utilization* rates) {
  unsigned percent = std::lround(100 * load(handle));
  return is_mig() ? kUnsupported : answer(rates, Utilization{percent, percent / 2});
}

Result nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned* count, ProcessInfo* infos) {
  unsigned room = *count;
  *count = 0;
  for (auto [pid, bytes] : holders(gpu_of(handle))) {
    if (*count < room) infos[*count] = ProcessInfo{unsigned(pid), uint64_t(bytes), ~0u, ~0u};
    ++*count;
  }
  return *count > room ? kTooSmall : kOk;
}

Result nvmlDeviceGetPowerUsage(Handle handle, unsigned* milliwatts) {
  return sensor(handle, milliwatts, 1000 * (kIdleW + kLoadW * load(handle)));
}

Result nvmlDeviceGetTemperature(Handle handle, int, unsigned* celsius) {
  return sensor(handle, celsius, kIdleC + kLoadC * load(handle));
}

Result nvmlDeviceGetTotalEccErrors(Handle handle, int, int, unsigned long long* count) {
  return sensor(handle, count, 0);
}

Result nvmlDeviceGetCurrentClocksEventReasons(Handle handle, unsigned long long* mask) {
  return sensor(handle, mask, setting("SIM_THROTTLE", 0, gpu_of(handle)));
}

Result nvmlDeviceGetCurrentClocksThrottleReasons(Handle handle, unsigned long long* mask) {
  return nvmlDeviceGetCurrentClocksEventReasons(handle, mask);
}
}
