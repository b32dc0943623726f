"""Watches one rank for a few seconds, through py-spy and /proc."""

import contextlib
import linecache
import re
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from dmon.health import stacks
from dmon.probes.host import io_counts
from dmon.stacks import py_spy
from dmon.stacks.places import LOADER_FILE, motion_of, place_of
from dmon.stacks.processes import GLOO_THREAD, Process, link, read, state_of
from dmon.stacks.threads import map_until
from dmon.stacks.values import STOPPED, WATCH_S, RankStack, Stack, Worker
from harness.jsonl.secrets import masked_source

# The script's disk may be the very thing that hangs.
SOURCE_S = 2.0
LONGEST_LINE = 200
# A process that moves can change its stack under a look, which py-spy then gives up.
TRIES = 3
_FETCHES = "torch/utils/data/_utils/fetch.py"


class RankWatch:
    """`run` may block for ever on a process in disk wait. `result` gives what has been seen until then."""

    def __init__(self, process: Process, children: list[Process]) -> None:
        self._process, self._children = process, children
        self._state, self._work = state_of(process.pid), self._work_done()
        self._looks: list[Stack] = []
        self._holds_gil = False
        self._workers: list[Worker] = []
        self._lines: dict[stacks.Frame, str] = {}
        self._problem = "py-spy did not answer"

    def run(self) -> None:
        pid, began = self._process.pid, time.monotonic()
        try:
            first = try_dump(pid)
            self._looks, self._holds_gil = [first.stack] * bool(first.stack), first.holds_gil
            self._looks += py_spy.watch(pid, first.thread_id)
        except py_spy.Unreadable as error:
            self._problem = str(error)
            # The state and the GPU are still to be watched.
            time.sleep(max(began + WATCH_S - time.monotonic(), 0))
        if stack := self._usual_stack():
            map_until(time.monotonic() + SOURCE_S, self._read_line, [stack[0], stacks.own_frame(stack)])
            if LOADER_FILE in next((frame.file for frame in stack if stacks.is_torch(frame.file)), ""):
                self._look_at_workers()

    def result(self, rank: RankStack) -> RankStack:
        process, stack = self._process, self._usual_stack()
        state = self._state if state_of(process.pid) == self._state else None
        on_gpu = uses_gpu(process, rank)
        line = self._lines.get(stack[0], "") if stack else ""
        place = place_of(stack, line, state, rank.gpu_util_pct, on_gpu, self._holds_gil)
        motion = motion_of(self._looks)
        collectives, printed = (now != then for now, then in zip(self._work_done(), self._work, strict=True))
        # A step can be too short for any look to fall into it. A loop that retries for ever also prints.
        if collectives or (printed and place != "host"):
            motion = "moves"
        elif printed and motion == "still":
            motion = "loops"
        wchan = read(process.pid, "wchan")
        return replace(
            rank,
            stack=stack,
            motion=motion,
            place=place,
            source=(self._lines.get(stacks.own_frame(stack)) or None) if stack else None,
            problem=None if stack else self._problem,
            state=state,
            wchan=wchan if wchan not in ("", "0") else None,
            workers=tuple(self._workers) if motion != "moves" else (),
        )

    def _usual_stack(self) -> Stack:
        return Counter(self._looks).most_common(1)[0][0] if self._looks else ()

    def _work_done(self) -> tuple[list[list[str]], int | None]:
        """How often gloo's threads have woken, as they do for each collective, and the bytes printed."""
        pid = self._process.pid
        gloo = (tid for tid, name in self._process.threads.items() if name == GLOO_THREAD)
        woken = [
            re.findall(r"\nvoluntary_ctxt_switches:\s*(\d+)", read(pid, f"task/{t}/status")) for t in gloo
        ]
        return woken, io_counts(f"{pid}/task/{pid}").get("wchar")

    def _read_line(self, frame: stacks.Frame) -> None:
        self._lines[frame] = line_text(self._process.pid, frame)

    def _look_at_workers(self) -> None:
        for child in (each for each in self._children if each.has_torch):
            with contextlib.suppress(py_spy.Unreadable):
                stack, state = try_dump(child.pid).stack, state_of(child.pid)
                if (own := in_worker(stack)) and (fetches(own) or state == STOPPED):
                    self._workers.append(Worker(child.pid, state, own))


def uses_gpu(process: Process, rank: RankStack) -> bool | None:
    """None where nothing shows the device."""
    has_gpu = process.may_use_gpu or rank.gpu_util_pct is not None
    return True if has_gpu else False if process.has_group else None


def line_text(pid: int, frame: stacks.Frame) -> str:
    """As the process sees the file, which may be inside its container."""
    path = Path(f"/proc/{pid}/root{Path(link(pid, 'cwd') or '/', frame.file)}")
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            return masked_source(linecache.getline(str(path), frame.line).strip())[:LONGEST_LINE]
    return ""


def in_worker(stack: Stack) -> Stack:
    """A loader worker's frames, without those of the rank that forked it. Empty for any other process."""
    loop = next((at for at, frame in enumerate(stack) if frame.function == "_worker_loop"), -1)
    return stack[: loop + 1]


def fetches(stack: Stack) -> bool:
    return any(frame.file.endswith(_FETCHES) for frame in stack)


def try_dump(pid: int) -> py_spy.Dump:
    for _ in range(TRIES - 1):
        with contextlib.suppress(py_spy.Unreadable):
            return py_spy.dump(pid)
    return py_spy.dump(pid)
