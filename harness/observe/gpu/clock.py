"""Times a rank's work on its GPU, and knows how far that GPU is.

The host only launches kernels and collectives, and may be many steps ahead of them. So each mark is a CUDA
event in the training stream, which a thread polls. The first one that the GPU has not reached tells what the
GPU is doing. Events are reused, since destroying one can wait for the driver.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from harness import frames
from harness.observe.clock import Clock, Duration
from harness.observe.recorder import Progress
from harness.patching import failed_probes, probe, uncompiled

POLL_S = 0.1
# After this long with no mark, the stream is asked whether kernels that were launched since still run.
QUIET_S = 1.0
# How long the end of a process waits for a driver that does not answer the thread.
STOP_S = 1.0

Stack = list[tuple[str, int, str]]


@dataclass(slots=True)
class Mark:
    """A CUDA event, and what the host was launching just before it."""

    event: Any
    # The latest time at which the GPU is known not to have passed it.
    not_before: float
    step: int
    phase: str
    # Where the script was, if the event ends a wait for other ranks.
    wait_stack: Stack | None
    since: "Mark | float | None" = None
    total: Duration | None = None
    # When the GPU passed it: in the GPU's seconds since the first mark, and on the scale of `perf_counter`.
    gpu_s: float = 0.0
    passed: float | None = None
    # The phase in the profile of the time before it, and the GPU's seconds in each since the first mark.
    counts_as: str = ""
    phases_s: dict[str, float] = field(default_factory=dict)

    def await_phases(self) -> dict[str, float] | None:
        return None if _wait_for(self) is None else self.phases_s


class GpuClock(Clock):
    """`stream` is the training stream. `lock` is held throughout a CUDA graph's capture."""

    def __init__(self, progress: Progress, stream: torch.cuda.Stream, lock: threading.Lock) -> None:
        self._progress, self.stream, self._lock = progress, stream, lock
        self.on_mark = progress.clock.on_mark
        # Called for each wait for other ranks.
        self.on_wait: Callable[[], None] = lambda: None
        self._launch = uncompiled(self._launch_event)
        self._pending: deque[Mark] = deque()
        self._spare_events: list[Any] = []
        self.latest: Mark | None = None
        self._last_passed: Mark | None = None
        self._awaited: Mark | None = None
        self._is_idle = False
        # What to add to the GPU's seconds to get the host's.
        self._offset = -math.inf
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="harness-gpu-clock", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Python aborts if a thread comes back from the driver while the interpreter shuts down."""
        self._stopped.set()
        self._thread.join(STOP_S)

    def mark(self, since: Any = None, total: Duration | None = None) -> Any:
        return self._launch(since, total)

    def read(self, *totals: Duration) -> Any:
        latest = self.latest

        def seconds() -> float | None:
            whole = math.nan if _wait_for(latest) is None else sum(total.seconds for total in totals)
            return None if math.isnan(whole) else whole

        return seconds if totals else None

    def wall_time(self) -> Callable[[], float]:
        """When the GPU passes the latest mark, in Unix seconds."""
        latest, offset = self.latest, time.time() - perf_counter()
        return lambda: (_wait_for(latest) or perf_counter()) + offset

    def position(self, with_stack: bool) -> dict[str, Any]:
        mark = self._awaited
        if "GPU clock" in failed_probes:
            return {}
        if mark is None:
            return {"gpu_state": "idle"} if self._is_idle else {}
        state = "busy" if mark.wait_stack is None else "waiting"
        stack = frames.format_stack(mark.wait_stack) if mark.wait_stack and with_stack else None
        return {"step": mark.step, "phase": mark.phase, "gpu_state": state, "wait_stack": stack}

    @probe("GPU idle time")
    def is_busy(self) -> bool | None:
        """Whether the training stream has work now. None where the lock would delay the answer."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            torch.cuda.set_device(self.stream.device)
            if self._last_passed:  # As in `_poll`.
                self._last_passed.event.synchronize()
            return not self.stream.query()
        finally:
            self._lock.release()

    @probe("GPU clock")
    def _launch_event(self, since: Any, total: Duration | None) -> Mark | None:
        # A capture runs nothing, and an event in a graph would be recorded again at each replay.
        if torch.cuda.is_current_stream_capturing():
            return self.latest
        mark = self._new_mark(self._spare_events.pop() if self._spare_events else _new_event())
        mark.since, mark.total, mark.counts_as = since, total, self.on_mark(perf_counter())
        mark.event.record(self.stream)
        self._pending.append(mark)
        self.latest = mark
        if mark.wait_stack is not None:
            self.on_wait()
        return mark

    def _new_mark(self, event: Any) -> Mark:
        progress = self._progress
        stack = _stack_to_script(progress.thread) if progress.phase == "sync" else None
        return Mark(event, perf_counter(), progress.step, progress.phase, stack)

    @probe("GPU clock")
    def _run(self) -> None:
        # A new thread's device is GPU 0, on which its first CUDA call would make a context.
        with self._lock:
            torch.cuda.set_device(self.stream.device)
        while not self._stopped.wait(POLL_S):
            with self._lock:
                self._poll()

    def _poll(self) -> None:
        last = self._last_passed
        if not self._pending and last and perf_counter() - last.not_before < QUIET_S:
            self._awaited, self._is_idle = None, False
            return
        # `query` holds the GIL, so a driver that does not answer it would stop the heartbeats of a rank that
        # only waits. `synchronize` lets go of the GIL, and else returns at once for an event that has passed.
        if last:
            last.event.synchronize()
        is_quiet = not self._pending
        for _ in range(len(self._pending)):
            mark, asked = self._pending[0], perf_counter()
            if not mark.event.query():
                mark.not_before, self._awaited, self._is_idle = asked, mark, False
                return
            self._pass(self._pending.popleft())
        self._is_idle = is_quiet and self.stream.query()
        self._awaited = self._new_mark(None) if is_quiet and not self._is_idle else None

    def _pass(self, mark: Mark) -> None:
        if before := self._last_passed:
            mark.gpu_s = before.gpu_s + max(before.event.elapsed_time(mark.event), 0.0) / 1000
            spent = before.phases_s.get(mark.counts_as, 0.0) + mark.gpu_s - before.gpu_s
            mark.phases_s = before.phases_s | {mark.counts_as: spent}
            self._spare_events.append(before.event)
        # Each mark bounds the offset from both sides, which also follows a drift between the two clocks.
        self._offset = min(max(self._offset, mark.not_before - mark.gpu_s), perf_counter() - mark.gpu_s)
        passed, since = mark.gpu_s + self._offset, mark.since
        if mark.total is not None and since is not None:
            mark.total.seconds += mark.gpu_s - since.gpu_s if isinstance(since, Mark) else passed - since
        mark.since, mark.passed, self._last_passed = None, passed, mark
        self._progress.work += 1


def _new_event() -> Any:
    return torch.cuda.Event(enable_timing=True)


def _wait_for(mark: Mark | None) -> float | None:
    """On the log's thread, which makes no CUDA call."""
    while mark is not None and mark.passed is None and "GPU clock" not in failed_probes:
        time.sleep(POLL_S / 2)
    return None if mark is None or "GPU clock" in failed_probes else mark.passed


def _stack_to_script(thread: int) -> Stack:
    """Innermost first, and up to the script's innermost frame."""
    # A thread may hold its own frames, and so need not read the rest of a deep stack at each wait.
    own = ((frame.f_code, frame.f_lineno, frame.f_lasti) for frame in frames.frames_of(thread))
    stack = []
    for code, line, _ in own if thread == threading.get_ident() else frames.stack_of(thread):
        stack.append((code.co_filename, line, code.co_name))
        if frames.is_script(code.co_filename):
            break
    return stack
