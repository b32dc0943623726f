"""Times a rank's work on its GPU, and knows how far that GPU is.

The host only launches kernels and collectives, and may be many steps ahead of them. So each mark is a CUDA
event in the training stream, and a thread waits for the events in turn. The one that it waits for tells
what the GPU is doing.

The thread calls `synchronize`, and never `query`, which holds the GIL: a driver that stops answering would
then stop the heartbeats of a rank that only waits. For the same reason events are reused, never destroyed.
"""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from traceback import walk_stack
from typing import Any

import torch

from harness import frames
from harness.observe.clock import Clock, Duration
from harness.observe.recorder import Progress
from harness.patching import failed_probes, probe, uncompiled

# The thread sleeps this long once it has caught up, so that it takes the GIL for many events at once.
POLL_S = 0.1
# After this long with no mark, the thread records an event of its own, to tell an idle GPU from a busy one.
QUIET_S = 2.0
# How long the end of a process waits for a GPU that has not reached the thread's event.
STOP_S = 1.0

Stack = list[tuple[str, int, str]]


@dataclass(slots=True)
class Mark:
    """A CUDA event, and what the host was launching just before it."""

    event: Any
    launched: float
    step: int
    phase: str
    # Where the script was, if the event ends a wait for other ranks.
    wait_stack: Stack | None
    since: "Mark | float | None" = None
    total: Duration | None = None
    # When the GPU passed it, on the scale of `perf_counter`.
    passed: float | None = None


class GpuClock(Clock):
    """`stream` is the training stream. `lock` is held throughout a CUDA graph's capture."""

    def __init__(self, progress: Progress, stream: torch.cuda.Stream, lock: threading.Lock) -> None:
        self._progress, self.stream, self._lock = progress, stream, lock
        # Called for each wait for other ranks.
        self.on_wait: Callable[[], None] = lambda: None
        self._launch = uncompiled(self._launch_event)
        self._pending: deque[Mark] = deque()
        self._spare_events: list[Any] = []
        self._latest: Mark | None = None
        self._last_passed: Mark | None = None
        self._awaited: Mark | None = None
        # The latest mark at the time when the GPU was last seen to have nothing to do.
        self._idle_after: Mark | None = None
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
        latest = self._latest

        def seconds() -> float | None:
            whole = math.nan if _wait_for(latest) is None else sum(total.seconds for total in totals)
            return None if math.isnan(whole) else whole

        return seconds if totals else None

    def wall_time(self) -> Callable[[], float]:
        """When the GPU passes the latest mark, in Unix seconds."""
        latest, offset = self._latest, time.time() - perf_counter()
        return lambda: (_wait_for(latest) or perf_counter()) + offset

    def position(self, with_stack: bool) -> dict[str, Any]:
        mark = self._awaited
        if "GPU clock" in failed_probes:
            return {}
        if mark is None:
            return {"gpu_state": "idle"} if self._idle_after is self._latest else {}
        state = "busy" if mark.wait_stack is None else "waiting"
        stack = frames.format_stack(mark.wait_stack) if mark.wait_stack and with_stack else None
        return {"step": mark.step, "phase": mark.phase, "gpu_state": state, "wait_stack": stack}

    @probe("GPU clock")
    def _launch_event(self, since: Any, total: Duration | None) -> Mark | None:
        # A capture runs nothing, and an event in a graph would be recorded again at each replay.
        if torch.cuda.is_current_stream_capturing():
            return self._latest
        mark = self._record(self._spare_events.pop() if self._spare_events else _new_event())
        mark.since, mark.total = since, total
        self._pending.append(mark)
        self._latest = mark
        if mark.wait_stack is not None:
            self.on_wait()
        return mark

    def _record(self, event: Any) -> Mark:
        progress = self._progress
        stack = _stack_to_script(progress.thread) if progress.phase == "sync" else None
        mark = Mark(event, perf_counter(), progress.step, progress.phase, stack)
        event.record(self.stream)
        return mark

    @probe("GPU clock")
    def _run(self) -> None:
        # A new thread's device is GPU 0, on which its first CUDA call would make a context.
        with self._lock:
            torch.cuda.set_device(self.stream.device)
        own_event, active_at = _new_event(), perf_counter()
        while not self._stopped.wait(POLL_S):
            if self._pending:
                for _ in range(len(self._pending)):
                    self._pass(self._pending.popleft())
            elif perf_counter() - active_at >= QUIET_S:
                self._wait_until_idle(own_event)
            else:
                continue
            self._awaited, active_at = None, perf_counter()

    def _pass(self, mark: Mark) -> None:
        with self._lock:
            self._awaited, before = mark, self._last_passed
            mark.event.synchronize()
            passed = perf_counter()
            if before is not None and before.passed is not None:
                # The bounds take out the error of the first mark, and the drift between the two clocks.
                by_gpu = before.passed + before.event.elapsed_time(mark.event) / 1000
                passed = min(max(by_gpu, before.passed, mark.launched), passed)
                self._spare_events.append(before.event)
        if mark.total is not None:
            since = mark.since.passed if isinstance(mark.since, Mark) else mark.since
            mark.total.seconds += math.nan if since is None else max(passed - since, 0.0)
        mark.since, mark.passed, self._last_passed = None, passed, mark
        self._progress.work += 1

    def _wait_until_idle(self, event: Any) -> None:
        with self._lock:
            latest, mark = self._latest, self._record(event)
            # If the host has moved on meanwhile, this event may stand in another phase than it says.
            if not self._pending:
                self._awaited, self._idle_after = mark, None
                event.synchronize()
                self._idle_after = latest


def _new_event() -> Any:
    """A blocking event lets its waiter sleep, where any other would keep a core busy."""
    return torch.cuda.Event(enable_timing=True, blocking=True)


def _wait_for(mark: Mark | None) -> float | None:
    """On the log's thread, which makes no CUDA call."""
    while mark is not None and mark.passed is None and "GPU clock" not in failed_probes:
        time.sleep(POLL_S / 2)
    return None if mark is None or "GPU clock" in failed_probes else mark.passed


def _stack_to_script(thread: int) -> Stack:
    """Innermost first, and up to the script's innermost frame."""
    stack = []
    for frame, line in walk_stack(sys._current_frames().get(thread)):
        stack.append((frame.f_code.co_filename, line, frame.f_code.co_name))
        if frames.is_script(frame.f_code.co_filename):
            break
    return stack
