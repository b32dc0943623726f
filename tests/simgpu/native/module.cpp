// The Python extension `_simgpu`. It is one translation unit, because reading torch's headers takes most of
// the time that a build needs. Loading it registers the device; `site/sitecustomize.py` then calls its
// functions.
#include "cuda/bindings.h"
#include "cuda/operators.h"
#include "ddp_timer.h"
#include "gloo_allreduce.h"
#include "nccl/bindings.h"

PYBIND11_MODULE(_simgpu, module) {
  module.def("bind_cuda", sim::bind_cuda);
  module.def("bind_nccl", sim::bind_nccl);
  module.def("bind_storage", sim::bind_storage);
  module.def("bind_version", sim::bind_version);
  module.def("main_thread_synchronizations", [] { return sim::main_thread_synchronizations.load(); });
}
