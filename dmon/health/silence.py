"""What it means when a log has no new step: how long that may last, and what may explain it."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from dmon import words
from dmon.health.hang.detect import HANG_FLOOR_S, HANG_STEPS
from dmon.health.hang.status import last_record_time, next_record_due
from dmon.health.results import Verdict
from dmon.model.curve import finite_median
from dmon.model.run_at import RunAt

# With no times in it, a log shows nothing of its pace, and Python holds printed lines back for minutes.
UNTIMED_SILENCE_S = 300.0
# The pauses among this many readings show how long a plain log may go quiet.
PAUSES_SEEN = 500
# A step may be printed with a few lines of its own, such as its timers.
LINES_OF_A_STEP = 2
# Two programs that stamp their lines in different time zones differ by a multiple of the first of these,
# and by no more than the second.
TIME_ZONE_S, LARGEST_ZONE_S = 1800.0, 14.25 * 3600
# A file system with less room than this may refuse a log's next block.
FULL_DISK_BYTES = 1 << 20


def judge_unended_text(at: RunAt, hang_after: float | None) -> Verdict:
    """The state of a plain log that shows no end."""
    limit = _limit_s(at, hang_after)
    if at.quiet_s > limit:
        return Verdict(
            "silent", remark=f"No output for {words.duration(at.quiet_s)}. The log gives no reason."
        )
    if not len(at.attempt_curve()):
        return Verdict("starting")
    if at.is_latest and (age_s := at.quiet_s + _output_since_step_s(at)) > limit:
        at_least = "at least " * (len(at.run.arrivals) == 1)
        remark = f"No step for {at_least}{words.duration(age_s)}, though other output goes on."
        return Verdict("running", remark=remark, concern="no_steps")
    return Verdict("running")


def of_some_ranks(at: RunAt) -> Verdict | None:
    """For a harness run in which some ranks have long logged nothing, although the others' steps go on."""
    progress, logging = at.attempt_curve(), at.attempt.tables
    if not progress.timed:
        return None
    since = float(progress.time[-1]) - HANG_FLOOR_S
    # This spares a large job a look at each rank.
    if progress.count[progress.time.searchsorted(since) :].max(initial=0) >= len(logging):
        return None
    silent = [
        proc
        for proc in at.alive
        if proc.rank in logging and next_record_due(at, proc) + at.unread_s(proc) < since
    ]
    if not silent:
        return None
    hosts = {proc.host for proc in silent}
    who = words.ranks_phrase(proc.rank for proc in silent) + (
        f" ({silent[0].host})" if len(hosts) == 1 else ""
    )
    silent_s = (at.now or since) - max(last_record_time(at, proc) for proc in silent)
    remark = (
        f"{words.sentence(who)} {'has' if len(silent) == 1 else 'have'} logged nothing for "
        f"{words.duration(silent_s)}, while the others train on. Check the processes, and their log folder."
    )
    return Verdict("running", None, {proc.rank: "silent" for proc in silent}, remark, "silent_ranks")


def step_age_s(at: RunAt) -> float | None:
    """How long ago the last step came, where the log tells."""
    progress = at.attempt_curve()
    if at.procs or not at.is_latest:
        return max(at.now - float(progress.time[-1]), 0.0) if progress.timed and at.now is not None else None
    if len(at.run.arrivals) > 1:
        return at.quiet_s + _output_since_step_s(at)
    writes = [
        log.last_write
        for log in at.run.logs
        if log.parsed.tables and log.tail.lines_read <= log.parsed.last_step_lines[1] + LINES_OF_A_STEP
    ]
    return at.quiet_s + at.run.last_write - max(writes) if writes else None


def before_stop_s(at: RunAt, hang_after: float | None) -> float | None:
    """How long a plain log had no step before its job was stopped from outside, if that was too long."""
    progress, limit = at.attempt_curve(), _limit_s(at, hang_after)
    found = (each for log in at.run.logs for each in log.findings_after_last_step if each.role == "outside")
    stopped = max((each.time for each in found if each.time is not None), default=None)
    silent_s = _output_since_step_s(at)
    if stopped is not None and progress.timed:
        gap_s = stopped - float(progress.time[-1])
        is_zone = gap_s < LARGEST_ZONE_S and gap_s % TIME_ZONE_S <= min(limit, HANG_FLOOR_S)
        silent_s = max(silent_s, 0.0 if is_zone else gap_s)
    elif len(progress):
        # Slurm writes to the job's standard error, so the output's last write may be that of its last step.
        silent_s = max(silent_s, (step_age_s(at) or 0.0) - at.quiet_s)
    return silent_s if silent_s > limit else None


def explained_by_full_disk(at: RunAt, verdict: Verdict) -> Verdict:
    """A job that cannot write its log trains on, so its silence shows no hang."""
    lacks_records = verdict.state == "silent" or "silent" in verdict.rank_states.values()
    if not (at.is_latest and lacks_records and verdict.state in ("silent", "hung")):
        return verdict
    if not any(map(_is_full, {log.spec.path.parent for log in at.run.logs})):
        return verdict
    remark = (
        f"The log's disk is full, and nothing has been written for {words.duration(at.quiet_s)}. "
        "The job may still be training. Free some space to see it again."
    )
    return replace(
        verdict, state="silent", diagnosis=None, rank_states={}, remark=remark, concern="disk_full"
    )


def _is_full(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        disk = os.statvfs(folder)
        # Read-only images and some network mounts report no room at all.
        can_tell = disk.f_blocks > 0 and not disk.f_flag & os.ST_RDONLY
        return can_tell and disk.f_bavail * disk.f_frsize < FULL_DISK_BYTES
    return False


def _output_since_step_s(at: RunAt) -> float:
    """For a log that is being followed: the time from its last step to its last write."""
    return max(at.run.last_write - at.run.arrivals[-1][0], 0.0) if at.run.arrivals else 0.0


def _limit_s(at: RunAt, hang_after: float | None) -> float:
    if hang_after is not None:
        return hang_after
    progress = at.attempt_curve()[-PAUSES_SEEN:]
    if len(progress) > 2 and progress.timed:
        pauses, floor = np.diff(progress.time), HANG_FLOOR_S
    else:
        pauses, floor = np.diff([time for time, _ in at.run.arrivals]), UNTIMED_SILENCE_S
    if not len(pauses := pauses[np.isfinite(pauses)]):
        return floor
    return max(floor, HANG_STEPS * (finite_median(pauses.tolist()) or 0.0), 2 * float(pauses.max()))
