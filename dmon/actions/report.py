"""`dmon report`: reads each run, and keeps as much of its curves as a chart can show."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dmon.actions import status
from dmon.catalog import Query
from dmon.leaderboard import Result
from dmon.model.curve import Curve, Summary
from dmon.model.run_at import RunAt
from parsers import names
from parsers.events import Floats

# A curve is reduced to this many points at most.
MAX_POINTS = 400
# Metrics that get a chart, beside the headline, the losses, the throughput and the memory.
MAX_OTHER_METRICS = 12
# The report gives these as throughput, or in the table of ranks. An epoch only counts.
_NOT_CHARTED = (names.ALL - {names.LR, names.GRAD_NORM}) | {"epoch"}


@dataclass(frozen=True)
class Plot:
    """A curve's finite readings. Each point spans all the ranks and steps that it stands for."""

    step: Floats
    mean: Floats
    low: Floats
    high: Floats
    # The steps near which a reading is NaN or infinite.
    not_finite: Floats
    summary: Summary


@dataclass(frozen=True)
class ReportedRun:
    """A run without its curves, and their plots by title, the headline's first."""

    result: Result
    plots: dict[str, Plot]
    # How many metrics have no plot.
    left_out: int


def read_report(query: Query, notices: list[str]) -> Iterator[ReportedRun]:
    for run, snapshot, moment in status.read_status(query, None, False, notices):
        at, headline, rate = RunAt(run, moment, time.time()), snapshot.headline, snapshot.throughput
        curves = {headline.name: headline.curve} if headline else {}
        curves[names.LOSS] = snapshot.loss
        if not (headline and headline.curve is snapshot.eval_loss):
            curves[names.EVAL_LOSS] = snapshot.eval_loss
        curves |= {rate.unit: rate.curve} if rate else {}
        memory = snapshot.memory
        # The fullest rank is the one that runs out of memory first.
        curves[f"{'VRAM' if snapshot.memory_is_vram else 'RAM'}, GiB"] = replace(memory, mean=memory.high).scaled(2**-30)
        left_out = _NOT_CHARTED | curves.keys() | {at.eval_loss_name}
        others = [name for name in at.metric_names if name not in left_out]
        with np.errstate(all="ignore"):
            curves |= {name: at.curve(name) for name in others[:MAX_OTHER_METRICS]}
            plots = {title: plot for title, curve in curves.items() if (plot := _plot(curve))}
        yield ReportedRun(Result.of(snapshot), plots, max(len(others) - MAX_OTHER_METRICS, 0))


def _plot(curve: Curve) -> Plot | None:
    if not (summary := Summary.of(curve.mean)):
        return None
    is_finite = np.isfinite(curve.mean) & np.isfinite(curve.low) & np.isfinite(curve.high)
    lost, curve = curve.step[~is_finite], curve[is_finite]
    lost = lost[_firsts(len(lost))]
    if not len(curve):
        return Plot(curve.step, curve.mean, curve.low, curve.high, lost, summary)
    firsts = _firsts(len(curve))
    sizes = np.diff(firsts, append=len(curve))
    step, mean = (np.add.reduceat(each, firsts) / sizes for each in (curve.step, curve.mean))
    low, high = np.minimum.reduceat(curve.low, firsts), np.maximum.reduceat(curve.high, firsts)
    return Plot(step, np.clip(mean, low, high), low, high, lost, summary)


def _firsts(count: int) -> np.ndarray:
    """The first row of each of at most `MAX_POINTS` equal parts."""
    parts = min(count, MAX_POINTS)
    return np.arange(parts) * count // max(parts, 1)
