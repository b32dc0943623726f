"""Decides what led to a NaN: its own batch, the update before it, or a loss that had been blowing up."""

import math
from collections.abc import Sequence

import numpy as np

from dmon.health.alerts import blocks
from dmon.model.attempt import Attempt
from parsers import names
from parsers.events import NonFinite

# An alert is one line, and names no more of a batch's samples than this.
ALERT_SAMPLES = 4
# A blow-up begins within this many readings before the NaN. The usual loss is the median of the few before.
BLOW_UP_READINGS, USUAL_READINGS = 1000, 20
# It stays above the usual loss by the first factor, and goes on growing by that. It ends above it by the
# second, or by the third if it is a single reading.
ABOVE, ENDS_ABOVE, JUMPS_ABOVE = 3, 10, 100


def blow_up_step(attempt: Attempt, nan_step: int) -> int | None:
    """The step from which the loss grew without bound until the NaN."""
    loss = attempt.curve(names.LOSS).before(nan_step)[-BLOW_UP_READINGS:]
    is_finite = np.isfinite(loss.mean)
    steps, sizes = loss.step[is_finite], np.abs(loss.mean[is_finite])
    if len(sizes) < 2 or sizes[-1] / ENDS_ABOVE <= sizes.min():
        return None
    before, last = blocks.windows_before(sizes, USUAL_READINGS), sizes[-1]
    usual, lowest_since = blocks.quantiles(before, 0.5), np.minimum.accumulate(sizes[::-1])[::-1]
    stays = (lowest_since / ABOVE > usual) & (last / ENDS_ABOVE > usual)
    for row in np.flatnonzero(stays & (last / ABOVE > np.fmax.reduce(before, axis=1))).tolist():
        early = sizes[row : (row + len(sizes)) // 2]
        if last / ABOVE > np.median(early) if len(early) else last / JUMPS_ABOVE > usual[row]:
            return int(steps[row])
    return None


def weights_before(attempt: Attempt, record: NonFinite, has_finite_peer: bool) -> str | None:
    """`spoiled`, `unknown`, or None if they were finite. A save, another rank or the next loss may tell."""
    if record.weights != "unknown":
        return record.weights
    saves = (each for proc in attempt.procs.values() for each in proc.checkpoints)
    flags = {each.finite for each in saves if each.weights and each.step == record.step - 1}
    following = attempt.curve(names.LOSS).between(record.step + 1, math.inf).mean[:1]
    if has_finite_peer or np.isfinite(following).any():
        return None
    return "spoiled" if False in flags else None if True in flags else "unknown"


def lead_up(attempt: Attempt, step: int, record: NonFinite | None, rank: int | None) -> str:
    """The end of a sentence on a NaN loss. `rank` is the one that alone had it, and the record is its."""
    if (began := blow_up_step(attempt, step)) is not None:
        return f", after blowing up from step {began:,}"
    if record is None:
        return ""
    is_alone = any(proc.start.world_size == 1 for proc in attempt.procs.values())
    own, before = (
        f", with {samples_phrase(each, ALERT_SAMPLES)}" if each and (is_alone or rank is not None) else ""
        for each in (record.indices, record.indices_before)
    )
    weights = weights_before(attempt, record, has_finite_peer=rank is not None and not is_alone)
    if weights == "spoiled":
        return f", from weights that were not finite after step {step - 1:,}{before}"
    return f"{own}, or from the update of step {step - 1:,}{before}" if weights else own


def samples_phrase(indices: Sequence[int | str], limit: int) -> str:
    """`samples 5, 9 and 6 more`."""
    more = f" and {len(indices) - limit:,} more" if len(indices) > limit else ""
    return f"sample{'s' * (len(indices) > 1)} {', '.join(map(str, indices[:limit]))}{more}"
