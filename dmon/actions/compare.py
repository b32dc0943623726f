"""`dmon compare`: runs side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from dmon.snapshot import Snapshot


@dataclass(frozen=True)
class ComparedRun:
    """A run, and how it compares with the first one."""

    run: Snapshot
    # The loss at the last step that all the runs have one for.
    common_loss: float | None
    # Its tokens a second over the first run's, for the whole job and for one device.
    speedup: float | None
    scaling_efficiency: float | None


def compare(runs: Sequence[Snapshot]) -> tuple[int | None, list[ComparedRun]]:
    """The last common step, if the runs count alike and share one, and each run against the first."""
    alike = len({run.step_unit for run in runs}) == 1
    shared = reduce(np.intersect1d, [run.loss.step for run in runs]) if alike else np.empty(0)
    step = int(shared[-1]) if len(shared) else None
    base = runs[0].tokens
    return step, [
        ComparedRun(
            run,
            None if step is None else run.loss.until(step, np.inf).last,
            _ratio(run.tokens.job, base.job) if run.tokens and base else None,
            _ratio(run.tokens.per_device, base.per_device) if run.tokens and base else None,
        )
        for run in runs
    ]


def _ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value is not None and base else None
