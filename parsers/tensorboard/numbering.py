"""Finds tags whose step stands still, as it does if `add_scalar` is given none, and numbers readings."""

from collections import Counter

import numpy as np

from parsers.events import LINE, STEP, Floats

# Two readings at one step may be a closing summary of the only step so far.
_MIN_READINGS = 3
# A logger may write a tag such as `epoch` a few times at a step, and an accumulated batch has some parts.
_MANY_READINGS = 10

_NUMBERED = "logs at a step that stands still, so its readings are numbered"
_REPEATED = "logs a tag many times at one step; each step shows its last reading"


class Numbering:
    """Readings are numbered while the loss's step stands still, or without a loss, while every tag's does."""

    def __init__(self) -> None:
        # These survive a rewind: the tags whose step has moved, and each tag's readings at its first step.
        self._moved: set[str] = set()
        self._at_first_step: dict[str, int] = {}
        self.is_active = False
        self.rewind()

    def rewind(self) -> None:
        self._first_step: dict[str, float] = {}
        self._counted: Counter[str] = Counter()
        self._numbered: Counter[str] = Counter()

    def watch(self, found: dict[str, Floats]) -> None:
        for tag in (tag for tag in found if tag not in self._moved):
            steps = found[tag][:, STEP]
            moves = np.flatnonzero(steps != self._first_step.setdefault(tag, steps[0]))
            self._counted[tag] += int(moves[0]) if len(moves) else len(steps)
            self._at_first_step[tag] = max(self._at_first_step.get(tag, 0), self._counted[tag])
            if len(moves):
                self._moved.add(tag)

    def decide(self, loss: str | None) -> bool:
        """True if the decision has changed."""
        tags = [loss] if loss else self._at_first_step.keys()
        before, self.is_active = (
            self.is_active,
            self._moved.isdisjoint(tags)
            and any(self._at_first_step.get(tag, 0) >= _MIN_READINGS for tag in tags),
        )
        return before != self.is_active

    def number(self, found: dict[str, Floats], loss: str | None) -> None:
        """In place. Every tag gets the number of the last loss before it, so that all share one axis."""
        for tag, rows in found.items():
            places = found[loss or tag][:, LINE] if (loss or tag) in found else np.empty(0)
            rows[:, STEP] = self._numbered[loss or tag] + np.searchsorted(places, rows[:, LINE], "right")
        self._numbered.update({tag: len(rows) for tag, rows in found.items()})

    def notices(self) -> list[str]:
        if self.is_active:
            return [_NUMBERED]
        return [_REPEATED] if max(self._at_first_step.values(), default=0) >= _MANY_READINGS else []
