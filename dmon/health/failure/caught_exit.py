"""Finds the error that ended a rank's training under the harness, though its script then exited with 0."""

import contextlib
import re
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from dmon.health.failure.evidence import ERRORS, with_role
from dmon.health.failure.rank_output import bytes_between, findings_between, output_path
from dmon.model.reading.rank_process import BEAT_STEP, OUT_BYTES, RankProcess
from dmon.model.reading.table import Derived
from dmon.model.run_at import RunAt
from parsers.failures.finding import Finding

# A rank's output is whole this long after its end, and is not read again.
OUTPUT_WHOLE_S = 10.0
# A file's time may lag its last write by a tick of the kernel, or by a second on a cluster's file system.
TICK_S, FILE_TIME_ERROR_S = 0.01, 1.5
_TRACEBACK = b"Traceback (most recent call last)"
# Two lines with a loss are more than a summary of the last step.
_LOSS_LINE, LOSS_LINES = re.compile(rb"(?im)^(?!wandb:).{0,200}?\bloss\W{1,4}\d"), 2


@dataclass(frozen=True)
class _LastError:
    """The last traceback of a rank, which no step is known to follow."""

    finding: Finding
    # Whether more than its place in the last seconds of training shows that it came after the last step.
    ended_training: bool


_read: WeakKeyDictionary[RankProcess, _LastError | None] = WeakKeyDictionary()


def error_before_clean_exit(at: RunAt, rank: int) -> Finding | None:
    """None for a rank that failed openly, that did all its planned steps, or that trained on."""
    proc, end = at.procs.get(rank), at.ends.get(rank)
    if proc is None or end is None or end.status != "finished" or not proc.is_last:
        return None
    if proc in _read and _read[proc] is None:
        return None
    recent = at.recent(rank) if rank in at.attempt.tables else {}
    steps, times = recent.get(Derived.STEP, [0.0]), recent.get(Derived.TIME, [proc.began])
    # With --log-every, the last steps may have no record.
    reached = steps[-1] + float(np.diff(steps).max(initial=1)) - 1
    last = None
    if not at.total_steps or reached < at.total_steps:
        last = _read.get(proc) or _last_error(proc, steps[-1], times[-1] - proc.clock_offset, at)
    if at.run.caught_up and (at.now or 0) > proc.ended + OUTPUT_WHOLE_S:
        _read[proc] = last
    if last is None:
        return None
    is_short = bool(recent) and reached < (at.total_steps or at.step or 0)
    # Ranks that exit one by one lose their peers.
    return last.finding if is_short or (last.ended_training and last.finding.role != "victim") else None


def _last_error(proc: RankProcess, step: float, step_time: float, at: RunAt) -> _LastError | None:
    beats = proc.beats.data[:, proc.beats.data[OUT_BYTES] >= 0]
    before = beats[OUT_BYTES, beats[BEAT_STEP] < step].tolist()
    after = beats[OUT_BYTES, beats[BEAT_STEP] >= step].tolist()
    # All attempts write to one file, and only a heartbeat shows where a later one's output begins.
    if not (starts := before[-1:] or ([0] if len(at.attempts) == 1 else after)):
        return None
    path, start = output_path(proc), int(starts[0])
    with contextlib.suppress(OSError):
        status = path.stat()
        text = bytes_between(path, start, status.st_size)
        if (offset := text.rfind(_TRACEBACK)) < 0 or len(_LOSS_LINE.findall(text, offset)) >= LOSS_LINES:
            return None
        found = with_role(findings_between(path, start, status.st_size), *ERRORS)
        if not (errors := [each for each in found if each.text.startswith("Traceback")]):
            return None
        # What fails in the clean-up after an error is not the cause.
        error = next((each for each in reversed(errors) if each.role == "own"), errors[-1])
        is_serious = error.reach == "uncaught" or error.cause != "exception"
        if not step:
            return _LastError(error, is_serious)
        if after and status.st_size - len(text) + offset >= after[0]:
            return _LastError(error, True)
        if status.st_mtime < step_time - FILE_TIME_ERROR_S:
            return None
        is_last_output = text.rstrip().endswith((error.chained or error).summary.encode())
        is_after_step = is_last_output and status.st_mtime >= step_time - TICK_S
        recurs = error.reach == "caught" and sum(each.summary == error.summary for each in errors) > 1
        return _LastError(error, (is_serious or is_after_step) and not recurs)
    return None
