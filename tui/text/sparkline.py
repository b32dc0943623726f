"""A curve as one line of bars."""

import numpy as np

from dmon.snapshot import Floats
from tui.text.styles import LEVELS


def sparkline(values: Floats, width: int) -> str:
    """Each bar is the mean of its share of the finite values, on a scale from the lowest bar to the highest."""
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return ""
    # Scaled first, so that the largest floats do not overflow.
    parts = np.array_split(values / (np.abs(values).max() or 1), min(width, len(values)))
    means = np.array([part.mean() for part in parts]).round(9)
    shares = (means - means.min()) / np.ptp(means) if np.ptp(means) else np.full(len(means), 0.5)
    return "".join(LEVELS[round(share * (len(LEVELS) - 1))] for share in shares.tolist())
