"""Loads the simulator when a process imports torch. Python runs this at start-up, from PYTHONPATH."""

import ctypes
import os
import sys
import types
from importlib.machinery import PathFinder, SourceFileLoader


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        # torch looks for its CUDA hooks once, so they are registered before it loads.
        ctypes.CDLL(f"{os.environ['SIM_BUILD']}/libsimcuda.so", ctypes.RTLD_GLOBAL)
        super().exec_module(module)
        simulator = sys.modules["simgpu"] = types.ModuleType("simgpu")
        source = self.get_data(__file__.replace("sitecustomize", "simgpu"))
        # CUDA and NCCL are native code, and show in no stack. Tools leave out runpy's frames.
        exec(compile(source, "<frozen runpy>", "exec"), vars(simulator))


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch" or not (spec := PathFinder.find_spec(name)):
            return None
        spec.loader = TorchLoader(name, spec.origin)
        return spec


if "SIM_GPUS" in os.environ:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), TorchFinder)
