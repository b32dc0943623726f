"""How the charts are looked at: axis, scale, smoothing, zoom and cursor. All charts share one lens."""

import math
from dataclasses import dataclass

import numpy as np

from dmon.snapshot import TOKENS_SEEN, Floats, Snapshot
from tui import figures
from tui.draw.chart import Frame
from tui.draw.scale import round_numbers

AXES = ("step", "time", "tokens")
SMOOTHINGS = (0.0, 0.02, 0.06, 0.15)
# The cursor crosses a chart in this many presses, and a pan moves by this share of it.
CURSOR_STOPS, PAN_SHARE = 60, 0.25
MARK_SIGNS = {
    "checkpoint": ("◆", "blue"),
    "restart": ("↻", "bold magenta"),
    "alert": ("▲", "bold yellow"),
    "failure": ("✗", "bold red"),
}
_TIME_GAPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14_400, 21_600, 43_200)


@dataclass
class Lens:
    axis: str = "step"
    log: bool = False
    smoothing: float = 0.0
    # The visible length of the axis and its right end. None shows all, and follows the newest reading.
    length: float | None = None
    right: float | None = None
    cursor: float | None = None
    # The whole axis and the main curve's readings on it, as last drawn.
    _whole: tuple[float, float] = (0.0, 1.0)
    _readings: Floats | None = None

    def x_of(self, run: Snapshot, steps: Floats) -> Floats | None:
        """Where a run's steps lie on the axis. None if its log does not tell."""
        if self.axis == "step":
            return steps
        known = run.curves.get((TOKENS_SEEN, None)) if self.axis == "tokens" else run.progress
        if not known or (self.axis == "time" and not known.timed):
            return None
        along = known.mean if self.axis == "tokens" else known.time - run.span.start
        usable = np.isfinite(along)
        return (
            np.interp(steps, known.step[usable], np.maximum.accumulate(along[usable]))
            if usable.any()
            else None
        )

    def frame(self, run: Snapshot, xs: list[Floats]) -> Frame:
        xs = [x for x in xs if len(x)]
        low, high = (min(x[0] for x in xs), max(x[-1] for x in xs)) if xs else (0.0, 1.0)
        room = max(1.0, abs(low) * 1e-9)
        self._whole = (
            (float(low), float(high))
            if high - low >= room / 1000
            else (float(low - room), float(high + room))
        )
        self._readings = xs[0] if xs else None
        marked = [mark for mark in run.events if mark.kind in MARK_SIGNS and mark.step is not None]
        marked.sort(key=lambda mark: list(MARK_SIGNS).index(mark.kind))
        places = self.x_of(run, np.array([mark.step for mark in marked], dtype=np.float64))
        marks = (
            []
            if places is None
            else [(x, *MARK_SIGNS[m.kind]) for x, m in zip(places.tolist(), marked, strict=True)]
        )
        return Frame(*self._window(), self._label, self._ticks, self.log, self.smoothing, self.cursor, marks)

    def value(self, x: Floats | None, values: Floats) -> float | None:
        """At the cursor, or else the latest."""
        if self.cursor is None or x is None or not len(x):
            return float(values[-1]) if len(values) else None
        row = int(x.searchsorted(self.cursor, "right")) - 1
        return float(values[row]) if row >= 0 else None

    def describe(self, run: Snapshot) -> str:
        unit = run.step_unit if self.axis == "step" else self.axis
        show = figures.whole if self.axis == "step" else self._label
        at = "" if self.cursor is None else f"at {unit} {show(self.cursor)}"
        notes = (
            at,
            self.length and "zoomed",
            self.log and "log",
            self.smoothing and "smoothed",
            not at and unit != "step" and f"by {unit}",
        )
        return ", ".join(note for note in notes if isinstance(note, str) and note)

    def press(self, key: str) -> bool:
        left, right = self._window()
        if key == "s":
            self.smoothing = SMOOTHINGS[(SMOOTHINGS.index(self.smoothing) + 1) % len(SMOOTHINGS)]
        elif key == "l":
            self.log = not self.log
        elif key == "x":
            self.axis = AXES[(AXES.index(self.axis) + 1) % len(AXES)]
            self.reset()
        elif key in ("+", "=", "-"):
            self._zoom(2.0 if key == "-" else 0.5)
        elif key in ("left", "right"):
            self._move_cursor((right - left) / CURSOR_STOPS * (-1 if key == "left" else 1))
        elif key in ("shift+left", "shift+right", "H", "L"):
            self._show_until(right + (right - left) * PAN_SHARE * (-1 if key in ("shift+left", "H") else 1))
        elif key == "0" or (key == "escape" and (self.cursor is not None or self.length)):
            self.reset()
        else:
            return False
        return True

    def point_at(self, share: float) -> None:
        left, right = self._window()
        self.cursor = left + (right - left) * min(max(share, 0.0), 1.0)
        self._move_cursor(0.0)

    def reset(self) -> None:
        self.length = self.right = self.cursor = None

    def _window(self) -> tuple[float, float]:
        low, high = self._whole
        length = min(self.length or math.inf, high - low)
        right = min(max(high if self.right is None else self.right, low + length), high)
        return right - length, right

    def _show_until(self, right: float) -> None:
        self.right = right if right < self._whole[1] else None

    def _zoom(self, factor: float) -> None:
        left, right = self._window()
        low, high = self._whole
        readings = len(self._readings) if self._readings is not None else 1
        length = max((right - left) * factor, (high - low) * min(4 / readings, 1.0))
        self.length = length if length < high - low else None
        if self.cursor is not None:
            self._show_until(self.cursor + length / 2)

    def _move_cursor(self, by: float) -> None:
        """Onto a reading, and by one at least."""
        if (x := self._readings) is None:
            return
        left, right = self._window()
        if self.cursor is None or not left <= self.cursor <= right:
            self.cursor = float(x[max(int(x.searchsorted(right, "right")) - 1, 0)])
            return
        row = (
            int(x.searchsorted(self.cursor + by, "right")) - 1
            if by <= 0
            else int(x.searchsorted(self.cursor + by))
        )
        self.cursor = float(x[min(max(row, 0), len(x) - 1)])
        if not left <= self.cursor <= right:
            self._show_until(self.cursor + (right - left if by < 0 else 0))

    def _label(self, x: float) -> str:
        if self.axis == "time":
            return figures.clock(max(x, 0))
        return f"{x:.0f}" if abs(x) < 10_000 else figures.short(x, 6)

    def _ticks(self, left: float, right: float, most: int) -> list[float]:
        if self.axis != "time":
            return round_numbers(left, right, most, least_gap=1)
        rough = (right - left) / most
        gap = next((gap for gap in _TIME_GAPS_S if gap >= rough), math.ceil(rough / 86_400) * 86_400)
        return [index * float(gap) for index in range(math.ceil(left / gap), math.floor(right / gap) + 1)]
