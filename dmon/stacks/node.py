"""The program that looks at one node: it reads a `Request` and prints a `NodeAnswer`, both as JSON.

It is a process of its own on dmon's host too, so that a read that never returns cannot hold dmon up.
"""

import contextlib
import os
import socket
import statistics
import sys
import threading
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import msgspec
import psutil

from dmon.probes import nvidia
from dmon.probes.gpus import read_gpus
from dmon.stacks import py_spy
from dmon.stacks.looks import RankWatch, try_dump
from dmon.stacks.members import members
from dmon.stacks.processes import Process, ProcessTree, own_processes, with_live_variables
from dmon.stacks.rank_variables import read_rank
from dmon.stacks.ranks import Rank, find_ranks
from dmon.stacks.sampler import RankSampler
from dmon.stacks.threads import map_until
from dmon.stacks.values import NodeAnswer, RankStack, Request
from dmon.words import short_host

# Each of the reads that come before the looks may take this share of the node's time.
READ_SHARE = 0.2
GPU_EVERY_S = 0.5
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def look(request: Request) -> NodeAnswer:
    deadline = time.monotonic() + request.limit_s

    def soon() -> float:
        return min(time.monotonic() + READ_SHARE * request.limit_s, deadline)

    @cache
    def dump(process: Process) -> py_spy.Dump | None:
        return map_until(soon(), _dump_if_readable, [process.pid])[0]

    found = members(own_processes(soon()), request)
    live = map_until(soon(), lambda each: with_live_variables(each) if each.is_python else each, found)
    tree = ProcessTree(now or at_start for now, at_start in zip(live, found, strict=True))
    ranks = find_ranks(list(tree), dump)
    host = os.environ["SLURMD_NODENAME"] if request.through_srun else short_host(socket.gethostname())
    gpus = _GpuWatch()
    pids = {each.process.pid for each in ranks}
    watches = [
        RankSampler(each.process, request.sample_s, pids)
        if request.sample_s
        else RankWatch(each.process, list(tree.descendants(each.process.pid)))
        for each in ranks
    ]
    if ranks:
        threading.Thread(target=gpus.run, daemon=True).start()
        map_until(deadline, lambda watch: watch.run(), watches)
    seen = []
    for rank, watch in zip(ranks, watches, strict=True):
        process, variables = rank.process, rank.variables
        own_host = host if request.through_srun else process.variables.get("SLURMD_NODENAME", host)
        busy = gpus.of_process(process.pid)
        seen.append(
            watch.result(
                RankStack(
                    variables.rank, own_host, process.pid, gpu_util_pct=busy, world_size=variables.world_size
                )
            )
        )
    jobs = {each.variables["SLURM_JOB_ID"] for each in found if "SLURM_JOB_ID" in each.variables}
    return NodeAnswer(
        host,
        tuple(seen),
        # A pid may be that of one rank, or of one task's wrapper.
        vanished=_vanished(ranks) if _has_launchers(tree, ranks, request) else (),
        ptrace_advice=_ptrace_advice() if any(each.problem == py_spy.FORBIDDEN for each in seen) else None,
        gpus=tuple(gpus.of_all().items()),
        sruns=tuple(each.pid for each in found if each.name == "srun"),
        job=jobs.pop() if len(jobs) == 1 else None,
    )


class _GpuWatch:
    """The GPUs' utilisation while the ranks are watched. A driver can hang, so it is read on a thread."""

    def __init__(self) -> None:
        self._readings: defaultdict[int, list[float]] = defaultdict(list)
        self._by_pid: dict[int, int] = {}

    def run(self) -> None:
        self._by_pid = nvidia.gpu_of_each_process()
        while gpus := read_gpus():
            for gpu in gpus:
                if gpu.util_pct is not None:
                    self._readings[gpu.index].append(gpu.util_pct)
            time.sleep(GPU_EVERY_S)

    def of_all(self) -> dict[int, float]:
        return {index: statistics.fmean(values) for index, values in list(self._readings.items()) if values}

    def of_process(self, pid: int) -> float | None:
        return self.of_all().get(self._by_pid.get(pid, -1))


def _dump_if_readable(pid: int) -> py_spy.Dump | None:
    try:
        return try_dump(pid)
    except py_spy.Unreadable:
        return None


def _has_launchers(tree: ProcessTree, ranks: list[Rank], request: Request) -> bool:
    """Whether all ranks of the node would have been found, if they were there."""
    if request.selector.job is not None:
        return True
    if not ranks or any("SLURM_GTIDS" in rank.process.variables for rank in ranks):
        return False
    own = ranks[0].variables.identity
    return any(read_rank(each.variables).identity != own for each in tree.ancestors(ranks[0].process))


def _vanished(ranks: list[Rank]) -> tuple[int, ...]:
    present = {rank.variables.rank for rank in ranks}
    expected = {number for rank in ranks for number in rank.variables.on_node}
    return () if None in present else tuple(sorted(expected - present))


def _ptrace_advice() -> str:
    scope = _YAMA.read_text().strip() if _YAMA.exists() else "0"
    if scope == "0":
        return "In a container, add the capability SYS_PTRACE, and run dmon inside it as the job's user."
    if scope == "3":
        return "kernel.yama.ptrace_scope is 3, which only a reboot can lower."
    advice = f"kernel.yama.ptrace_scope is {scope}. Root can allow it with sysctl kernel.yama.ptrace_scope=0."
    return advice + " A script can allow it for itself; see docs/stacks.md." * (scope == "1")


def main() -> None:
    answer = look(msgspec.json.decode(sys.stdin.read(), type=Request))
    sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
    # Any py-spy that has not answered.
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            child.kill()
    sys.stdout.flush()
    # Python's own exit would wait for the locks of threads that are still in a read.
    os._exit(0)


if __name__ == "__main__":
    main()
