"""`dmon compare`: the leaderboard, the runs' rates against the first one's, and their values at one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from dmon.leaderboard import Leaderboard, Result, Score, Standing, rank
from dmon.model.headline import Headline
from dmon.snapshot import Snapshot


@dataclass(frozen=True)
class ComparedRun:
    """A run, and how it compares with the others."""

    standing: Standing
    # The loss at the last step that all the runs have one for.
    common_loss: float | None
    # Its score as it was at the last step of the shortest run that has a place.
    early_score: float | None
    # Its tokens a second over the first run's, for the whole job and for one device.
    speedup: float | None
    scaling_efficiency: float | None


@dataclass(frozen=True)
class Comparison:
    """The runs are in the order given."""

    board: Leaderboard
    runs: tuple[ComparedRun, ...]
    # None unless the runs count alike and share a step.
    common_step: int | None
    # None unless some run is shorter than the others.
    early_step: int | None

    def fields_of(self, run: ComparedRun) -> dict[str, Any]:
        """What `--json` adds to a run's status."""
        standing, metric = run.standing, self.board.metric
        return {
            "speedup": run.speedup,
            "scaling_efficiency": run.scaling_efficiency,
            "common_step": self.common_step,
            "common_loss": run.common_loss,
            "place": standing.place,
            "sweep_label": standing.label,
            "ranked_by": metric and metric.name,
            "score": standing.score and standing.score.value,
            "remark": standing.remark,
        }


def compare(runs: Sequence[Snapshot]) -> Comparison:
    board = rank(list(map(Result.of, runs)))
    alike = len({run.step_unit for run in runs}) == 1
    shared = reduce(np.intersect1d, [run.loss.step for run in runs]) if alike else np.empty(0)
    step = int(shared[-1]) if len(shared) else None
    early = min((each.run.step or 0 for each in board.given if each.is_shorter), default=None)
    base = runs[0].tokens
    compared = tuple(
        ComparedRun(
            standing,
            None if step is None else run.loss.until(step, np.inf).last,
            _score_at(run, standing.score, early) if standing.score and standing.place and early else None,
            _ratio(run.tokens.job, base.job) if run.tokens and base else None,
            _ratio(run.tokens.per_device, base.per_device) if run.tokens and base else None,
        )
        for run, standing in zip(runs, board.given, strict=True)
    )
    return Comparison(board, compared, step, early)


def _score_at(run: Snapshot, score: Score, step: int) -> float | None:
    then = Score.of(Headline(score.name, score.goal, run.ranked_curve(score.name).until(step, np.inf)))
    return then.value if then else None


def _ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value is not None and base else None
