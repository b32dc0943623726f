"""Decides whether one job continues another, from what the ends of their logs show."""

import posixpath
from typing import NamedTuple

import numpy as np

from dmon.discovery.joining.series import MIN_EQUAL, Series, equal_readings, middle
from dmon.discovery.joining.sources import Excerpt, cached_by_excerpts
from parsers import names

# The clocks of a cluster's hosts agree better than this.
CLOCK_SKEW_S = 2.0
# A log without times has stopped once it has not been written for this long.
STOPPED_S = 60.0
# A job that is killed loses what Python has held back of its output: 8 kB, or about this many lines.
HELD_BACK_LINES = 200
# The loss continues if the medians of this many readings differ by no more than this many times the usual
# change between two readings, plus this share of the loss.
_READINGS, _CHANGES, _SHARE = 5, 3.0, 0.05


class Continuation(NamedTuple):
    """Why a job is taken to continue another."""

    evidence: tuple[str, ...]
    # It names the other's checkpoint, or has repeated its steps with the same losses.
    is_certain: bool
    # What is added to its steps, where it counts from 0 again.
    step_offset: int = 0
    # The step of the checkpoint that it has loaded, where a log tells.
    resumed_from: int | None = None
    # It resumes from a step past the other's last printed one.
    is_past: bool = False


def begins_late(excerpt: Excerpt) -> bool:
    """A single reading does not show how often a job logs."""
    return excerpt.main.begins_late and (len(excerpt.main) > 1 or excerpt.resume is not None)


def checkpoint_folder(path: str) -> str:
    return posixpath.dirname(posixpath.normpath(path))


def is_same_path(one: str, other: str) -> bool:
    """Either may be relative, and either may be a file in the checkpoint's folder."""
    one, other = (f"/{posixpath.normpath(each).strip('/')}/" for each in (one, other))
    return one in other or other in one


def named_save(earlier: Excerpt, later: Excerpt) -> tuple[int, str] | None:
    """The earlier job's last save to the path from which the later one resumes."""
    path = later.resume.path if later.resume else None
    return next((save for save in reversed(earlier.saves) if path and is_same_path(save[1], path)), None)


@cached_by_excerpts
def continuation(
    earlier: Excerpt, later: Excerpt, earlier_offset: int, written_later_s: float
) -> Continuation | None:
    """With the earlier job's own step offset, and the time between the last writes to the two logs."""
    if earlier.has_reached_total or not _is_same_program(earlier, later):
        return None
    before, save = earlier.main.shifted(earlier_offset), named_save(earlier, later)
    stated = later.resume.step if later.resume else None
    stated = save[0] + earlier_offset if stated is None and save else stated
    offset = 0
    if not begins_late(later):
        # A fine-tune looks the same, so the job must say that it resumes, and from where.
        if not (stated and later.resume and later.resume.is_stated and later.main.first <= stated / 2):
            return None
        offset = stated
    after = later.main.shifted(offset)
    stride = max(before.stride, after.stride, 1)
    if not _totals_agree(earlier, later, offset - earlier_offset) or not before.first <= after.first:
        return None
    reached = max([before.last, *(step + earlier_offset for step, _ in earlier.saves)])
    # Another number of a resume line, such as an epoch's, says nothing.
    stated = stated if stated and -1 <= after.first - stated <= 2 * stride else None
    is_past = after.first > reached + 2 * stride
    if is_past and not (stated and earlier.has_failed and after.first <= reached + HELD_BACK_LINES * stride):
        return None
    if not (
        _had_stopped(earlier, after.shifted(-earlier_offset), written_later_s)
        and _loss_continues(before, after)
    ):
        return None
    if _has_other_rate_or_folder(earlier, later, offset - earlier_offset, save):
        return None
    is_repeated = (equal_readings(before, after) or 0) >= MIN_EQUAL
    if after.first == before.first and not is_repeated:
        # Both began at one checkpoint, so the first must have failed before it saved, and not run beside it.
        has_saved = any(step + earlier_offset > before.first for step, _ in earlier.saves)
        if has_saved or not (after.timed and before.timed and earlier.has_failed):
            return None
    evidence = [f"resumes at step {stated:,}" if stated else f"begins at step {after.first:,.0f}"]
    evidence += ["names its checkpoint"] if save else []
    evidence += ["began after that one had stopped"] if after.timed and before.timed else []
    evidence += ["has the same total"] if earlier.total and earlier.total == later.total else []
    evidence.append("repeats its losses" if is_repeated else "continues its loss")
    saved = (step + earlier_offset for step, _ in reversed(earlier.saves))
    loaded = stated or next((step for step in saved if 0 < after.first - step <= stride), None)
    return Continuation(tuple(evidence), bool(save) or is_repeated, offset, loaded, is_past)


def _is_same_program(earlier: Excerpt, later: Excerpt) -> bool:
    one, other = earlier.stepping[-1], later.stepping[0]
    if earlier.unit != later.unit or one.facts.format != other.facts.format:
        return False
    if one.starts and other.starts:
        return (one.starts[-1].argv or [])[:1] == (other.starts[0].argv or [])[:1]
    # A short log may lack what is printed only now and then.
    return one.columns <= other.columns or other.columns <= one.columns


def _totals_agree(earlier: Excerpt, later: Excerpt, offset: int) -> bool:
    if not (earlier.total and later.total):
        return not (offset and earlier.says_finished)
    return earlier.total in (later.total, later.total + offset)


def _had_stopped(earlier: Excerpt, after: Series, written_later_s: float) -> bool:
    """A job that branches off from a checkpoint runs beside the one that saved it, which goes on."""
    before = earlier.main
    has_lost_steps = before.last >= after.first + max(before.stride, 1)
    # The last save may not have been completed.
    if len({step for step, _ in earlier.saves if step > after.first}) > 1:
        return False
    if has_lost_steps and earlier.says_finished and not earlier.total:
        return False
    if before.timed and after.timed:
        return bool(before.times[-1] <= after.times[0] + CLOCK_SKEW_S)
    has_ended = earlier.has_failed or earlier.says_finished or written_later_s > STOPPED_S
    return has_ended or (after.last > before.last and written_later_s > -STOPPED_S)


def _loss_continues(before: Series, after: Series) -> bool:
    before, after = (each[np.isfinite(each.values)] for each in (before, after))
    if not len(before) or not len(after):
        return False
    # The same steps where the earlier job has done them, and otherwise its last ones.
    row = int(before.steps.searchsorted(after.first))
    count = min(_READINGS, len(after), max(len(before) - row, 2))
    end = min(row + count, len(before))
    level, resumed = middle(before.values[max(end - count, 0) : end]), middle(after.values[:count])
    changes = np.abs(
        np.concatenate([np.diff(before.values[max(end - 16, 0) : end]), np.diff(after.values[:16])])
    )
    return abs(resumed - level) <= _CHANGES * (middle(changes) if len(changes) else 0.0) + _SHARE * abs(level)


def _has_other_rate_or_folder(
    earlier: Excerpt, later: Excerpt, offset: int, save: tuple[int, str] | None
) -> bool:
    """Another learning rate at the same steps, or checkpoints in another folder."""
    rates = [each.series.get(names.LR) for each in (earlier, later)]
    if rates[0] and rates[1] and equal_readings(rates[0], rates[1], offset) is None:
        return True
    if save or not earlier.saves or not (later.resume and later.resume.path):
        return False
    # The job may name the folder of its checkpoints, and not one of them.
    places = (later.resume.path, checkpoint_folder(later.resume.path))
    return not any(
        is_same_path(checkpoint_folder(path), place) for _, path in earlier.saves for place in places
    )
