"""A run's readings with one row for each step: `dmon export --wide`, and the table of `dmon.read`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dmon.model import pace
from dmon.model.run import Run
from dmon.model.run_at import RunAt
from dmon.model.timeline import LATEST
from parsers import names
from parsers.events import Floats

# Every table begins with these, whatever the run has logged.
FIRST_COLUMNS = ("run", "step", "time", names.TOKENS_PER_S)
# Cells become Python objects this many at a time.
CELLS_AT_ONCE = 100_000


@dataclass(frozen=True)
class WideTable:
    """Each column holds only the steps at which it has a value, since most metrics are logged seldom."""

    run: str
    steps: Floats
    # All but `run` and `step`, each as its steps and its values.
    columns: dict[str, tuple[Floats, Floats]]

    def rows(self, columns: Sequence[str]) -> Iterator[tuple[int, list[float | None]]]:
        """Each step, with None where a column has no value at it."""
        size = max(CELLS_AT_ONCE // len(columns), 1)
        for first in range(0, len(self.steps), size):
            steps = self.steps[first : first + size]
            cells = np.full((len(steps), len(columns)), None, dtype=object)
            for place, name in enumerate(columns):
                if name in self.columns:
                    own_steps, values = self.columns[name]
                    held = slice(*own_steps.searchsorted([steps[0], steps[-1] + 1]))
                    cells[steps.searchsorted(own_steps[held]), place] = values[held]
            yield from zip(map(int, steps.tolist()), cells.tolist(), strict=True)

    def column(self, name: str) -> Floats:
        """With NaN where it has no value."""
        steps, values = self.columns[name]
        filled = np.full(len(self.steps), np.nan)
        filled[self.steps.searchsorted(steps)] = values
        return filled


def wide_table(run: Run) -> WideTable:
    """A value is the mean over the ranks, in the attempt that counts at that step."""
    at = RunAt(run, LATEST, time.time())
    with np.errstate(all="ignore"):
        progress, rate = at.progress, pace.throughput(at, pace.TOKENS)
        curves = {name: at.curve(name) for name in at.metric_names if name != names.TOKENS_PER_S}
    timed = progress[np.isfinite(progress.time)]
    # Where only one device's rate is known, the job's stays empty.
    job = rate.curve if rate and rate.job is not None else progress[:0]
    columns = {"time": (timed.step, timed.time), names.TOKENS_PER_S: (job.step, job.mean)}
    for name, curve in curves.items():
        columns[f"metrics/{name}" if name in FIRST_COLUMNS else name] = curve.step, curve.mean
    # Copies, since a curve keeps all the ranks' readings alive.
    columns = {name: (steps.copy(), values.copy()) for name, (steps, values) in columns.items()}
    steps = np.unique(np.concatenate([progress.step, *(steps for steps, _ in columns.values())]))
    return WideTable(run.files.name, steps, columns)
