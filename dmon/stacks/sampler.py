"""Samples one rank and its loader workers through py-spy, and sums the time by the user's own line."""

import contextlib
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import psutil

from dmon.health.stacks import Frame, is_library, is_torch, own_frame
from dmon.profile.values import SourceLine, Wait
from dmon.stacks import py_spy
from dmon.stacks.looks import SOURCE_S, fetches, in_worker, line_text, try_dump, uses_gpu
from dmon.stacks.places import LOADER_FILE, place_of, wait_of
from dmon.stacks.processes import Process
from dmon.stacks.threads import map_until
from dmon.stacks.values import RankStack, Sampled, SampledLine, Stack

# With 1,500 samples, a share's standard error is at most 1.3 points. Longer looks take fewer a second.
LOOKS_PER_S, MOST_LOOKS = 300, 3000
# Workers take turns of this length, since they are many, and most last only for an epoch.
WORKER_S = 1
NO_WORKER_WAIT_S = 0.1
# A worker may be seen before it has reached its loop.
WORKER_TRIES = 3
# Bounds a node's answer. A line further down has under 1% of the time.
MAX_LINES = 100
# The first that any frame matches. Data sets call modules, and so does a checkpointed backward pass.
_PHASES = {
    "checkpoint": re.compile(r"torch/serialization\.py|torch/distributed/checkpoint/"),
    "data": re.compile(LOADER_FILE),
    "backward": re.compile(r"torch/autograd/(?:__init__|graph)\.py"),
    "forward": re.compile(r"torch/nn/modules/module\.py:\S*_call_impl"),
}
_OPTIMIZER_FILE = "torch/optim/"
T = TypeVar("T")


class _Part(NamedTuple):
    """The samples of one stack."""

    frame: Frame
    share: float
    phase: str | None
    wait: Wait | None
    place: str


