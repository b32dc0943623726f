"""A curve as one line of bars."""

import math

import numpy as np

from dmon.snapshot import Floats
from tui.text.styles import LEVELS


def sparkline(values: Floats, width: int) -> str:
    """Each cell is the mean of its share of the readings. One that holds a NaN is a cross."""
    if len(values) < 2:
        return ""
    with np.errstate(all="ignore"):
        means = [float(part.mean()) for part in np.array_split(values, min(width, len(values)))]
    # Halved so that their range cannot overflow, and rounded so that a constant is flat.
    halves = [float(f"{mean / 2:.12g}") for mean in means]
    finite = list(filter(math.isfinite, halves))
    low, span = min(finite, default=0), max(finite, default=0) - min(finite, default=0)
    shares = ((half - low) / span if span else 0.5 + 0 * half for half in halves)
    return "".join(LEVELS[round(each * (len(LEVELS) - 1))] if math.isfinite(each) else "×" for each in shares)
