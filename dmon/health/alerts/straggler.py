"""The rank that the others wait for. Step times are equal in a synchronous job, so they cannot show it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dmon import words
from dmon.health.alerts import blocks
from dmon.health.results import Alert
from dmon.model.attempt import Attempt
from dmon.model.curve import Curve
from dmon.model.reading.gpu_track import GPU_TIME, THROTTLE
from dmon.model.run import Run
from dmon.profile.growth import MIN_LAG
from parsers import names
from parsers.events import Floats

# The same rank must lag in this share of the steps of three blocks in a row, so it is found in 80 steps.
BLOCK_STEPS, MIN_SHARE, BLOCKS_TO_RAISE = 20, 0.75, 3
BLOCKS_TO_CLEAR = 2


def straggler(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    steps = blocks.from_step(attempt.curve(names.STEP_S), from_step)
    if len(attempt.tables) < 2 or len(steps) < BLOCK_STEPS * BLOCKS_TO_RAISE:
        return
    lag_s, last, data_lag_s, last_for_data = _lags(attempt, steps)
    lag = lag_s / np.maximum(steps.mean - lag_s, steps.mean / 100)
    late = np.where(lag >= MIN_LAG, last, -1)
    for suspects in _suspects(run, late):
        lagging = np.isin(late, suspects)
        lags = _lagging_blocks(lagging)
        for began, seen, ended in blocks.stretches(lags, BLOCKS_TO_RAISE, BLOCKS_TO_CLEAR):
            first, detected = _edge(lagging, began * BLOCK_STEPS, True), (seen + 1) * BLOCK_STEPS - 1
            rows = first + np.flatnonzero(lagging[first : detected + 1])
            rank = int(Counter(late[rows].tolist()).most_common(1)[0][0])
            of_data = np.where(np.isin(last_for_data[rows], suspects), data_lag_s[rows], 0) / lag_s[rows]
            is_data, has_data = np.median(of_data) >= 0.5, len(attempt.curve(names.DATA_S)) > 0
            why = "it waits for its data loader" if is_data else "its compute is slow"
            why = why if has_data else "the log does not tell whether data or compute is slow"
            reasons = _throttling(run, rank, steps.time[first], steps.time[detected])
            throttled = f", and its GPU is throttled ({reasons})" if reasons else ""
            who = words.sentence(run.describe_rank(rank))
            if len(suspects) > 1:
                who = f"Host {run.hosts.get(rank)}, most of all rank {rank},"
            step, slower = int(steps.step[first]), np.median(lag[rows])
            fact = f"{who} has been {slower:.0%} slower than the others since step {step:,}"
            end = None if ended is None else blocks.step_at(steps, _edge(lagging, ended * BLOCK_STEPS, False))
            alert = Alert(
                "straggler", rank, step, int(steps.step[detected]), end, f"{fact}: {why}{throttled}."
            )
            yield alert if is_data else replace(alert, without_guess=f"{fact}{throttled}.")


def _lags(attempt: Attempt, steps: Curve) -> tuple[Floats, Floats, Floats, Floats]:
    """For each step: by how many seconds the slowest rank lagged, and which; then the same for data alone."""
    nothing = np.zeros(len(steps)), np.full(len(steps), -1.0)
    data, wait = attempt.curve(names.DATA_S), attempt.curve(names.WAIT_S)
    data_lag, data_rank = _gap(blocks.on_steps(data, steps.step), high=True) if len(data) else nothing
    # Without waits, only a job whose ranks do not wait for each other shows a slow one.
    lag, rank = _gap(blocks.on_steps(wait, steps.step), high=False) if len(wait) else _gap(steps, high=True)
    # A collective that is not timed, as one in a compiled graph, hides slow data from the waits.
    hidden = data_lag > lag
    return np.where(hidden, data_lag, lag), np.where(hidden, data_rank, rank), data_lag, data_rank


def _gap(curve: Curve, high: bool) -> tuple[Floats, Floats]:
    """How far the highest or the lowest rank is from the mean of the others, and which rank that is."""
    edge, rank = (curve.high, curve.high_rank) if high else (curve.low, curve.low_rank)
    return np.nan_to_num(np.abs(edge - curve.mean) * curve.count / np.maximum(curve.count - 1, 1)), rank


def _suspects(run: Run, late: Floats) -> list[list[int]]:
    """Each rank that is often the slowest, and the ranks of each host on which the slowest one changes."""
    ranks, counts = np.unique(late[late >= 0].astype(int), return_counts=True)
    often = ranks[counts >= BLOCK_STEPS * MIN_SHARE * BLOCKS_TO_RAISE].tolist()
    alone = [rank for rank in often if _lagging_blocks(late == rank).sum() >= BLOCKS_TO_RAISE]
    by_host: dict[str, list[int]] = {}
    for rank in ranks.tolist() if len(set(run.hosts.values())) > 1 else ():
        if host := run.hosts.get(rank):
            by_host.setdefault(host, []).append(rank)
    together = [group for group in by_host.values() if len(group) > 1 and not set(group) & set(alone)]
    return [[rank] for rank in alone] + together


def _lagging_blocks(lagging: np.ndarray) -> np.ndarray:
    return np.asarray(blocks.in_blocks(lagging, BLOCK_STEPS).mean(axis=1) >= MIN_SHARE)


def _edge(lagging: np.ndarray, row: int, begins: bool) -> int:
    """The row near a block's border at which the lag begins or ends."""
    first = max(row - BLOCK_STEPS, 0)
    return first + blocks.change_point(lagging[first : row + BLOCK_STEPS] == begins)


def _throttling(run: Run, rank: int, since: float, until: float) -> str:
    if (track := run.gpu_of.get(rank)) is None:
        return ""
    # The reading before the first slow step is still the one in force.
    first = max(int(track.data[GPU_TIME].searchsorted(since - track.clock_offset)) - 1, 0)
    codes = np.unique(track.data[THROTTLE, first : track.rows_until(until)])
    return ", ".join(sorted({reason for code in codes for reason in track.throttles[int(code)]}))
