"""The `beat` records: what a rank is doing, and whether it makes progress."""

import threading
import time
from collections.abc import Callable

from dmon.probes import host
from dmon.probes.activity import ActivityProbe
from harness import collectives, frames
from harness.observe.recorder import Recorder
from harness.patching import probe

TICK_S = 0.5
BEAT_S = 2.0
# A beat carries the stack once a step has taken this much longer than the last one.
OVERDUE_S = 5.0
# A thread with one of these on its stack is compiling. Compiled code that merely runs has none of them.
COMPILERS = (
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/async_compile.py",
    "torch/_inductor/compile_fx.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/compiler.py",
    "triton/runtime/autotuner.py",
)
SAVERS = ("torch/serialization.py", "torch/distributed/checkpoint/", "safetensors/", "/shutil.py")
# A save may pause for this long, as in fsync, and for as long again as a disk this slow needs for its bytes.
SAVE_PAUSE_S, SLOW_DISK_BYTES_PER_S = 300.0, 5e6


class HeartbeatProbe:
    """A thread that runs until the recorder ends. `on_tick` hears whether the rank has made progress."""

    def __init__(self, recorder: Recorder, on_tick: Callable[[bool], None] = lambda _: None) -> None:
        self._recorder, self._on_tick, self._stopped = recorder, on_tick, threading.Event()
        self._work, self._written = (0, 0), host.main_thread_wrote()
        self._written_by_step, self._pause_ends, self._activity = self._written, 0.0, ActivityProbe()
        self._step_ended_at, self._step_s = time.monotonic(), 0.0
        recorder.ram_bytes, out = _ram_bytes(), recorder.path.with_suffix(".out")
        self._out_bytes = lambda: out.stat().st_size if out.exists() else None
        self._thread = threading.Thread(target=self._run, name="harness-heartbeat", daemon=True)
        self._thread.start()
        recorder.before_end += [self._stopped.set, lambda: self._thread.join(BEAT_S)]

    @probe("heartbeat")
    def _run(self) -> None:
        beat_at, moving = time.monotonic(), False
        while not self._stopped.wait(TICK_S):
            self._recorder.ram_bytes, phase = _ram_bytes(), self._phase()
            moved = self._has_moved(phase)
            moving |= moved
            # --hang-timeout counts from the first progress, which leaves start-up out of it.
            self._on_tick(moved and self._recorder.progress.steps_this_attempt > 0)
            if time.monotonic() - beat_at >= BEAT_S:
                self._beat(phase, moving)
                beat_at, moving = time.monotonic(), False

    def _phase(self) -> str:
        # Any thread, since a backward graph is compiled on autograd's.
        files = {code.co_filename for code, _, _ in frames.all_calls()}
        return "compile" if any(name.endswith(COMPILERS) for name in files) else self._recorder.progress.phase

    def _has_moved(self, phase: str) -> bool:
        progress, now = self._recorder.progress, time.monotonic()
        work, written = (progress.steps_this_attempt, progress.work), host.main_thread_wrote()
        if steps := work[0] - self._work[0]:
            self._step_s = (now - self._step_ended_at) / steps if self._work[0] else 0.0
            self._step_ended_at, self._written_by_step = now, self._written
        files = [code.co_filename for code, _, _ in frames.stack_of(threading.main_thread().ident)]
        if not (any(saver in file for file in files for saver in SAVERS) or phase == "checkpoint"):
            self._pause_ends = 0.0
        elif written > self._written or (phase == "checkpoint" and not self._pause_ends):
            self._pause_ends = now + SAVE_PAUSE_S + (written - self._written_by_step) / SLOW_DISK_BYTES_PER_S
        moved = work != self._work or phase == "compile" or now < self._pause_ends
        self._work, self._written = work, written
        return _is_at_work(self._activity, moved, work[0] > 0 and self._is_overdue(), files) or moved

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._step_ended_at >= self._step_s + OVERDUE_S

    def _beat(self, phase: str, moving: bool) -> None:
        is_overdue = self._is_overdue()
        progress = self._recorder.progress
        position = {} if phase == "compile" else progress.clock.position(is_overdue)
        self._recorder.log.write_now(
            "beat",
            **{"step": progress.step, "phase": phase} | position,
            moving=moving,
            activity=self._activity.latest,
            collectives=_collectives(self._recorder),
            stack=frames.main_stack_text() if is_overdue else None,
            out_bytes=self._out_bytes,
        )


_ram_bytes = probe("RAM")(host.ram_bytes)
_is_at_work = probe("activity")(ActivityProbe.is_at_work)


@probe("collective count")
def _collectives(recorder: Recorder) -> int | None:
    return collectives.count([*collectives.process_groups(), *recorder.private_groups])
