"""The alert on a headline metric that has fallen far from its best, and stays there.

It judges the whole run and not each attempt, since the best may lie before a restart.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmon.health.alerts import blocks
from dmon.health.results import Alert
from dmon.model.headline import Headline
from dmon.model.run_at import RunAt
from parsers.events import Floats

KIND = "metric_collapse"
# Readings are averaged in blocks that grow with the run: this share of the readings before, and later half
# the square root of their number. Blocks never move, so a replay raises the alert where the live screen did.
BLOCK_SHARE = 0.025
# A level counts once it has held for this many blocks. A fall must last longer, except in a short curve.
HELD_BLOCKS, STAY_BLOCKS, SHORT_BLOCKS = 4, 7, 20
# A run that has ended cannot recover, so its last few blocks are enough.
FINAL_BLOCKS = 3
# A fall loses this share of what the run had gained, and this share of the best level itself.
SHARE_OF_GAIN, SHARE_OF_BEST = 0.6, 0.3
# A run that has never clearly improved may only be drifting, so it must lose more, of a level that
# it had held for this many blocks. A negative reward often doubles at first, before it rises.
SHARE_OF_FLAT, SHARE_OF_NEGATIVE, FLAT_BLOCKS = 0.5, 4.0, 8
# A change is clear at this many times the jitter of the latest blocks, and more while those are few.
JITTERS, JITTER_BLOCKS, FEW_BLOCKS = 8.0, 40, 30


class HeadlineAlerts:
    """Makes a run's alerts follow its headline. Those on a collapse are kept until the curve changes."""

    def __init__(self) -> None:
        self._judged: tuple[object, list[Alert]] = (None, [])

    def applied_to(
        self, alerts: list[Alert], at: RunAt, main: Headline | None, has_ended: bool
    ) -> list[Alert]:
        # The training loss has `loss_spike`, and rises in healthy runs: at a new task, or against a critic.
        if not (main and (judged := main.judged) and judged.goal) or (judged.is_loss and not judged.chosen):
            return alerts
        if main.default and main.default.is_reward and not judged.is_loss:
            # A policy's loss jumps in a healthy run, and says nothing of how good the policy is.
            alerts = [alert for alert in alerts if alert.kind != "loss_spike"]
        curve = judged.curve
        key = (judged.name, judged.goal, len(curve), len(at.attempts), curve.mean[-1:].tobytes(), has_ended)
        if key != self._judged[0]:
            found = [*collapses(judged, has_ended), *_not_finite(judged)]
            self._judged = key, [replace(each, attempt=_attempt_of(at, each.seen_step)) for each in found]
        return sorted([*alerts, *self._judged[1]], key=lambda alert: (alert.attempt, alert.step))


def collapses(headline: Headline, has_ended: bool = False) -> Iterator[Alert]:
    is_finite = np.isfinite(headline.curve.mean)
    steps, readings = headline.curve.step[is_finite], headline.curve.mean[is_finite]
    edges = _block_edges(len(steps))
    if len(edges) <= HELD_BLOCKS + FINAL_BLOCKS:
        return
    sign = 1 if headline.goal == "max" else -1
    values = sign * readings[: edges[-1]]
    levels = _levels(np.add.reduceat(values, edges[:-1]) / np.diff(edges), sign, has_ended)
    clear_from = 0
    for seen in np.flatnonzero(levels.has_fallen).tolist():
        if seen < clear_from:
            continue
        best = levels.best[seen]
        is_back = levels.level[seen:] > best - levels.margin[seen] / 2
        clear_from = seen + int(is_back.argmax()) if is_back.any() else len(edges)
        first, end = edges[levels.peak[seen]], edges[seen + 1]
        is_low = values[first:end] < (best + levels.level[seen]) / 2
        step = int(steps[min(first + blocks.change_point(is_low), end - 1)])
        low = levels.level[seen:clear_from].min() if is_back.any() else levels.level[-1]
        moved, side = ("fell", "low") if sign > 0 else ("rose", "high")
        message = (
            f"The {headline.name} {moved} from about {_figure(sign * best)} to {_figure(sign * low)}, "
            f"and stayed {side} from step {step:,} on."
        )
        end_step = int(steps[edges[clear_from + 1] - 1]) if is_back.any() else None
        yield Alert(KIND, None, step, int(steps[end - 1]), end_step, message, metric=headline.name)