class RankSampler:
    """As `RankWatch`: `run` may block for ever, and `result` gives what has been seen until then."""

    def __init__(self, process: Process, seconds: int, ranks: set[int]) -> None:
        self._process, self._seconds, self._ranks = process, seconds, ranks
        self._rate = max(min(LOOKS_PER_S, MOST_LOOKS // seconds), 1)
        self._stacks: Counter[Stack] = Counter()
        self._worker_stacks: list[Stack] = []
        self._texts: dict[Frame, str] = {}
        self._problem = "py-spy did not answer"

    def run(self) -> None:
        pid, ended = self._process.pid, threading.Event()
        threading.Thread(target=self._sample_workers, args=(ended,), daemon=True).start()
        thread_id = pid
        with contextlib.suppress(py_spy.Unreadable):  # A stack that changes fast may never be read whole.
            thread_id = try_dump(pid).thread_id or pid
        try:
            threads = py_spy.record(pid, self._seconds, self._rate)
            self._stacks = Counter(_training_thread(threads) or py_spy.of_thread(threads, thread_id))
            self._problem = "py-spy recorded nothing"
        except py_spy.Unreadable as error:
            self._problem = str(error)
        ended.set()
        frames = {_own_line(stack) for stack in (*self._stacks, *self._worker_stacks)}
        map_until(time.monotonic() + SOURCE_S, self._read_lines, [frames])

    def result(self, rank: RankStack) -> RankStack:
        if not (samples := self._stacks.total()):
            return replace(rank, problem=self._problem)
        on_gpu = bool(uses_gpu(self._process, rank))
        by_frame = defaultdict(list)
        for part in self._parts(on_gpu):
            by_frame[part.frame].append(part)
        lines = sorted(map(self._line, by_frame.values()), key=lambda each: -each.line.share)[:MAX_LINES]
        missed = max(1 - samples / (self._rate * self._seconds), 0)
        return replace(rank, sampled=Sampled(samples, missed, on_gpu, tuple(lines)))

    def _read_lines(self, frames: set[Frame]) -> None:
        for frame in frames:
            self._texts[frame] = line_text(self._process.pid, frame)

    def _sample_workers(self, ended: threading.Event) -> None:
        misses: Counter[int] = Counter()
        while not ended.wait(NO_WORKER_WAIT_S):
            for pid in self._below(self._process.pid):
                if misses[pid] < WORKER_TRIES and not ended.is_set():
                    misses[pid] += not self._sample_worker(pid)

    def _sample_worker(self, pid: int) -> bool:
        """Whether it is one."""
        with contextlib.suppress(py_spy.Unreadable):
            if in_worker(py_spy.dump(pid).stack):
                stacks = py_spy.of_thread(py_spy.record(pid, WORKER_S, LOOKS_PER_S), pid)
                self._worker_stacks += filter(None, map(in_worker, stacks))
                return True
        return False

    def _below(self, pid: int) -> Iterator[int]:
        """Lightning's first rank is the parent of the others, whose workers are not its own."""
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(pid).children():
                if child.pid not in self._ranks:
                    yield child.pid
                    yield from self._below(child.pid)

    def _parts(self, on_gpu: bool) -> Iterator[_Part]:
        """The wait for workers goes to the lines at which they fetch, as far as they were that busy."""
        samples, seen = self._stacks.total(), list(self._worker_stacks)
        waited = sum(count for stack, count in self._stacks.items() if _awaits_workers(stack)) / samples
        fetching = Counter(_own_line(stack) for stack in seen if fetches(stack))
        # Workers that are mostly idle are not what it waits for. It may be starting them, or copying batches.
        explained = min(waited, fetching.total() / len(seen)) if seen else 0.0
        own = {frame: n / fetching.total() * explained for frame, n in fetching.items() if _is_own(frame)}
        yield from (_Part(frame, share, "data", "worker", "host") for frame, share in own.items() if share)
        for stack, count in self._stacks.items():
            frame, share = _own_line(stack), count / samples
            share *= max(1 - sum(own.values()) / waited, 0) if _awaits_workers(stack) else 1
            text = self._texts.get(frame, "")
            wait = wait_of(stack, text, on_gpu)
            place = place_of(stack, text if frame[:2] == stack[0][:2] else "", None, None, on_gpu, False)
            yield _Part(frame, share, "sync" if wait == "ranks" else _phase(stack), wait, place)

    def _line(self, parts: list[_Part]) -> SampledLine:
        frame, share = parts[0].frame, sum(part.share for part in parts)
        phase, wait = (
            _mostly([(p.phase, p.share) for p in parts]),
            _mostly([(p.wait, p.share) for p in parts]),
        )
        works, unclear = (sum(p.share for p in parts if p.place == place) for place in ("host", "unclear"))
        line = SourceLine(*frame, share, self._texts.get(frame) or None, phase, wait)
        return SampledLine(line, works, works + unclear)


def _training_thread(threads: dict[str, list[Stack]]) -> list[Stack]:
    """The one that calls `backward()` or the optimizer, if any does. The main one may only wait for it."""

    def trains(stacks: list[Stack]) -> int:
        counts = Counter(stacks).items()
        return sum(n for s, n in counts if _phase(s) in ("backward", "optimizer") and _is_own(own_frame(s)))

    most = max(threads.values(), key=trains, default=[])
    return most if trains(most) else []


def _own_line(stack: Stack) -> Frame:
    """A comprehension is part of the function around it. py-spy may give `Class.run.<locals>.<genexpr>`."""
    own = own_frame(stack)
    names = next(frame for frame in reversed(stack) if frame[:2] == own[:2]).function.split(".")
    return own._replace(function=next((name for name in reversed(names) if name.isidentifier()), names[-1]))


def _is_own(frame: Frame) -> bool:
    return not is_library(frame.file)


def _awaits_workers(stack: Stack) -> bool:
    return any(frame.function.endswith("_get_data") and is_torch(frame.file) for frame in stack)


def _phase(stack: Stack) -> str | None:
    """An optimizer may call the whole step as its closure, so it counts only below the user's line."""
    names = " ".join(f"{frame.file}:{frame.function}" for frame in stack)
    called = stack[: stack.index(own_frame(stack))]
    steps = any(_OPTIMIZER_FILE in frame.file for frame in called)
    return next(
        (name for name, mark in _PHASES.items() if mark.search(names)), "optimizer" if steps else None
    )


def _mostly(shares: list[tuple[T, float]]) -> T | None:
    """The value that has more than half of the whole."""
    sums: defaultdict[T, float] = defaultdict(float)
    for value, share in shares:
        sums[value] += share
    return next((value for value, share in sums.items() if share > sum(sums.values()) / 2), None)
