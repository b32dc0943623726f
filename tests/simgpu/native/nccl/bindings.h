// What a CUDA build adds to `torch._C._distributed_c10d`.
#pragma once

#include <pybind11/chrono.h>

#include "../cuda/bindings.h"
#include "process_group.h"

namespace sim {

inline void bind_process_group(py::module_ module) {
  using Group = ProcessGroupNCCL;
  using Options = Group::Options;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;

  py::class_<Group, c10::intrusive_ptr<Group>> group(module, "ProcessGroupNCCL", module.attr("Backend"));
  auto copy = [](const Options& options, py::args) { return c10::make_intrusive<Options>(options); };
  // Any other attribute, such as `split_from`, may be set and has no effect.
  py::class_<Options, c10::intrusive_ptr<Options>>(group, "Options", module.attr("Backend").attr("Options"),
                                                   py::dynamic_attr())
      .def(py::init<bool>(), "is_high_priority_stream"_a = false)
      .def_readwrite("is_high_priority_stream", &Options::is_high_priority_stream)
      .def("__copy__", copy)
      .def("__deepcopy__", copy);

  auto with_options = [](StorePtr store, int rank, int size, c10::intrusive_ptr<Options> options) {
    py::gil_scoped_release release;
    return c10::make_intrusive<Group>(store, rank, size, options);
  };
  auto with_timeout = [=](StorePtr store, int rank, int size, std::chrono::milliseconds timeout) {
    auto options = c10::make_intrusive<Options>();
    options->timeout = timeout;
    return with_options(store, rank, size, options);
  };
  group.def(py::init(with_options), "store"_a, "rank"_a, "size"_a, "options"_a)
      .def(py::init(with_timeout), "store"_a, "rank"_a, "size"_a, "timeout"_a = Group::kDefaultTimeout)
      .def_property_readonly("options", [](Group& self) { return self.options; })
      .def_property_readonly("uid", [](Group& self) { return self.uid(); })
      .def("_set_default_timeout",
           [](Group& self, std::chrono::milliseconds timeout) { self.setTimeout(timeout); });
  for (auto* name : {"perform_nocolor_split", "_group_start", "_group_end"})
    group.def(name, [](Group&, py::args) {});
  module.attr("_DEFAULT_PG_NCCL_TIMEOUT") = Group::kDefaultTimeout;
}

// `torch.distributed` makes its native module by calling `_c10d_init`.
inline void bind_nccl(py::module_ module) {
  module.def("_nccl_version", [] { return (kNcclMajor << 32) | (kNcclMinor << 16) | kNcclPatch; });
  module.def("_nccl_version_suffix", [] { return py::bytes(""); });
  py::handle original = py::object(module.attr("_c10d_init")).release();
  module.attr("_c10d_init") = py::cpp_function([original] {
    auto result = original();
    bind_process_group(py::module_::import("torch._C._distributed_c10d"));
    return result;
  });
}

}  // namespace sim
