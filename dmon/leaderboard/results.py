"""What one run has reached, and whether that counts."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmon.model.curve import EMPTY_CURVE, RECENT_STEPS, Curve, finite_median
from dmon.model.headline import Headline
from dmon.model.metric_names import Goal
from dmon.snapshot import Snapshot
from parsers import names
from parsers.settings.command_line import from_command_line
from parsers.vocabulary import is_evaluation, key_of

# A curve is judged in this many parts, each by the median of at most so many readings.
PARTS, READINGS_PER_PART = 10, 50
# The median of fewer readings is mostly noise.
MIN_READINGS_PER_PART = 3
# A diverged loss is this many times its lowest level, and has given up this share of its fall.
DIVERGED_FACTOR, DIVERGED_SHARE = 2.0, 0.25
# The last evaluation of an overfitted run is this much above its best, or less if it has kept rising.
OVERFIT_SHARE, RISING_SHARE, RISES = 0.05, 0.01, 3


@dataclass(frozen=True)
class Score:
    """A run's figures for one metric."""

    name: str
    goal: Goal | None
    # An evaluation counts by its best, whose checkpoint one would keep. Anything else counts by how it ends.
    counts_best: bool
    last: float
    # The median of the last tenth of the readings, and of ten at most, since one batch's figure is noise.
    recent: float
    best: float | None
    best_step: int | None

    @property
    def value(self) -> float:
        return self.best if self.counts_best and self.best is not None else self.recent

    @staticmethod
    def of(metric: Headline) -> "Score | None":
        if (last := metric.last) is None:
            return None
        ending = metric.curve.mean[-max(min(len(metric.curve) // PARTS, RECENT_STEPS), 1) :]
        median = finite_median(ending.tolist())
        recent = last if median is None or not math.isfinite(last) else median
        counts_best = metric.goal is not None and is_evaluation(key_of(metric.name))
        return Score(metric.name, metric.goal, counts_best, last, recent, metric.best, metric.best_step)


@dataclass(frozen=True)
class Result:
    """All that a leaderboard needs of a run. It holds no curves, so a large sweep takes little memory."""

    run: Snapshot
    settings: dict[str, Any]
    loss: Score | None
    evaluation: Score | None
    headline: Score | None
    # The reward, and an evaluation other than a loss, whatever the headline is.
    reward: Score | None
    other_evaluation: Score | None
    # Why the run gets no place: "failed", "diverged" or "NaN".
    fault: str | None
    # What its figures should be read with: "overfit" or "collapsed".
    caveat: str | None

    # A log may hold any number at all.
    @staticmethod
    @np.errstate(all="ignore")
    def of(run: Snapshot) -> "Result":
        loss = Score.of(Headline(names.LOSS, "min", run.loss))
        # The user may have chosen it under the script's own name for it.
        name = run.headline.name if run.headline and run.headline.curve is run.eval_loss else names.EVAL_LOSS
        evaluation = Score.of(Headline(name, "min", run.eval_loss))
        headline = Score.of(run.headline) if run.headline else None
        default = run.headline and run.headline.default
        reward = Score.of(default) if default and default.is_reward else None
        is_overfit = not reward and _is_overfit(run, loss, evaluation)
        has_collapsed = any(alert.kind == "metric_collapse" for alert in run.open_alerts)
        return Result(
            _without_curves(run),
            run.config or from_command_line(run.argv or ()),
            loss,
            evaluation,
            headline,
            reward,
            Score.of(run.other_evaluation) if run.other_evaluation else None,
            _fault(run, [each for each in (loss, evaluation, headline) if each], is_policy=bool(reward)),
            "overfit" if is_overfit else "collapsed" if has_collapsed else None,
        )


def _fault(run: Snapshot, scores: list[Score], is_policy: bool) -> str | None:
    if run.diagnosis and run.diagnosis.cause == "nan_loss":
        return "diverged"
    if run.state == "failed":
        return "failed"
    if not all(math.isfinite(each.last) for each in scores):
        return "NaN"
    # A policy's loss may rise while it learns.
    return "diverged" if not is_policy and _ends_far_above_its_lowest(run.loss) else None


def _ends_far_above_its_lowest(loss: Curve) -> bool:
    if len(loss) < PARTS:
        return len(loss) > 2 and bool(loss.mean[-2:].min() > DIVERGED_FACTOR * loss.mean[0] > 0)
    ends = np.linspace(0, len(loss), PARTS + 1).astype(int)[1:]
    size = min(max(len(loss) // PARTS, MIN_READINGS_PER_PART), READINGS_PER_PART)
    parts = [loss.mean[:MIN_READINGS_PER_PART], *(loss.mean[max(end - size, 0) : end] for end in ends)]
    levels = [level for part in parts if (level := finite_median(part.tolist())) is not None]
    if not levels or (lowest := min(levels)) <= 0:
        return False
    # Few readings show only a loss that ends above where it began.
    share = DIVERGED_SHARE if len(loss) >= PARTS * MIN_READINGS_PER_PART * 2 else 1.0
    return levels[-1] > DIVERGED_FACTOR * lowest and levels[-1] - lowest > share * (levels[0] - lowest)


def _is_overfit(run: Snapshot, loss: Score | None, evaluation: Score | None) -> bool:
    """The evaluation loss has risen from its best while the training loss has gone on falling."""
    if not loss or not evaluation or evaluation.best is None or evaluation.best_step is None:
        return False
    rises = np.diff(run.eval_loss.mean[-RISES - 1 :]) > 0
    share = RISING_SHARE if rises.sum() == RISES else OVERFIT_SHARE
    then = run.loss.until(evaluation.best_step, np.inf) or run.loss[:1]
    score_then = Score.of(Headline(names.LOSS, None, then))
    has_fallen = score_then is not None and loss.recent < score_then.recent
    return has_fallen and evaluation.last > evaluation.best + share * abs(evaluation.best)


def _without_curves(run: Snapshot) -> Snapshot:
    """A curve keeps its whole table alive."""
    return replace(
        run,
        progress=EMPTY_CURVE,
        loss=EMPTY_CURVE,
        eval_loss=EMPTY_CURVE,
        memory=EMPTY_CURVE,
        headline=run.headline and replace(run.headline, curve=EMPTY_CURVE, instead_of=None),
        other_evaluation=None,
        tokens=run.tokens and replace(run.tokens, curve=EMPTY_CURVE),
        throughput=None,
        curves={},
    )
