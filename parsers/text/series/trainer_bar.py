"""Finds the step of the dicts that Hugging Face's Trainer prints, which only its progress bar shows."""

from collections import deque

from parsers import names
from parsers.text.series.state import LearnedFormat, LogLine, NeedsReparse, to_number

# tqdm draws at most ten times a second, so a faster bar may be some steps behind.
_STALE_BELOW_STEP_S = 0.2
# A pipe's buffer holds some hundred dicts.
_MAX_WAITING = 100_000


class TrainerBar:
    """To print a dict, tqdm clears the bar, writes the dict, and draws the bar again at the true step."""

    def __init__(self, learned: LearnedFormat) -> None:
        self._learned = learned
        self.last_draw: LogLine | None = None
        self._cleared = False
        # A dict that waits for the bar's next draw; and the step, loss and epoch of the last one released.
        self._held: LogLine | None = None
        self._released: tuple[float, list[bytes]] | None = None
        # The step and the total of each draw that followed a `clear`, and of the last such draw.
        self._redraws: deque[tuple[float, float]] = deque(maxlen=_MAX_WAITING)
        self._last_redraw = (0.0, 0.0)
        # The last draw of the longest bar that has not come to its end.
        self._longest: tuple[float, float] = (0.0, 0.0)

    def clear(self) -> None:
        self._cleared = self.last_draw is not None

    def draw(self, line: LogLine) -> None:
        self.last_draw = line
        count, total = self._position()
        if total >= self._longest[1] or self._longest[0] >= self._longest[1]:
            self._longest = count, total
        if self._cleared:
            self._cleared = False
            # An evaluation's own bar is cleared too, and is nearly always the shorter one.
            if count not in (0, self._last_redraw[0]) and total >= self._last_redraw[1]:
                self._last_redraw = count, total
                self._redraws.append((count, total))

    def unfinished_total(self) -> float | None:
        """The job's total, for dicts that the bar gives no steps."""
        count, total = self._longest
        return total if count < total else None

    def hold(self, line: LogLine) -> bool:
        """Take a dict. True if its step is known already."""
        self._held = line
        return bool(self._redraws) if self._learned.dicts_lag else not self._may_be_stale()

    def release(self) -> tuple[LogLine, float, float] | None:
        """The held dict, with its step and the total."""
        line, self._held = self._held, None
        if line is None:
            return None
        learned, (count, total), value = self._learned, self._position(), _loss_and_epoch(line)
        if learned.dicts_lag and self._redraws:
            count, total = self._redraws.popleft()
        elif learned.dicts_lag and learned.loss_key:
            learned.numbered.add(learned.loss_key)
            learned.loss_key = None
            raise NeedsReparse
        elif self._released and self._released[0] == count and self._released[1] != value:
            learned.dicts_lag = True
            raise NeedsReparse
        self._released = count, value
        return line, count, total

    def _position(self) -> tuple[float, float]:
        bar = self.last_draw
        assert bar and bar.plan.count and bar.plan.total
        return to_number(bar.text[bar.plan.count]), to_number(bar.text[bar.plan.total])

    def _may_be_stale(self) -> bool:
        bar = self.last_draw
        assert bar
        for column, cell in zip(bar.plan.layout.columns, bar.plan.cells(bar.text), strict=True):
            if column.meaning.name == names.STEP_S:
                return column.meaning.inverse and to_number(cell) * _STALE_BELOW_STEP_S > 1
        return True


def _loss_and_epoch(line: LogLine) -> list[bytes]:
    """What is the same in every node's copy of a dict. Its rates are not."""
    cells = zip(line.plan.layout.columns, line.plan.cells(line.text), strict=True)
    return [cell for column, cell in cells if column.meaning.name in (names.LOSS, "epoch")]
