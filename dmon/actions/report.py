"""`dmon report`: keeps as much of a run's curves as a chart can show."""

import time
from dataclasses import dataclass, replace

import numpy as np

from dmon.model.curve import Curve, Summary
from dmon.model.run import Run
from dmon.model.run_at import RunAt
from dmon.model.timeline import LATEST
from dmon.snapshot import Snapshot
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
    # Its axis begins at zero, so that a small change in a rate or a size looks small.
    from_zero: bool


def plots_of(run: Run, snapshot: Snapshot) -> tuple[dict[str, Plot], int]:
    """By title, the headline's first. Then the number of metrics that got none."""
    at, headline = RunAt(run, LATEST, time.time()), snapshot.headline
    curves = {headline.name: headline.curve} if headline else {}
    curves[names.LOSS] = snapshot.loss
    if not (headline and headline.curve is snapshot.eval_loss):
        curves[names.EVAL_LOSS] = snapshot.eval_loss
    amounts = {rate.unit: rate.curve} if (rate := snapshot.throughput) else {}
    # The fullest rank is the one that runs out of memory first.
    fullest = replace(snapshot.memory, mean=snapshot.memory.high).scaled(2**-30)
    amounts[f"{'VRAM' if snapshot.memory_is_vram else 'RAM'}, GiB"] = fullest
    left_out = _NOT_CHARTED | curves.keys() | {at.eval_loss_name}
    others = [name for name in at.metric_names if name not in left_out]
    with np.errstate(all="ignore"):
        curves |= amounts | {name: at.curve(name) for name in others[:MAX_OTHER_METRICS]}
        plots = {title: plot for title, each in curves.items() if (plot := _plot(each, title in amounts))}
    return plots, max(len(others) - MAX_OTHER_METRICS, 0)


def _plot(curve: Curve, from_zero: bool) -> Plot | None:
    if not (summary := Summary.of(curve.mean)):
        return None
    is_finite = np.isfinite(curve.mean) & np.isfinite(curve.low) & np.isfinite(curve.high)
    lost, curve = curve.step[~is_finite], curve[is_finite]
    lost = lost[_firsts(len(lost))]
    if not len(curve):
        return Plot(curve.step, curve.mean, curve.low, curve.high, lost, summary, from_zero)
    firsts = _firsts(len(curve))
    sizes = np.diff(firsts, append=len(curve))
    step, mean = (np.add.reduceat(each, firsts) / sizes for each in (curve.step, curve.mean))
    low, high = np.minimum.reduceat(curve.low, firsts), np.maximum.reduceat(curve.high, firsts)
    return Plot(step, np.clip(mean, low, high), low, high, lost, summary, from_zero)


def _firsts(count: int) -> np.ndarray:
    """The first row of each of at most `MAX_POINTS` equal parts."""
    parts = min(count, MAX_POINTS)
    return np.arange(parts) * count // max(parts, 1)
