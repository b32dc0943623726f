"""Compiles the simulator on first use, and gives the variables that turn it on in a process."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dmon/simgpu"


def obstacle():
    """Why GPUs cannot be simulated on this machine, if they cannot."""
    return None if shutil.which("g++") else "g++ is not installed"


def variables(count, environment):
    """What to add to `environment` for a process, and all that it starts, to find `count` GPUs."""

    def first(name, folder):
        return os.pathsep.join(filter(None, [str(folder), environment.get(name)]))

    return {
        "SIM_GPUS": str(count),
        "SIM_BUILD": str(libraries()),
        "PYTHONPATH": first("PYTHONPATH", HERE / "site"),
        "LD_LIBRARY_PATH": first("LD_LIBRARY_PATH", libraries()),
    }


@cache
def libraries():
    """The folder with the libraries for these sources and this torch."""
    torch = Path(find_spec("torch").origin).parent
    sources = [path.read_bytes() for path in sorted((HERE / "native").iterdir())]
    folder = CACHE / hashlib.sha256(repr((torch, version("torch"), sources)).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            print("Compiling the GPU simulator.", file=sys.stderr)
            shared = ["-w", "-shared", "-fPIC", "-o"]
            subprocess.run(["gcc", *shared, folder / "libnvidia-ml.so.1", HERE / "native/nvml.c"], check=True)
            flags = [
                f"-I{torch}/include",
                f"-L{torch}/lib",
                f"-Wl,-rpath,{torch}/lib",
                "-ltorch_cpu",
                "-lc10",
            ]
            command = ["g++", "-std=c++20", *shared, folder / "libsimcuda.so", HERE / "native/simcuda.cpp"]
            subprocess.run([*command, *flags], check=True)
            (folder / "built").touch()
    return folder
