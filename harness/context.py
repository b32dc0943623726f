"""What one rank knows. The launching side makes it, and the training side reports through it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from harness.options import Options
from harness.placement import Placement
from harness.records import Log
from harness.signals import Signals

if TYPE_CHECKING:
    from torch.distributed import Store

Phase = Literal[
    "startup", "data", "forward", "backward", "sync", "optimizer", "eval", "checkpoint", "compile"
]

# How long a continued run's first record waits for `harness.log(step=)` to say which step it was.
RENUMBER_S = 2.0


@dataclass(slots=True)
class Progress:
    """Written by the training thread with plain assignments, and read by the heartbeat."""

    # Optimizer steps done in the whole run. It starts at the last step that earlier attempts logged.
    step: int = 0
    # True once `harness.resume` or `harness.log(step=)` has set the step, which no guess may then replace.
    step_is_told: bool = False
    steps_this_attempt: int = 0
    phase: Phase = "startup"
    # Goes up with each batch fetched and each forward call, which tells a long evaluation from a hang.
    work: int = 0


@dataclass
class Context:
    options: Options
    placement: Placement
    run_dir: Path
    attempt: int
    log: Log
    signals: Signals
    open_store: Callable[[], Store]
    progress: Progress = field(default_factory=Progress)
    # Called on the training thread after each step's record is queued.
    on_step_end: list[Callable[[], None]] = field(default_factory=list)
    # Called on the training thread when the script asks for its next training batch. The step before
    # is then whole, scheduler and counters included, so this is where `harness.resume` saves.
    on_next_batch: list[Callable[[], None]] = field(default_factory=list)
    # Parts of the harness with a state of their own that `harness.resume` keeps for each rank, such as
    # the place in the data. Each has state_dict() and load_state_dict().
    resumable: dict[str, Any] = field(default_factory=dict)
    # The harness's own process groups, whose collectives the heartbeat counts beside torch's known ones.
    groups: list[Any] = field(default_factory=list)
    gpu_uuid: str | None = None
    # True once the script has returned or exited with 0.
    clean_exit: bool = False
    _first_step: int = 0
    _step_settled: threading.Event = field(default_factory=threading.Event)

    @cached_property
    def store(self) -> Store:
        """Shared by all ranks, and empty at the start of each attempt. For the training thread."""
        return self.open_store()

    def end_step(self, **fields: object) -> None:
        """Count one optimizer step and log it, with the fields of the `step` record."""
        progress = self.progress
        progress.step += 1
        progress.steps_this_attempt += 1
        if progress.steps_this_attempt == 1 and not progress.step_is_told:
            self._first_step = progress.step
            self.log.write("step", step=self._settled_first_step, **fields)
        else:
            if progress.steps_this_attempt == 2:
                self.settle_step()
            self.log.write("step", step=progress.step, **fields)
        for callback in self.on_step_end:
            callback()

    def tell_step(self, step: int) -> None:
        """Take the script's word for the steps done. Once under way, the count never goes back."""
        progress = self.progress
        is_early = progress.steps_this_attempt <= 1 and not progress.step_is_told
        # A difference of one is only a loop that counts from 0, or that logs before it steps.
        if step > progress.step + 1 or (is_early and step < progress.step - 1):
            progress.step, progress.step_is_told = step, True
            if is_early:
                self._first_step = max(step, 1)
        if is_early and progress.steps_this_attempt:
            self.settle_step()

    def settle_step(self) -> None:
        self._step_settled.set()

    def _settled_first_step(self) -> int:
        self._step_settled.wait(RENUMBER_S)
        return self._first_step


# This process's context: None under plain `python`, and in a loader's worker.
current: Context | None = None
