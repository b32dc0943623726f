"""A rank's signs of life: what it is doing, whether it gets anywhere, and the state of its GPU."""

import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import Any

from dmon.probes.gpus import read_gpu
from harness.context import Context
from harness.link import Note
from harness.script import is_harness_frame

TICK_S = 0.5
BEAT_S = 2.0
GPU_EVERY_S = 5.0
OVERDUE_S = 5.0
# The innermost frames say where a rank is, and deep recursion must not swell every beat.
MAX_FRAMES = 60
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
# Written to files in one tick, this much is a save of some kind, and no loop that merely logs.
SAVING_BYTES = 1 << 18


class Heartbeat:
    def __init__(self, context: Context, tell: Callable[[Note], None]) -> None:
        self._context = context
        self._tell = tell
        self._stopped = threading.Event()
        self._work = (0, 0)
        self._written = _bytes_written()
        self._step_ended_at = time.monotonic()
        self._step_s = 0.0
        self._thread = threading.Thread(target=self._run, name="harness-heartbeat", daemon=True)
        self._thread.start()
        # Apart from the beats, because a failing GPU can keep its driver from answering.
        threading.Thread(target=self._read_gpu, name="harness-gpu", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(BEAT_S)

    def _run(self) -> None:
        beat_at, moving = time.monotonic(), False
        while not self._stopped.wait(TICK_S):
            phase = self._phase()
            moved = self._has_moved(phase)
            moving |= moved
            # The launcher's hang timer starts with the first MOVED, which leaves start-up out of it.
            self._tell(Note.MOVED if moved and self._context.progress.steps_this_attempt else Note.ALIVE)
            if time.monotonic() - beat_at >= BEAT_S:
                self._beat(phase, moving)
                beat_at, moving = time.monotonic(), False

    def _phase(self) -> str:
        # Any thread, since a backward graph is compiled on autograd's.
        files = {name for frame in sys._current_frames().values() for name in _files(frame)}
        if any(name.endswith(COMPILERS) for name in files):
            return "compile"
        return self._context.progress.phase

    def _has_moved(self, phase: str) -> bool:
        progress, now = self._context.progress, time.monotonic()
        work, written = (progress.steps_this_attempt, progress.work), _bytes_written()
        if steps := work[0] - self._work[0]:
            self._step_s = (now - self._step_ended_at) / steps if self._work[0] else 0.0
            self._step_ended_at = now
        is_saving = phase == "checkpoint" or any(
            saver in name for name in _files(_main_frame()) for saver in SAVERS
        )
        wrote = written[0] > self._written[0] and is_saving
        wrote_much = written[1] - self._written[1] >= SAVING_BYTES
        moved = work != self._work or phase == "compile" or wrote or wrote_much
        self._work, self._written = work, written
        return moved

    def _beat(self, phase: str, moving: bool) -> None:
        context = self._context
        is_overdue = time.monotonic() - self._step_ended_at >= self._step_s + OVERDUE_S
        out = context.run_dir / f"rank{context.placement.rank}.out"
        context.log.write_ahead(
            "beat",
            step=context.progress.step,
            phase=phase,
            moving=moving,
            collectives=_collectives(context.groups),
            stack=_stack() if is_overdue else None,
            out_bytes=lambda: out.stat().st_size if out.exists() else None,
        )

    def _read_gpu(self) -> None:
        while not self._stopped.wait(GPU_EVERY_S if self._context.gpu_uuid else TICK_S):
            if self._context.gpu_uuid and (reading := read_gpu(self._context.gpu_uuid)):
                self._context.log.write_ahead("gpu", host=socket.gethostname(), **asdict(reading))


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _files(frame: FrameType | None) -> list[str]:
    return [] if frame is None else [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]


def _stack() -> str:
    """The main thread's. It reads no source file, since that disk may be the very thing that hangs."""
    frames = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in traceback.walk_stack(_main_frame())
        if not is_harness_frame(frame.f_code.co_filename)
    ]
    return "".join(reversed(frames[:MAX_FRAMES]))


def _bytes_written() -> tuple[int, int]:
    """By the main thread to anything, and by the whole process to files, as Linux counts them."""
    try:
        main = Path(f"/proc/self/task/{threading.main_thread().native_id}/io").read_text().split()
        whole = Path("/proc/self/io").read_text().split()
        return int(main[main.index("wchar:") + 1]), int(whole[whole.index("write_bytes:") + 1])
    except (OSError, ValueError):
        return 0, 0


def _collectives(own_groups: list[Any]) -> int | None:
    """Entered so far, over all groups. Leans on `_world.pg_map` and `_get_sequence_number_for_group`."""
    try:
        known = sys.modules["torch.distributed.distributed_c10d"]._world.pg_map
        groups = {id(group): group for group in (*known, *own_groups)}.values()
        return sum(group._get_sequence_number_for_group() for group in groups) if groups else None
    except (KeyError, AttributeError, RuntimeError):  # Still importing, or a backend that keeps no count.
        return None
