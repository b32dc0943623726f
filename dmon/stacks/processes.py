"""Reads this user's processes from /proc, which needs no ptrace.

Open files are read as links. psutil would stat each, and so wait for a file server that does not answer.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from dmon.stacks.live_environment import read_variables
from dmon.stacks.threads import map_until
from dmon.stacks.values import STOPPED

_PYTHON = re.compile(r"python[\d.]*\w?$|pt_main_thread$")
# torch names the threads of its process groups. A forked child, such as a loader worker, has none of them.
GLOO_THREAD, _NCCL_THREAD = "pt_gloo_runloop", "pt_nccl_watchdg"
_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")


@dataclass(frozen=True, eq=False)
class Process:
    """One process. What could not be read in time, or may not be, is empty."""

    pid: int
    parent: int
    name: str
    # Its threads' names, by their ids.
    threads: dict[int, str]
    command: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    # What each descriptor leads to.
    files: dict[int, str] = field(default_factory=dict)
    is_python: bool = False
    has_torch: bool = False

    @property
    def has_group(self) -> bool:
        """Whether it has called `init_process_group`."""
        return bool({GLOO_THREAD, "gloo_tcp_loop", _NCCL_THREAD} & set(self.threads.values()))

    @property
    def may_use_gpu(self) -> bool:
        return _NCCL_THREAD in self.threads.values() or any(f in _GPU_DEVICES for f in self.files.values())

    def writes(self, targets: set[str]) -> bool:
        infos = (read(self.pid, f"fdinfo/{fd}") for fd, target in self.files.items() if target in targets)
        modes = (re.search(r"flags:\s*(\d+)", info) for info in infos)
        return any(mode and int(mode[1], 8) & os.O_ACCMODE != os.O_RDONLY for mode in modes)


class ProcessTree:
    """Some processes, with their parents and children among them."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self.by_pid = {process.pid: process for process in processes}
        self.children: defaultdict[int, list[Process]] = defaultdict(list)
        for process in self:
            self.children[process.parent].append(process)

    def __iter__(self) -> Iterator[Process]:
        return iter(self.by_pid.values())

    def ancestors(self, process: Process) -> Iterator[Process]:
        """The nearest first."""
        while parent := self.by_pid.get(process.parent):
            yield (process := parent)

    def descendants(self, pid: int) -> Iterator[Process]:
        for child in self.children[pid]:
            yield child
            yield from self.descendants(child.pid)


def own_processes(deadline: float) -> ProcessTree:
    found = []
    for each in psutil.process_iter(["uids", "ppid", "status"]):
        uids, pid = each.info["uids"], each.pid
        if uids and uids.real == os.getuid() and each.info["status"] != psutil.STATUS_ZOMBIE:
            threads = {tid: read(pid, f"task/{tid}/comm").strip() for tid in _numbers_in(pid, "task")}
            name = threads.get(pid, "")
            found.append(Process(pid, each.info["ppid"], name, threads, is_python=bool(_PYTHON.match(name))))
    # The rest is in the process's own memory, which stays locked while it waits for a page from a disk.
    detailed = map_until(deadline, _with_details, found)
    return ProcessTree(full or bare for full, bare in zip(detailed, found, strict=True))


def with_live_variables(process: Process) -> Process:
    return replace(
        process, variables=read_variables(process.pid, read(process.pid, "maps")) or process.variables
    )


def state_of(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        state = psutil.Process(pid).status()
        return STOPPED if state == psutil.STATUS_TRACING_STOP else state
    return None


def read(pid: int, name: str) -> str:
    """A file under /proc/PID. It is empty if the process has ended, or keeps it from this one."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
    except OSError:
        return ""


def link(pid: int, name: str) -> str:
    try:
        return str(Path(f"/proc/{pid}/{name}").readlink())
    except OSError:
        return ""


def _with_details(process: Process) -> Process:
    pid, maps = process.pid, read(process.pid, "maps")
    command, has_torch = tuple(read(pid, "cmdline").rstrip("\0").split("\0")), "/libtorch" in maps
    programs = (process.name, Path(command[0]).name, Path(link(pid, "exe")).name)
    return replace(
        process,
        command=command,
        variables=dict(entry.partition("=")[::2] for entry in read(pid, "environ").split("\0")),
        files={fd: link(pid, f"fd/{fd}") for fd in _numbers_in(pid, "fd")},
        is_python=any(map(_PYTHON.match, programs)) or "/libtorch_python" in maps,
        has_torch=has_torch,
    )


def _numbers_in(pid: int, folder: str) -> list[int]:
    try:
        return [int(path.name) for path in Path(f"/proc/{pid}/{folder}").iterdir()]
    except OSError:
        return []
