"""One rank's log, from its `start` record to its `end`, and the step count that its records share."""

import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from harness.jsonl.appender import CLOSE_TIMEOUT_S, OnError
from harness.jsonl.masking import mask
from harness.jsonl.writer import FORMAT_VERSION, LogWriter
from harness.observe.clock import Clock
from harness.rank_info import RankInfo

Phase = Literal[
    "startup", "data", "forward", "backward", "sync", "optimizer", "eval", "checkpoint", "compile", "other"
]

# How long a continued run's first record waits for `harness.log(step=)` to say which step it was.
RENUMBER_S = 2.0
# A script can reach its last line while its GPU is many steps behind.
FINISH_TIMEOUT_S = 120.0


@dataclass(slots=True)
class Progress:
    """How far the rank is. The training thread assigns to it, and the heartbeat reads it."""

    # Optimizer steps done in the whole run. It starts at the last step that earlier attempts logged.
    step: int = 0
    # True once `harness.resume` or `harness.log(step=)` has set the step, which no guess may then replace.
    step_is_known: bool = False
    steps_this_attempt: int = 0
    phase: Phase = "startup"
    # In the forward phase: the model's last call has returned.
    is_after_model: bool = False
    # Goes up with each batch, forward call and CUDA event passed, which tells a long evaluation from a hang.
    work: int = 0
    thread: int = field(default_factory=threading.get_ident)
    clock: Clock = field(default_factory=Clock)

    def enter(self, phase: Phase) -> Phase:
        """Gives the phase before. Code that has just marked the clock assigns to `phase` instead."""
        if phase != self.phase and threading.get_ident() == self.thread:
            self.clock.mark()
        before, self.phase = self.phase, phase
        return before


class Recorder:
    """What all probes of a process write through. Records that come before `start` are held for it."""

    def __init__(self, argv: list[str], log: LogWriter) -> None:
        self.log, self.progress, self.rank = log, Progress(), RankInfo()
        # Called before a rank's first records. `attach` sets it, since it learns the rank late.
        self.ensure_started: Callable[[], object] = lambda: None
        self.before_end: list[Callable[[], None]] = []
        # Hears of the error, if any, with which the script itself has ended the rank.
        self.on_failure: Callable[[BaseException | None], None] = lambda error: None
        # Process groups that torch does not list, whose collectives the heartbeat counts too.
        self.private_groups: list[Any] = []
        self.ram_bytes: int | None = None
        self._argv, self._first_step = argv, 0
        self._first_step_is_final = threading.Event()

    def start(self, rank: RankInfo, run_dir: Path, last_step: int, on_error: OnError, **fields: Any) -> None:
        self.rank, self.path = rank, run_dir / f"rank{rank.rank}.jsonl"
        if not self.progress.step_is_known:
            self.progress.step = last_step
        self.log.open(self.path, on_error, "start", **self.start_fields(), **fields)

    def start_fields(self) -> dict[str, Any]:
        place = {"rank": self.rank.rank, "world_size": self.rank.world_size, "host": socket.gethostname()}
        process = {"pid": os.getpid(), "job_id": os.environ.get("SLURM_JOB_ID"), "argv": mask(self._argv)}
        return {"v": FORMAT_VERSION, **place, **process, **self.log.start_fields}

    def end(self, status: str, code: int | None, signal: str | None, error: BaseException | None) -> None:
        """With an empty status, another process logs the end."""
        self._first_step_is_final.set()
        self.log.drain(FINISH_TIMEOUT_S if status in ("finished", "") else CLOSE_TIMEOUT_S)
        if status in ("failed", "") and not signal:
            self.on_failure(error)
        for callback in self.before_end:
            callback()
        field = None if error is None else import_module("harness.tracebacks").describe(error, self._argv)
        if status:
            self.log.write_now("end", status=status, exit_code=code, signal=signal, error=field)
        self.log.close()

    def write_step(self, fields: dict[str, Any]) -> None:
        """Count one optimizer step and log it, with the fields of the `step` record."""
        progress = self.progress
        progress.step += 1
        progress.steps_this_attempt += 1
        if may_change := progress.steps_this_attempt == 1 and not progress.step_is_known:
            self._first_step = progress.step
        elif progress.steps_this_attempt == 2:
            self._first_step_is_final.set()
        step = self._final_first_step if may_change else progress.step
        self.log.add({"event": "step", "time": time.time(), "step": step, **fields})

    def set_step(self, step: int) -> None:
        """Use the script's own count of steps done. After the first step, the count never goes back."""
        progress = self.progress
        is_early = progress.steps_this_attempt <= 1 and not progress.step_is_known
        # A difference of one is only a loop that counts from 0, or that logs before it steps.
        if step > progress.step + 1 or (is_early and step < progress.step - 1):
            progress.step, progress.step_is_known = step, True
            if is_early:
                self._first_step = max(step, 1)
        if is_early and progress.steps_this_attempt:
            self._first_step_is_final.set()

    def _final_first_step(self) -> int:
        self._first_step_is_final.wait(RENUMBER_S)
        return self._first_step


# None in a process that is not observed, as a loader's worker is not.
current: Recorder | None = None
os.register_at_fork(after_in_child=lambda: globals().update(current=None))
