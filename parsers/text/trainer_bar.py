"""Finds the step of the dicts that Hugging Face's Trainer prints, which only its progress bar shows."""

from collections import deque

from parsers import names
from parsers.text.job import number
from parsers.text.lessons import Lessons, Relearned
from parsers.text.shapes import Plan

# tqdm draws at most ten times a second, so a faster bar may be some steps behind.
_STALE_BELOW_STEP_S = 0.2
# A pipe's buffer holds some hundred dicts.
_MAX_WAITING = 100_000


class TrainerBar:
    """To print a dict, tqdm wipes the bar, writes the dict, and draws the bar again at the true step."""

    def __init__(self, lessons: Lessons) -> None:
        self._lessons = lessons
        # A dict that waits for the bar's next draw; and the step and first value of the last one placed.
        self._held: tuple[int | None, Plan, bytes] | None = None
        self._placed: tuple[float, bytes] | None = None
        self._last: tuple[Plan, bytes] | None = None
        self._wiped = False
        # The step and the total of each draw that followed a wipe.
        self._redraws: deque[tuple[float, float]] = deque(maxlen=_MAX_WAITING)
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
            count, total = self._position()
            # An evaluation's own bar is wiped too, and is nearly always the shorter one.
            if total >= self._longest and count != self._last_redraw and count:
                self._longest, self._last_redraw = total, count
                self._redraws.append((count, total))

    def hold(self, rank: int | None, plan: Plan, line: bytes) -> bool:
        """Take a dict. True if its step is known already."""
        self._held = rank, plan, line
        return bool(self._redraws) if self._lessons.dicts_lag else not self._may_be_stale()

    def release(self) -> tuple[int | None, Plan, bytes, float, float] | None:
        """The held dict with its step and the total."""
        if self._held is None:
            return None
        (rank, plan, line), self._held = self._held, None
        lessons, (count, total), value = self._lessons, self._position(), plan.cells(line)[0]
        if lessons.dicts_lag and self._redraws:
            count, total = self._redraws.popleft()
        elif lessons.dicts_lag and lessons.source:
            lessons.numbered.add(lessons.source)
            lessons.source = None
            raise Relearned
        elif self._placed and self._placed[0] == count and self._placed[1] != value:
            lessons.dicts_lag = True
            raise Relearned
        self._placed = count, value
        return rank, plan, line, count, total

    def _position(self) -> tuple[float, float]:
        assert self._last
        plan, line = self._last
        assert plan.count and plan.total
        return number(line[plan.count]), number(line[plan.total])

    def _may_be_stale(self) -> bool:
        assert self._last
        plan, line = self._last
        for column, cell in zip(plan.layout.columns, plan.cells(line), strict=True):
            if column.meaning.name == names.STEP_S:
                return column.meaning.inverse and number(cell) * _STALE_BELOW_STEP_S > 1
        return True
