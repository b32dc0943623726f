"""Finds the step of the dicts that Hugging Face's Trainer prints, which only its progress bar shows."""

from collections import deque

from parsers import names
from parsers.text.job import number
from parsers.text.shapes import Plan

# tqdm draws at most ten times a second, so a faster bar may be some steps behind.
_STALE_BELOW_STEP_S = 0.2
# A pipe's buffer holds some hundred dicts.
_MAX_WAITING = 100_000


class TrainerBar:
    """To print a dict, tqdm wipes the bar, writes the dict, and draws the bar again at the true step."""

    def __init__(self) -> None:
        self._last: tuple[Plan, bytes] | None = None
        self._wiped = False
        # The step and the total of each draw that followed a wipe.
        self.redraws: deque[tuple[float, float]] = deque(maxlen=_MAX_WAITING)
        self._last_redraw = 0.0
        self._longest = 0.0

    @property
    def seen(self) -> bool:
        return self._last is not None

    def wipe(self) -> None:
        self._wiped = self.seen

    def draw(self, plan: Plan, line: bytes) -> None:
        self._last = plan, line
        if self._wiped:
            self._wiped = False
            count, total = self.position()
            # An evaluation's own bar is wiped too, and is nearly always the shorter one.
            if total >= self._longest and count != self._last_redraw and count:
                self._longest, self._last_redraw = total, count
                self.redraws.append((count, total))

    def position(self) -> tuple[float, float]:
        assert self._last
        plan, line = self._last
        assert plan.count and plan.total
        return number(line[plan.count]), number(line[plan.total])

    def may_be_stale(self) -> bool:
        assert self._last
        plan, line = self._last
        for column, cell in zip(plan.layout.columns, plan.cells(line), strict=True):
            if column.meaning.name == names.STEP_S:
                return column.meaning.inverse and number(cell) * _STALE_BELOW_STEP_S > 1
        return True