def _not_finite(headline: Headline) -> Iterator[Alert]:
    """A mean over no episodes is NaN, so a short stretch, or one at the start, is no fault."""
    curve = headline.curve
    for began, _, ended in () if headline.is_loss else blocks.stretches(~np.isfinite(curve.mean)):
        seen = began + STAY_BLOCKS * _block_size(began) - 1
        if began and seen < (ended or len(curve)):
            step = int(curve.step[began])
            message = f"The {headline.name} was NaN or infinite from step {step:,} on."
            end_step = blocks.step_at(curve, ended)
            yield Alert(KIND, None, step, int(curve.step[seen]), end_step, message, metric=headline.name)


class _Levels(NamedTuple):
    """Where a curve stood at each block. Higher is better."""

    level: Floats
    # The best level so far, the block at which it was reached, and how far below it a fall begins.
    best: Floats
    peak: NDArray[np.intp]
    margin: Floats
    has_fallen: NDArray[np.bool_]


def _levels(means: Floats, sign: int, has_ended: bool) -> _Levels:
    held, rows = _latest(means, HELD_BLOCKS), np.arange(len(means))
    level, top = np.median(held, axis=1), held.max(axis=1)
    # The best level is the one whose worst block is highest, so that no lucky reading sets it.
    bottom = np.nan_to_num(held.min(axis=1), nan=-np.inf)
    is_record = bottom > np.maximum.accumulate(np.append(-np.inf, bottom[:-1]))
    peak = np.maximum.accumulate(np.where(is_record, rows, 0))
    best, noise = level[peak], _clear_change(means)
    gain = best - np.minimum.accumulate(np.fmin(level, means[:2].mean()))[peak]
    sure_gain = bottom[peak] - np.fmin.accumulate(top)[peak]
    has_improved = sure_gain > np.maximum(noise / 2, SHARE_OF_BEST * np.abs(best))
    share = np.where(has_improved, SHARE_OF_BEST, np.where(sign * best > 0, SHARE_OF_FLAT, SHARE_OF_NEGATIVE))
    margin = np.maximum(SHARE_OF_GAIN * gain, share * np.abs(best))
    was_flat = level[np.minimum(rows, FLAT_BLOCKS - 1)] > best - margin
    can_fall = has_improved | (was_flat & (np.abs(best) * np.maximum(share, 1) > noise))
    stayed = np.where(rows < SHORT_BLOCKS, top, _latest(means, STAY_BLOCKS).max(axis=1))
    if has_ended and (last := means[-FINAL_BLOCKS:]).max() < bottom[peak[-1]] - margin[-1]:
        stayed[-1], level[-1] = last.max(), np.median(last)
    has_fallen = can_fall & (stayed < bottom[peak] - margin) & (best - level > noise)
    return _Levels(level, best, peak, margin, has_fallen)


def _clear_change(means: Floats) -> Floats:
    """The least change that is not noise. A curve that drifts shows that in blocks that lie further apart."""
    # The drift is taken from before the fall, whose own turn would count as drift.
    drift = np.append(np.zeros(STAY_BLOCKS), _jitter(means, HELD_BLOCKS))[: len(means)]
    few = 1 + FEW_BLOCKS / np.arange(1, len(means) + 1)
    change: Floats = JITTERS * few * np.maximum(_jitter(means, 1), drift)
    return change


def _block_edges(count: int) -> list[int]:
    """The first row of each whole block, and the end of the last."""
    edges = [0]
    while (end := edges[-1] + _block_size(edges[-1])) <= count:
        edges.append(end)
    return edges


def _block_size(row: int) -> int:
    return max(int(min(row * BLOCK_SHARE, row**0.5 / 2)), 1)


def _jitter(means: Floats, apart: int) -> Floats:
    """How far blocks lie outside the range of those on either side. A rise or one fall adds nothing."""
    if len(means) <= 2 * apart:
        return np.zeros(len(means))
    before, middle, after = means[: -2 * apart], means[apart:-apart], means[2 * apart :]
    outside = np.abs(middle - np.median([before, middle, after], axis=0))
    jitter: Floats = np.nanmean(_latest(np.append(np.zeros(2 * apart), outside), JITTER_BLOCKS), axis=1)
    return jitter


def _latest(values: Floats, size: int) -> Floats:
    """For each value, the `size` values that end with it."""
    return blocks.windows_before(np.append(values, 0), size)[1:]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _attempt_of(at: RunAt, step: int) -> int:
    limits = zip(at.attempts, at.replaced_from, strict=True)
    return next(attempt.number for attempt, limit in limits if step < limit)
