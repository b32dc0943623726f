"""Loads the simulator when a process imports torch. Python runs this at start-up, from PYTHONPATH.

All that runs after the import is native code, as CUDA and NCCL are, so the simulator shows in no stack.
"""

import os
import sys
from importlib.machinery import ExtensionFileLoader, PathFinder, SourceFileLoader


class NativeLoader(ExtensionFileLoader):
    """Loads `torch._C`, and adds to it what a CUDA build has."""

    def create_module(self, spec):
        import ctypes
        from importlib.util import module_from_spec

        # torch looks for its CUDA hooks once, so they are registered after it loads and before it starts.
        ctypes.CDLL(f"{sys.modules['torch'].__path__[0]}/lib/libtorch_python.so")
        simulator = PathFinder.find_spec("_simgpu", [os.environ["SIM_BUILD"]])
        sys.modules["_simgpu"] = module_from_spec(simulator)
        simulator.loader.exec_module(sys.modules["_simgpu"])
        return super().create_module(spec)

    def exec_module(self, module):
        super().exec_module(module)
        sys.modules["_simgpu"].bind_cuda(module)
        sys.modules["_simgpu"].bind_nccl(module)


class PackageLoader(SourceFileLoader):
    """Loads `torch`, and changes the two parts of it that are not in `torch._C`."""

    def exec_module(self, module):
        super().exec_module(module)
        sys.modules["_simgpu"].bind_storage(module.storage)
        sys.modules["_simgpu"].bind_version(module.version)


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        loader = {"torch": PackageLoader, "torch._C": NativeLoader}.get(name)
        if loader is None or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        spec.loader = loader(name, spec.origin)
        return spec


if "SIM_GPUS" in os.environ:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), TorchFinder)
