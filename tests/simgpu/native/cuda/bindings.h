// What a CUDA build adds to `torch._C`, on which torch's own `torch.cuda` then runs unchanged.
#pragma once

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Event.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/Stream.h>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/csrc/utils/pybind.h>

#include "hooks.h"
#include "tensors.h"

namespace sim {

namespace py = pybind11;
using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

inline py::object builtin(const char* name) { return py::module_::import("builtins").attr(name); }

template <typename Function, typename... Extras>
void add_method(py::handle type, const char* name, Function function, Extras... extras) {
  type.attr(name) = py::cpp_function(function, py::name(name), py::is_method(type), extras...);
}

template <typename Function, typename... Extras>
void add_constructor(py::handle type, Function function, Extras... extras) {
  type.attr("__new__") = py::staticmethod(py::cpp_function(function, py::name("__new__"), extras...));
}

template <typename Function>
void add_property(py::handle type, const char* name, Function function) {
  type.attr(name) = builtin("property")(py::cpp_function(function));
}

inline py::object add_subclass(py::module_& module, const char* name, const char* base) {
  module.attr(name) = builtin("type")(name, py::make_tuple(module.attr(base)), py::dict());
  return module.attr(name);
}

inline Stream& as_stream(py::handle stream) {
  auto* fields = reinterpret_cast<THPStream*>(stream.ptr());
  return stream_of(fields->device_index, fields->stream_id);
}

inline c10::Event& as_event(py::handle event) { return reinterpret_cast<THPEvent*>(event.ptr())->event; }

inline auto stream_fields(const Stream& stream) {
  return std::tuple(stream.id, stream.device, int(c10::kCUDA));
}

inline void initialize() { torch::utils::device_lazy_init(c10::kCUDA); }

inline void bind_streams(py::module_& module) {
  auto type = add_subclass(module, "_CudaStreamBase", "Stream");
  auto create = [](py::handle cls, int priority, c10::StreamId id, int device, int device_type) {
    initialize();
    auto& stream = device_type ? stream_of(device, id) : stream_from_pool(-1, priority < 0);
    return py::handle(reinterpret_cast<PyObject*>(THPStreamClass))
        .attr("__new__")(cls, "stream_id"_a = stream.id, "device_index"_a = stream.device,
                         "device_type"_a = int(c10::kCUDA));
  };
  add_constructor(type, create, "cls"_a, "priority"_a = 0, "stream_id"_a = 0, "device_index"_a = 0,
                  "device_type"_a = 0);
  add_method(type, "synchronize", [](py::handle self) { synchronize(as_stream(self)); }, WithoutGil());
  add_property(type, "cuda_stream", [](py::handle self) { return as_stream(self).id; });
  add_property(type, "priority", [](py::handle self) { return as_stream(self).id > kPoolSize ? -1 : 0; });

  module.def("_cuda_getCurrentStream", [](int device) { return stream_fields(current_stream(device)); });
  module.def("_cuda_getCurrentRawStream", [](int device) { return current_stream(device).id; });
  module.def("_cuda_getDefaultStream",
             [](int device) { return stream_fields(stream_of(checked_device(device), 0)); });
  auto set_stream = [](c10::StreamId id, int device, int) {
    if (device != current_device) set_device(device);
    current_stream_ids[device] = id;
  };
  module.def("_cuda_setStream", set_stream, "stream_id"_a, "device_index"_a, "device_type"_a);
  module.def("_cuda_sleep", launch_sleep, WithoutGil());
  module.def("_cuda_synchronize", [] { synchronize_device(-1); }, WithoutGil());
  module.def("_cuda_set_sync_debug_mode", [](int mode) { sync_debug_mode = mode; });
  module.def("_cuda_get_sync_debug_mode", [] { return sync_debug_mode.load(); });
}

inline void bind_events(py::module_& module) {
  auto type = add_subclass(module, "_CudaEventBase", "Event");
  auto create = [](py::handle cls, bool enable_timing, bool, bool interprocess, bool external) {
    TORCH_CHECK_NOT_IMPLEMENTED(!interprocess && !external,
                                "Interprocess and external events are not simulated.");
    return py::handle(reinterpret_cast<PyObject*>(THPEventClass))
        .attr("__new__")(cls, "cuda", "enable_timing"_a = enable_timing);
  };
  add_constructor(type, create, "cls"_a, "enable_timing"_a = false, "blocking"_a = false,
                  "interprocess"_a = false, "external"_a = false);
  add_method(
      type, "record", [](py::handle self, py::handle on) { as_event(self).record(as_stream(on)); },
      WithoutGil());
  add_method(
      type, "wait", [](py::handle self, py::handle on) { as_event(self).block(as_stream(on)); },
      WithoutGil());
  add_method(type, "synchronize", [](py::handle self) { as_event(self).synchronize(); }, WithoutGil());
  add_method(type, "elapsed_time",
             [](py::handle self, py::handle end) { return as_event(self).elapsedTime(as_event(end)); });
  add_property(type, "cuda_event", [](py::handle self) { return uintptr_t(as_event(self).eventId()); });
  add_property(type, "device", [](py::handle self) {
    return as_event(self).eventId() ? std::optional(as_event(self).device()) : std::nullopt;
  });
}

inline void bind_graphs(py::module_& module) {
  auto begin = [](Graph& graph, py::handle, const std::string& mode) {
    using enum Capture::Mode;
    TORCH_CHECK(mode == "global" || mode == "thread_local" || mode == "relaxed",
                "Unknown capture error mode ", mode);
    graph.capture_begin(mode == "global" ? kGlobal : mode == "thread_local" ? kThreadLocal : kRelaxed);
  };
  py::class_<Graph>(module, "_CUDAGraph")
      .def(py::init([](bool) { return Graph(); }), "keep_graph"_a = false)
      .def("capture_begin", begin, "pool"_a, "capture_error_mode"_a, WithoutGil())
      .def("capture_end", &Graph::capture_end, WithoutGil())
      .def("replay", &Graph::replay, WithoutGil())
      .def("reset", &Graph::reset)
      .def("instantiate", [](Graph&) {})
      .def("pool", [](Graph&) { return std::pair(0, 1); });
  module.def("_graph_pool_handle", [] { return std::pair(0, 1); });
  module.def("_cuda_isCurrentStreamCapturing",
             [] { return has_context[current_device] && current_stream().is_capturing(); });
}

// Only the bytes of all pools together are counted. The rest is there for `memory_summary`, and stays 0.
inline py::dict memory_stats(int device) {
  auto stats = device_memory.getDeviceStats(device);
  auto figures = [](const c10::CachingAllocator::Stat& stat) {
    return py::dict("current"_a = stat.current, "peak"_a = stat.peak, "allocated"_a = stat.allocated,
                    "freed"_a = stat.freed);
  };
  auto pools = [&](const c10::CachingAllocator::StatArray& each) {
    return py::dict("all"_a = figures(each[0]), "small_pool"_a = figures({}), "large_pool"_a = figures({}));
  };
  py::dict all(
      "allocated_bytes"_a = pools(stats.allocated_bytes), "active_bytes"_a = pools(stats.active_bytes),
      "requested_bytes"_a = pools(stats.requested_bytes), "reserved_bytes"_a = pools(stats.reserved_bytes),
      "inactive_split_bytes"_a = pools(stats.inactive_split_bytes), "num_alloc_retries"_a = 0,
      "num_ooms"_a = stats.num_ooms);
  for (auto* name : {"allocation", "active", "segment", "inactive_split"}) all[name] = pools({});
  for (auto* name : {"oversize_allocations", "oversize_segments"}) all[name] = figures({});
  return all;
}

inline void bind_memory(py::module_& module) {
  module.def("_cuda_memoryStats", memory_stats);
  module.def("_cuda_attach_out_of_memory_observer", [](py::object observer) {
    device_memory.observers.push_back([kept = observer.release()](auto... figures) {
      py::gil_scoped_acquire gil;
      kept(figures...);
    });
  });
  module.def("_cuda_emptyCache", [] { device_memory.emptyCache(); });
  module.def("_cuda_resetPeakMemoryStats", [](int device) { device_memory.resetPeakStats(device); });
  module.def("_cuda_resetAccumulatedMemoryStats",
             [](int device) { device_memory.resetAccumulatedStats(device); });
  module.def("_cuda_getMemoryFraction", [](int device) { return device_memory.fraction(device); });
  module.def("_cuda_setMemoryFraction",
             [](double part, int device) { device_memory.fraction(device) = part; });
  // `torch._inductor.cudagraph_trees` imports these two, and Dynamo imports that.
  module.attr("_cuda_CUDAAllocator_AllocatorState") = builtin("object");
  module.def("_set_cached_tensors_enabled", [](bool) {});
  module.def("_cuda_getAllocatorBackend", [] { return "native"; });
  module.def_submodule("_cudart").def("cudaMemGetInfo",
                                      [](int device) { return device_memory.getMemoryInfo(device); });
  for (auto* name : {"_host_emptyCache", "_cuda_clearCublasWorkspaces", "_cuda_ipc_collect"})
    module.def(name, [] {});
}

// HIP's UUID is the text of the GPU's unique id, and CUDA's is that of the GPU or of its slice.
inline py::object device_uuid(int gpu) {
  auto type = py::module_::import("uuid").attr("UUID");
  if (getenv("SIM_UUID")) return type(getenv("SIM_UUID"));
  if (is_amd()) return type("bytes"_a = py::bytes(amd_unique_id(gpu)));
  return type((is_mig() ? mig_uuid(gpu) : gpu_uuid(gpu)).substr(strlen("GPU-")));
}

inline py::object device_properties(int device) {
  int gpu = visible_gpus()[checked_device(device)];
  return py::module_::import("types").attr("SimpleNamespace")(
      "name"_a = gpu_name(), "major"_a = 9, "minor"_a = is_amd() ? 4 : 0, "total_memory"_a = total_bytes(gpu),
      "multi_processor_count"_a = 132, "max_threads_per_multi_processor"_a = 2048,
      "warp_size"_a = is_amd() ? 64 : 32, "gcnArchName"_a = is_amd() ? "gfx942" : gpu_name(),
      "uuid"_a = device_uuid(gpu), "pci_domain_id"_a = 0, "pci_bus_id"_a = pci_bus(gpu),
      "pci_device_id"_a = 0);
}

inline void bind_devices(py::module_& module) {
  module.attr("_has_cuda") = true;
  module.def("_cuda_isInBadFork", [] { return torch::utils::is_device_in_bad_fork(c10::kCUDA); });
  module.def("_cuda_getDeviceCount", [] {
    torch::utils::register_fork_handler_for_device_init(c10::kCUDA);
    return device_count();
  });
  module.def("_cuda_init", [] {
    torch::utils::register_fork_handler_for_device_init(c10::kCUDA);
    at::globalContext().lazyInitDevice(c10::kCUDA);
    py::list generators;
    for (int device = 0; device < device_count(); device++)
      generators.append(
          py::reinterpret_steal<py::object>(THPGenerator_initDefaultGenerator(default_generator(device))));
    auto cuda = py::module_::import("torch.cuda");
    cuda.attr("default_generators") = py::tuple(generators);
    cuda.attr("_get_device_properties") = py::cpp_function(device_properties);
  });
  module.def("_cuda_getDevice", [] {
    initialize();
    return current_device;
  });
  module.def("_cuda_setDevice", [](int device) {
    initialize();
    set_device(device);
    use_context(device);
  });
  for (auto [name, change] :
       {std::pair("_cuda_exchangeDevice", &set_device), {"_cuda_maybeExchangeDevice", &restore_device}})
    module.def(name, [change](int device) {
      if (device < 0) return -1;
      initialize();
      int before = current_device;
      change(checked_device(device));
      return before;
    });
  module.def("_cuda_hasPrimaryContext",
             [](int device) { return has_context[checked_device(device)].load(); });
  module.def("_cuda_canDeviceAccessPeer", [](int, int) { return true; });
  module.def("_cuda_getArchFlags", [] { return is_amd() ? "gfx942" : "sm_90"; });
  module.def("_cuda_getCompiledVersion", [] { return 13000; });
  auto nvtx = module.def_submodule("_nvtx");
  for (auto* name : {"rangePushA", "rangePop", "markA"}) nvtx.def(name, [](py::args) { return 0; });
}

inline void bind_cuda(py::module_ module) {
  bind_devices(module);
  bind_streams(module);
  bind_events(module);
  bind_graphs(module);
  bind_memory(module);
}

// The CPU build's UntypedStorage refuses to make or resize a CUDA storage.
inline void bind_storage(py::module_ module) {
  py::object type = module.attr("UntypedStorage");
  py::handle base = py::module_::import("torch._C").attr("StorageBase");
  add_constructor(type, [base](py::handle cls, py::args args, py::kwargs options) -> py::object {
    py::object given = options.attr("get")("device");
    auto device = given.is_none() ? c10::Device(c10::kCPU)
                                  : py::module_::import("torch").attr("device")(given).cast<c10::Device>();
    if (!device.is_cuda()) return base.attr("__new__")(cls, *args, **options);
    initialize();
    int64_t size = args.empty() ? 0 : args[0].cast<int64_t>();
    auto bytes = sim::empty({size}, at::kByte, {}, device, {}, {});
    return py::reinterpret_steal<py::object>(torch::createPyObject(bytes.storage()));
  });
  add_method(type, "resize_", [base](py::object self, size_t size) -> py::object {
    auto storage = torch::createStorage(self.ptr());
    if (!storage.device().is_cuda()) return base.attr("resize_")(self, size);
    {
      py::gil_scoped_release release;
      resize_storage(storage, size);
    }
    return self;
  });
}

// Which build this is follows SIM_AMD, also in a process that sets it after it has imported torch.
inline void bind_version(py::module_ module) {
  for (auto* name : {"cuda", "hip", "rocm"}) py::delattr(module, name);
  module.def("__getattr__", [](const std::string& name) -> const char* {
    if (name == "cuda") return is_amd() ? nullptr : "13.0";
    if (name == "hip" || name == "rocm") return is_amd() ? "7.1.0" : nullptr;
    throw py::attribute_error("module 'torch.version' has no attribute '" + name + "'");
  });
}

}  // namespace sim
