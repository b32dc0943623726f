"""Compiles the simulator on first use, and gives the variables that turn it on in a process."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
NATIVE = HERE / "native"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dmon/simgpu"
PYTHON_HEADERS = Path(sysconfig.get_path("include"))
# The simulator implements torch's internal interfaces, which change with each release.
TORCH_RELEASE = "2.13"
# torch's header for gloo includes these. The wheel lacks gloo's own, and the logger's is not needed.
EMPTY_HEADERS = (
    *(
        f"gloo/{name}.h"
        for name in ("algorithm", "common/error", "context", "rendezvous/store", "transport/device")
    ),
    "torch/csrc/distributed/c10d/logger.hpp",
)


def obstacle():
    """Why GPUs cannot be simulated on this machine, if they cannot."""
    if not shutil.which("g++"):
        return "g++ is not installed"
    if not (PYTHON_HEADERS / "Python.h").exists():
        return "Python's headers are not installed"
    if not version("torch").startswith(f"{TORCH_RELEASE}.") or any(torch_folder().glob("lib/libc10_*.so")):
        return f"the simulator needs the CPU build of torch {TORCH_RELEASE}, not {version('torch')}"
    return None


def variables(count, environment):
    """What to add to `environment` for a process, and all that it starts, to find `count` GPUs."""

    def first(name, folder):
        return os.pathsep.join(filter(None, [str(folder), environment.get(name)]))

    return {
        "SIM_GPUS": str(count),
        "SIM_BUILD": str(libraries()),
        "SIM_MACHINE": environment.get("SIM_MACHINE", str(os.getpid())),
        "PYTHONPATH": first("PYTHONPATH", HERE / "site"),
        "LD_LIBRARY_PATH": first("LD_LIBRARY_PATH", libraries()),
    }


def torch_folder():
    return Path(find_spec("torch").origin).parent


@cache
def libraries():
    """The folder with the libraries for these sources and this torch. One process builds, and others wait."""
    sources = [
        path.read_bytes()
        for path in (Path(__file__), *sorted([*NATIVE.rglob("*.h"), *NATIVE.rglob("*.cpp")]))
    ]
    key = repr((torch_folder(), version("torch"), sources))
    folder = CACHE / hashlib.sha256(key.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            print("Compiling the GPU simulator. This takes about a minute, once.", file=sys.stderr)
            compile_into(folder)
            (folder / "built").touch()
    return folder


def compile_into(folder):
    for name in EMPTY_HEADERS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    torch = torch_folder()
    compiler = ["g++", "-std=c++20", "-shared", "-fPIC", "-s", "-o"]
    subprocess.run([*compiler, folder / "libnvidia-ml.so.1", NATIVE / "nvml.cpp"], check=True)
    flags = ["-fvisibility=hidden", "-DUSE_C10D_GLOO", "-DNDEBUG"]
    flags += [f"-isystem{path}" for path in (folder, torch / "include", PYTHON_HEADERS)]
    flags += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_python", "-ltorch_cpu", "-lc10"]
    subprocess.run([*compiler, folder / "_simgpu.so", NATIVE / "module.cpp", *flags], check=True)
