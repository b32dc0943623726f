"""The headline metric: the one by which a run is shown, ranked and judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

import numpy as np

from dmon import words
from dmon.errors import InputError
from dmon.model.curve import EMPTY_CURVE, Curve
from dmon.model.metric_names import Goal, goal_of, meant_by, reward_among
from dmon.model.run_at import RunAt
from parsers import names
from parsers.vocabulary import is_evaluation

# A message lists this many of a log's metrics.
MAX_NAMES = 6


@dataclass(frozen=True)
class MetricChoice:
    """The headline that the user asked for."""

    name: str
    # None leaves it to the name.
    goal: Goal | None = None
    # It came from `--metric`, so a command that finds it in no run refuses.
    is_required: bool = False

    @staticmethod
    def parse(text: str, is_required: bool = False) -> "MetricChoice":
        """`NAME`, `NAME:max` or `NAME:min`. A name may have colons of its own."""
        name, colon, goal = text.strip().rpartition(":")
        if colon and goal.lower() in ("max", "min"):
            return MetricChoice(name, "max" if goal.lower() == "max" else "min", is_required)
        return MetricChoice(text.strip(), None, is_required)

    @staticmethod
    def after(before: "MetricChoice | None", name: str) -> "MetricChoice | None":
        """Picking a name again tries its other goals, and then goes back to the default."""
        goals: list[Goal | None] = [goal_of(name), "max", "min"]
        choices = [*(MetricChoice(name, goal) for goal in dict.fromkeys(goals)), None]
        return choices[choices.index(before) + 1] if before and before in choices else choices[0]


@dataclass(frozen=True)
class Headline:
    """A run's headline metric. The curve is empty where the user chose one that the run has not logged."""

    name: str
    # None where neither the user nor the name says which way is better. Then nothing is best.
    goal: Goal | None
    curve: Curve
    chosen: bool = False
    # Of a chosen one: what the headline would be without that choice.
    instead_of: "Headline | None" = None

    @property
    def default(self) -> "Headline | None":
        return self.instead_of if self.chosen else self

    @property
    def judged(self) -> "Headline | None":
        """The one that alerts follow. A choice that has no readings or no goal does not turn them off."""
        return self if self.goal and len(self.curve) else self.default

    @property
    def last(self) -> float | None:
        return self.curve.last

    @property
    def best(self) -> float | None:
        return None if self._best_row is None else float(self.curve.mean[self._best_row])

    @property
    def best_step(self) -> int | None:
        return None if self._best_row is None else int(self.curve.step[self._best_row])

    @property
    def is_loss(self) -> bool:
        return self.name == names.LOSS

    @property
    def is_reward(self) -> bool:
        return len(self.curve) > 0 and reward_among([self.name]) is not None

    @cached_property
    def _best_row(self) -> int | None:
        is_finite = np.isfinite(self.curve.mean)
        if self.goal is None or not is_finite.any():
            return None
        values = self.curve.mean if self.goal == "max" else -self.curve.mean
        return int(np.where(is_finite, values, -np.inf).argmax())


class ChoiceCheck:
    """Refuses a `--metric` that none of a command's runs has logged."""

    def __init__(self, choice: MetricChoice | None) -> None:
        self._missing = choice if choice and choice.is_required else None
        self._logged: dict[str, None] = {}

    def add(self, at: RunAt) -> None:
        if self._missing and len(logged_as(self._missing, at)) == 1:
            self._missing = None
        elif self._missing:
            self._logged.update(dict.fromkeys(at.metric_names))

    def require(self) -> None:
        # A job that died before its first reading has a diagnosis to show.
        if self._missing and self._logged:
            raise InputError(_not_found(self._missing, list(self._logged)))


def of_run(at: RunAt, choice: MetricChoice | None) -> Headline | None:
    """With none chosen: a reward, else the loss, else whatever the run has. None if that is nothing."""
    name = _default_name(at)
    default = None if name is None else Headline(name, goal_of(name), at.curve(name))
    if choice is None:
        return default
    meant = logged_as(choice, at)
    name, curve = (meant[0], at.curve(meant[0])) if len(meant) == 1 else (choice.name, EMPTY_CURVE)
    return Headline(name, choice.goal or goal_of(name), curve, chosen=True, instead_of=default)


def other_evaluation(at: RunAt) -> Headline | None:
    """For a run without an evaluation loss: its first evaluation of known goal, such as `val_acc`."""
    if at.eval_loss_name in at.metric_names:
        return None
    name = next((name for name in at.metric_names if is_evaluation(name) and goal_of(name)), None)
    return Headline(name, goal_of(name), at.curve(name)) if name else None


def logged_as(choice: MetricChoice, at: RunAt) -> list[str]:
    if choice.name == names.EVAL_LOSS and at.eval_loss_name in at.metric_names:
        return [at.eval_loss_name]
    return meant_by(choice.name, at.metric_names)


def notice(at: RunAt, choice: MetricChoice | None) -> str | None:
    """What keeps the chosen metric from being shown or judged."""
    if choice is None or not at.metric_names:
        return None
    if len(meant := logged_as(choice, at)) != 1:
        return _not_found(choice, at.metric_names)
    if (choice.goal or goal_of(meant[0])) is None:
        return f"To get the best {meant[0]} and an alert, choose {meant[0]}:max or {meant[0]}:min."
    return None


def _not_found(choice: MetricChoice, logged: Sequence[str]) -> str:
    if len(meant := meant_by(choice.name, logged)) > 1:
        return f"The metric {choice.name} may mean {words.listed(meant[:MAX_NAMES], 'or')}. Give it in full."
    missing = f"No metric named {choice.name} has been logged."
    if choice.name.rpartition(":")[0] in logged:
        return f"{missing} After a colon, only max or min may follow."
    nearest = get_close_matches(choice.name, logged, MAX_NAMES, cutoff=0)
    more = [f"{len(logged) - len(nearest):,} more"] if len(logged) > len(nearest) else []
    return f"{missing} The log has {words.listed(nearest + more, 'and') or 'none yet'}."


def _default_name(at: RunAt) -> str | None:
    own = [name for name in at.metric_names if name not in names.ALL]
    first = [reward_among(own), names.LOSS, at.eval_loss_name]
    with_goal = sorted(filter(goal_of, own), key=lambda name: not is_evaluation(name))
    candidates = (name for group in (first, with_goal, own) for name in group if name)
    return next((name for name in candidates if len(at.curve(name))), None)
