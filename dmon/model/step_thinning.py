"""Drops most of an attempt's old steps, and keeps those that stand out, so that a chart looks the same."""

import math

import numpy as np

from dmon.model.attempt import Attempt
from dmon.model.curve import HIGH, LOW, MEAN
from dmon.model.reading.table import Derived, Metric, Table
from parsers import names
from parsers.events import FIRST_VALUE, STEP, Floats

# The newest steps stay whole: those that the alerts may still judge again, and those that they look back on.
REJUDGED_STEPS, MIN_WHOLE_STEPS = 200, 1600
# The old steps are cut into at least this many ranges, which is more than a chart has columns of dots.
MIN_RANGES = 400
# A range keeps the step that stands out most, and those of the lowest and the highest loss.
STEPS_OF_A_RANGE = 3
# It also keeps one step at which a metric turns NaN, or else one at which it is at its lowest or highest.
_EXTREME, _FIRST_NAN = 1.0, 2.0


def thin_steps(attempt: Attempt, share: float, read_until: float) -> bool:
    """Keep about this share. All ranks keep the same steps, so each mean stays that of all of them.

    Later steps than `read_until` have not been read from every file. Returns whether any were dropped.
    """
    is_thinned = False
    for metrics in _logged_together(attempt):
        stores = attempt.stores_of(metrics)
        steps = _merged([store.data[STEP] for store in stores])
        steps = steps[steps <= read_until]
        whole = max(int(share * len(steps) / 2), MIN_WHOLE_STEPS)
        ranges = max(int(share * len(steps) / 2 / STEPS_OF_A_RANGE), MIN_RANGES)
        if len(steps) < 1.5 * (whole + ranges * STEPS_OF_A_RANGE):
            continue
        old = steps[:-whole]
        spikes, marks = _scores(attempt, metrics, old)
        kept = [
            old[:1],
            _highest(old, spikes, old, ranges),
            _highest(old[marks > 0], marks[marks > 0], old, ranges),
        ]
        if names.LOSS in metrics:
            loss = attempt.curve(names.LOSS).between(old[0], steps[-whole])
            values = np.nan_to_num(loss.mean, nan=math.inf)
            kept += [_highest(loss.step, each, old, ranges) for each in (values, -values)]
        attempt.drop_steps(metrics, np.setdiff1d(old, np.concatenate(kept)), float(steps[-REJUDGED_STEPS]))
        is_thinned = True
    return is_thinned


def _logged_together(attempt: Attempt) -> list[set[Metric]]:
    """The metrics, in groups that share no table. A metric that is logged seldom so keeps its own steps."""
    groups: dict[Metric, set[Metric]] = {}
    tables = (table for own in attempt.own_tables.get(Derived.STEP, {}).values() for table in own)
    for table in {table.names: table for table in tables}.values():
        metrics = table.column_of.keys() - {Derived.STEP}
        group = metrics.union(
            *{id(groups[name]): groups[name] for name in metrics if name in groups}.values()
        )
        groups |= dict.fromkeys(group, group)
    return list({id(group): group for group in groups.values()}.values())


def _merged(steps: list[Floats]) -> Floats:
    return np.unique(np.concatenate(list({each.tobytes(): each for each in steps}.values())))


def _scores(attempt: Attempt, metrics: set[Metric], old: Floats) -> Floats:
    """For each of these steps, the highest of `_standing_out` over the ranks and the metrics."""
    scores = np.zeros((2, len(old)))
    for store in attempt.stores_of(metrics):
        data = store.data[:, : store.data[STEP].searchsorted(old[-1], "right")]
        if data.size:
            columns = data[FIRST_VALUE:] if isinstance(store, Table) else data[[MEAN, LOW, HIGH]]
            rows = old.searchsorted(data[STEP])
            own = scores[:, rows]
            for values in columns:
                np.maximum(own, _standing_out(values), out=own)
            scores[:, rows] = own
    return scores


def _standing_out(values: Floats) -> Floats:
    """How far each reading lies outside the range of its two neighbours, in mean changes, and its mark."""
    is_finite, scores = np.isfinite(values), np.zeros((2, len(values)))
    with np.errstate(all="ignore"):
        changes = np.nan_to_num(np.diff(values), nan=0.0, posinf=0.0, neginf=0.0)
        if usual := np.abs(changes).sum() / len(values):
            is_turn = np.sign(changes[:-1]) * np.sign(changes[1:]) < 0
            scores[0, 1:-1] = is_turn * np.minimum(np.abs(changes[:-1]), np.abs(changes[1:])) / usual
            finite = np.where(is_finite, values, np.nan)
            scores[1, [np.nanargmin(finite), np.nanargmax(finite)]] = _EXTREME
    scores[1, 1:][is_finite[:-1] & ~is_finite[1:]] = _FIRST_NAN
    return scores


def _highest(steps: Floats, scores: Floats, old: Floats, ranges: int) -> Floats:
    """The step with the highest score in each of this many equal ranges of the old steps."""
    if not len(steps):
        return steps
    numbers = ((steps - old[0]) * (ranges / (old[-1] - old[0] + 1))).astype(np.intp)
    order = np.lexsort((-scores, numbers))
    highest: Floats = steps[order[np.diff(numbers[order], prepend=-1) > 0]]
    return highest
