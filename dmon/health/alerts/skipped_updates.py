"""The alert on a model that is no longer updated, in a log whose loss does not show it.

Hugging Face's Trainer prints a NaN loss as 0, Megatron leaves it out, and a loss scaler skips the step.
"""

import math
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dmon.health.alerts import blocks
from dmon.health.results import Alert
from dmon.model.attempt import Attempt
from dmon.model.curve import Curve
from dmon.model.run import Run
from parsers import names

# A loss scaler halves its scale at each step that it skips, so it has tried every scale in this many steps.
SCALER_STEPS = 40
# Once it has found a scale, it seldom skips more than three in a row.
READINGS_AFTER_UPDATE = 8
# A log that prints few of its steps may show a skipped one twice in a row by chance.
MIN_READINGS = 3

_SKIPPED_COUNT = re.compile(
    r"update_skipped|(?:.*/|(?:num|number_of|total)_)?skipped(?:_(?:steps|iterations|iters|updates))?"
)


def skipped_updates(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    counts = [name for name in attempt.names if isinstance(name, str) and _SKIPPED_COUNT.fullmatch(name)]
    found = (alert for name in (names.GRAD_NORM, *counts) for alert in _shown_by(attempt, name, from_step))
    reported_until = -math.inf
    for alert in sorted(found, key=lambda alert: alert.seen_step):
        if alert.seen_step >= reported_until:
            reported_until = math.inf if alert.end_step is None else alert.end_step
            yield alert


def _shown_by(attempt: Attempt, name: str, from_step: float) -> Iterator[Alert]:
    ranks, loss = attempt.tables_by_rank(name), attempt.curve(names.LOSS)
    # All ranks skip an update together, and a curve over thousands of them takes long to keep.
    whole = attempt.rank_curve(min(ranks), name) if len(ranks) > 1 else attempt.curve(name)
    readings = blocks.from_step(whole, from_step)
    skipped = ~np.isfinite(readings.mean) if name == names.GRAD_NORM else _all_skipped(name, readings)
    if not skipped.any():
        return
    # A loss of 0 beside it needs no second reading, unlike a loss that is left out after any overflow.
    zero = skipped & (blocks.on_steps(loss, readings.step).mean == 0 if len(loss) else False)
    for began, _, ended in blocks.stretches(skipped):
        step, seen = int(readings.step[began]), began + MIN_READINGS - 1
        was_printed = bool(loss.between(readings.step[max(began - 1, 0)], step).last)
        # The first of these readings may have a mean loss that began before the NaN did.
        later = readings.step[began + 1 : seen + 1]
        if was_printed and zero[began:ended][:2].any():
            hidden, seen = ", with the loss printed as 0", began + int(zero[began:].argmax())
        elif was_printed and len(later) and not len(loss.between(later[0], later[-1] + 1)):
            hidden = ", with no loss printed"
        else:
            lasted = int(readings.step.searchsorted(step + SCALER_STEPS))
            after_update = began + READINGS_AFTER_UPDATE - 1 if step > whole.step[0] else lasted
            hidden, seen = "", max(seen, min(lasted, after_update))
        if seen >= (len(readings) if ended is None else ended):
            continue
        seen_step = int(readings.step[seen])
        # A loss that is printed as NaN has an alert of its own.
        if not np.isfinite(loss.between(readings.step[max(seen - 1, began)], seen_step + 1).mean).all():
            continue
        if name == names.GRAD_NORM:
            what = f"The gradient norm became {'NaN' if math.isnan(readings.mean[began]) else 'infinite'} at"
        else:
            what = "The optimizer began to skip every update at"
        message, end_step = f"{what} step {step:,}{hidden}.", blocks.step_at(readings, ended)
        yield Alert("nan_loss", None, step, seen_step, end_step, message, metric=name)


def _all_skipped(name: str, count: Curve) -> NDArray[np.bool_]:
    """The harness logs a flag. Megatron counts since its last line, and DeepSpeed from the start."""
    if name == "update_skipped":
        return np.asarray(count.mean == 1)
    steps = np.diff(count.step, prepend=0)
    if name.endswith("iterations"):
        return np.asarray(count.mean == steps)
    return np.asarray(np.diff(count.mean, prepend=0) == steps)
