"""Finds the last checkpoint that was saved while training was sound, and that still holds that state."""

import heapq
import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from dmon.health.alerts.nan_lead_up import blow_up_step
from dmon.health.results import Alert, Diagnosis, SoundCheckpoint
from dmon.model.attempt import Attempt
from dmon.model.curve import Curve
from dmon.model.reading.parsed_log import ParsedLog
from dmon.model.reading.rank_process import RankProcess
from dmon.model.run_at import RunAt
from parsers import names

# The Trainer's folder is one checkpoint, whichever of its files the log names.
_TRAINER_FOLDER = re.compile(r"(.*(?<![^/])checkpoint-\d+)/.*")
# A file server may set a file's time once more after it is closed.
MTIME_SLACK_S = 2.0


@dataclass(frozen=True)
class _Save:
    """One file that a rank has written. The last four are as in its record."""

    step: int
    rank: int
    path: str
    weights: bool | None = None
    finite: bool | None = None
    inode: int | None = None
    mtime: float | None = None

    @property
    def checkpoint(self) -> str:
        return folder[1] if (folder := _TRAINER_FOLDER.fullmatch(self.path)) else self.path


def last_sound_checkpoint(
    at: RunAt, alerts: list[Alert], found: Diagnosis | None = None
) -> SoundCheckpoint | None:
    # The paths that later saves have overwritten.
    later: set[str] = set()
    for attempt in reversed(at.attempts):
        blow_ups = [*_blow_ups(at, alerts, attempt, found), *_collapses(alerts)]
        for step, group in groupby(_saves_in(at, attempt), lambda save: save.step):
            files = sorted(group, key=lambda save: save.rank)
            parts = [each for each in files if each.weights is not False or each.checkpoint != each.path]
            kept = [each for each in parts if each.path not in later and not any(step in b for b in blow_ups)]
            for save in kept if kept and _was_sound(at, alerts, attempt, step, parts) else ():
                if not (at.is_latest and _has_changed(save)):
                    return SoundCheckpoint(step, save.checkpoint)
            later.update(each.path for each in files)
    return None


def _blow_ups(at: RunAt, alerts: list[Alert], attempt: Attempt, found: Diagnosis | None) -> Iterator[range]:
    """The steps in which the loss grew until a NaN that has lasted, or that has ended the job."""
    if not len(steps := at.attempt_curve(attempt=attempt).step):
        return
    own = (each for each in alerts if each.kind == "nan_loss" and each.attempt == attempt.number)
    nan_steps = {each.step for each in own if each.end_step is None or each.end_step >= steps[-1]}
    if found and found.cause == "nan_loss" and attempt is at.attempt:
        nan_steps.add(int(steps[-1]) + 1)
    for step in nan_steps:
        if (began := blow_up_step(attempt, step)) is not None:
            yield range(began, step + 1)


def _collapses(alerts: list[Alert]) -> Iterator[range]:
    for alert in alerts:
        if alert.kind == "metric_collapse":
            yield range(alert.step, alert.end_step or sys.maxsize)


def _saves_in(at: RunAt, attempt: Attempt) -> Iterator[_Save]:
    """Newest first, and only as far as they are asked for."""
    logged = [_logged(at, attempt, proc) for proc in attempt.procs.values() if proc.checkpoints]
    printed = (
        [] if attempt.procs else [_printed(at, attempt, each) for each in at.run.job_of(attempt).parsed_logs]
    )
    return heapq.merge(*logged, *printed, key=lambda save: -save.step)


def _logged(at: RunAt, attempt: Attempt, proc: RankProcess) -> Iterator[_Save]:
    """With the paths that they have been moved to. What follows a step belongs to the moment of that step."""
    last_step = at.moment.step_in(attempt)
    until = at.moment.time - proc.clock_offset if last_step == math.inf else math.inf
    moves = {(m.saved_step, m.path): m.to for m in proc.moves if m.step <= last_step and m.time <= until}
    for saved in reversed(proc.checkpoints):
        if saved.step <= last_step and saved.time <= until:
            path: str | None = saved.path
            while path and (saved.step, path) in moves:
                path = moves.pop((saved.step, path))
            if path:
                yield _Save(
                    saved.step, proc.rank, path, saved.weights, saved.finite, saved.inode, saved.mtime
                )


def _printed(at: RunAt, attempt: Attempt, parsed: ParsedLog) -> Iterator[_Save]:
    """A save that is only announced counts once the job has trained on."""
    steps = at.attempt_curve(attempt=attempt).step
    if not len(steps) or at.run.facts.step_unit not in (None, "step"):
        return
    is_whole = at.moment.step_in(attempt) == at.moment.time == math.inf
    for saved in reversed(parsed.printed_saves):
        counts = saved.step < steps[-1] or (saved.is_done and (is_whole or saved.step == steps[-1]))
        if counts and parsed.attempt_at(saved.line) == attempt.own_number:
            yield _Save(saved.step, 0, saved.path)


def _was_sound(at: RunAt, alerts: list[Alert], attempt: Attempt, step: int, files: list[_Save]) -> bool:
    loss, flags = at.attempt_curve(names.LOSS, attempt), {each.finite for each in files}
    # Finite weights stay sound while a loss scaler skips their updates.
    if False in flags or (True not in flags and any(_covers(at, alert, attempt, step) for alert in alerts)):
        return False
    after = int(loss.step.searchsorted(step, "right"))
    if after and not np.isfinite(loss.mean[after - 1 :]).any():
        return False
    if True in flags or (after < len(loss) and _is_finite_anywhere(attempt, loss[after : after + 1])):
        return True
    # A step's own update may have spoiled the weights, which only its gradient norm or the next loss shows.
    norm = at.attempt_curve(names.GRAD_NORM, attempt).between(step, step + 1).last
    if after < len(loss) and loss.step[after] == step + 1:
        return norm is not None and math.isfinite(norm)
    return norm is None or math.isfinite(norm)


def _is_finite_anywhere(attempt: Attempt, reading: Curve) -> bool:
    """One rank's finite loss shows that the weights were still good."""
    own = (attempt.source_of(rank, names.LOSS, reading.step[0]) for rank in attempt.tables)
    return math.isfinite(reading.mean[0]) or any(source and math.isfinite(source[2]) for source in own)


def _covers(at: RunAt, alert: Alert, attempt: Attempt, step: int) -> bool:
    """Whether it was saved during a lasting NaN that the loss does not show."""
    if alert.kind != "nan_loss" or alert.metric in (None, names.LOSS) or alert.attempt != attempt.number:
        return False
    has_lasted = alert.end_step is None or alert.end_step >= at.attempt_curve(attempt=attempt).step[-1]
    return alert.step <= step and has_lasted


def _has_changed(save: _Save) -> bool:
    """Whether it has been removed or written again since. Only a disk that has the job's folders can tell."""
    if save.inode is None:
        return False
    with suppress(OSError, ValueError):
        path = Path(save.path)
        if not path.exists():
            return path.is_absolute() and any(
                each.exists() for each in Path(save.checkpoint).parents[:-2][:2]
            )
        return save.mtime is not None and path.stat().st_mtime > save.mtime + MTIME_SLACK_S
    return False
