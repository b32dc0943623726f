"""Gives the GPU probe the monitor's copy of NVML's bindings, since the job's Python may have none."""

import importlib.util
import sys
from contextlib import suppress
from types import ModuleType

MODULE = "dmon.probes.nvidia"


def lend(path: str | None, probe: ModuleType) -> None:
    """Under a name of its own, so that the script finds no module that it did not install."""
    spec = importlib.util.spec_from_file_location("_dmon_pynvml", path) if path else None
    with suppress(OSError):  # A container may not have the monitor's folder.
        if spec and spec.loader:
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            vars(probe)["pynvml"] = module
