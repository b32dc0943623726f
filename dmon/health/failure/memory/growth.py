"""Tells memory that grows from step to step from memory that varies, or that has jumped once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parsers.events import Floats

# Growth that has stopped before this last share of the steps has not caused the error.
LAST_SHARE = 1 / 3
# A log's own figure is a peak, which also rises with each longer batch. It must rise in most of these blocks.
BLOCKS, RISING_SHARE = 12, 0.7
MIN_READINGS = 6


@dataclass(frozen=True)
class Growth:
    """`steady_bytes` leaves out the largest single rise, which may be anything."""

    steady_bytes: float
    bytes_per_step: float
    since_step: int


def in_kept_memory(kept: Sequence[tuple[int, int]], explained: int) -> Growth | None:
    """From the bytes allocated at the ends of steps. `explained` of their rise is the model's own."""
    if len(kept) < 3:
        return None
    steps, held = np.array(kept, dtype=np.float64).T
    # What was never given back again.
    floor = np.minimum.accumulate(held[::-1])[::-1]
    growth = _growth(steps, floor, explained)
    # The outputs of a longer batch come and go, and the last few may rise by chance.
    return growth if growth and growth.steady_bytes > 2 * (held - floor).max() else None


def in_logged_memory(steps: Floats, used: Floats) -> Growth | None:
    """From the figure that a job prints, which is what torch has reserved or its peak."""
    known = np.isfinite(used)
    if (count := int(known.sum())) < MIN_READINGS:
        return None
    ends = np.unique(np.linspace(0, count - 1, BLOCKS + 1).astype(int))
    peaks = np.maximum.accumulate(used[known])[ends]
    rises = np.diff(peaks)
    # Peaks that only follow the longest batch so far rise less and less.
    goes_on = rises[len(rises) // 2 :].sum() >= LAST_SHARE * rises.sum()
    return _growth(steps[known][ends], peaks, 0) if goes_on and np.mean(rises > 0) >= RISING_SHARE else None


def _growth(steps: Floats, level: Floats, explained: int) -> Growth | None:
    rises, lengths = np.diff(level), np.diff(steps)
    # A few bytes a step, such as the losses in a list, do not date the start of a leak.
    rising = np.flatnonzero((rises > 0) & (rises * (steps[-1] - steps[0]) >= 0.1 * rises.sum() * lengths))
    if len(rising) < 2 or steps[-1] - steps[rising[-1] + 1] > LAST_SHARE * (steps[-1] - steps[0]):
        return None
    steady = rises.sum() - max(rises.max(), explained)
    span = np.setdiff1d(np.arange(rising[0], len(rises)), rises.argmax())
    rate = rises[span].sum() / max(lengths[span].sum(), 1)
    return Growth(float(steady), float(rate), int(steps[rising[0]])) if steady > 0 else None
