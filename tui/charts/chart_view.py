"""The x axis, scale, smoothing, zoom and cursor that all charts share, and the keys that change them."""

import math
from dataclasses import dataclass

import numpy as np

from dmon.snapshot import TOKENS_SEEN, CurveKey, Floats, Snapshot
from tui.charts.chart import Axes
from tui.charts.ticks import LABEL_WIDTH, TICK_DIGITS, clock_ticks, count_ticks
from tui.text import numbers
from tui.text.styles import EVENT_SYMBOLS

X_AXES = ("step", "time", "tokens")
SMOOTHINGS = (0.0, 0.02, 0.06, 0.15)
# The cursor crosses a chart in this many presses, and a pan moves by this share of it.
CURSOR_STOPS, PAN_SHARE = 60, 0.25
SIDEWAYS_KEYS = {"shift+left": -1, "H": -1, "shift+right": 1, "L": 1}


@dataclass
class ChartView:
    """How the user has chosen to see the charts. It is kept across updates and views."""

    axis: str = "step"
    log: bool = False
    smoothing: float = 0.0
    # The visible length of the x axis, or None for all of it. Its right end, or None for the newest reading.
    length: float | None = None
    right: float | None = None
    cursor: float | None = None
    # The whole x axis and the x of the first curve's readings, as last drawn.
    _whole: tuple[float, float] = (0.0, 1.0)
    _readings: Floats | None = None

    @property
    def curves(self) -> tuple[CurveKey, ...]:
        """Those that the x axis needs from the monitor."""
        return ((TOKENS_SEEN, None),) if self.axis == "tokens" else ()

    def x_of(self, run: Snapshot, steps: Floats) -> Floats | None:
        """Where a run's steps lie on the x axis. None if its log has no times, or no token counts."""
        if self.axis == "step":
            return steps
        known = run.curves.get((TOKENS_SEEN, None)) if self.axis == "tokens" else run.progress
        if not known or (self.axis == "time" and not known.timed):
            return None
        x = known.mean if self.axis == "tokens" else known.time - run.span.start
        usable = np.isfinite(x)
        if not usable.any():
            return None
        return np.interp(steps, known.step[usable], np.maximum.accumulate(x[usable]))

    def axes(self, run: Snapshot, xs: list[Floats]) -> Axes:
        """For curves whose readings lie at `xs`."""
        low, high = (float(min(x[0] for x in xs)), float(max(x[-1] for x in xs))) if xs else (0.0, 1.0)
        margin = max(1.0, abs(low) * 1e-9)
        self._whole = (low, high) if high - low >= margin / 1000 else (low - margin, high + margin)
        self._readings = xs[0] if xs else None
        events = []
        for kind, symbol in EVENT_SYMBOLS.items():
            steps = [event.step for event in run.events if event.kind == kind and event.step is not None]
            if steps and (places := self.x_of(run, np.array(steps, dtype=np.float64))) is not None:
                events += [(x, symbol) for x in places.tolist()]
        ticks = clock_ticks if self.axis == "time" else count_ticks
        return Axes(*self._window(), self._tick_label, ticks, self.log, self.smoothing, self.cursor, events)

    def value(self, x: Floats | None, values: Floats) -> float | None:
        """At the cursor, or else the latest."""
        row = len(values) if self.cursor is None or x is None else int(x.searchsorted(self.cursor, "right"))
        return float(values[row - 1]) if row else None

    def describe(self, run: Snapshot) -> str:
        unit = run.step_unit if self.axis == "step" else self.axis
        label = numbers.whole if self.axis == "step" else self._label
        at = "" if self.cursor is None else f"at {unit} {label(self.cursor)}"
        notes = {at: at, "zoomed": self.length, "log": self.log, "smoothed": self.smoothing}
        notes[f"by {unit}"] = not at and unit != "step"
        return ", ".join(note for note, applies in notes.items() if applies)

    def handle_key(self, key: str) -> bool:
        left, right = self._window()
        if key == "s":
            self.smoothing = SMOOTHINGS[(SMOOTHINGS.index(self.smoothing) + 1) % len(SMOOTHINGS)]
        elif key == "l":
            self.log = not self.log
        elif key == "x":
            self.axis = X_AXES[(X_AXES.index(self.axis) + 1) % len(X_AXES)]
            self.reset()
        elif key in ("+", "=", "-"):
            self._zoom(2.0 if key == "-" else 0.5)
        elif key in ("left", "right"):
            self._move_cursor((right - left) / CURSOR_STOPS * (-1 if key == "left" else 1))
        elif key in SIDEWAYS_KEYS:
            self._pan_to(right + (right - left) * PAN_SHARE * SIDEWAYS_KEYS[key])
        elif key == "0" or (key == "escape" and (self.cursor is not None or self.length)):
            self.reset()
        else:
            return False
        return True

    def handle_click(self, x: int, panel_width: int) -> None:
        """Put the cursor at this column of a chart's box."""
        left, right = self._window()
        share = (x - LABEL_WIDTH - 2) / max(panel_width - LABEL_WIDTH - 4, 1)
        self.cursor = left + (right - left) * min(max(share, 0.0), 1.0)
        self._move_cursor(0.0)

    def reset(self) -> None:
        self.length = self.right = self.cursor = None

    def _window(self) -> tuple[float, float]:
        low, high = self._whole
        length = min(self.length or math.inf, high - low)
        right = min(max(high if self.right is None else self.right, low + length), high)
        return right - length, right

    def _pan_to(self, right: float) -> None:
        self.right = right if right < self._whole[1] else None

    def _zoom(self, factor: float) -> None:
        left, right = self._window()
        low, high = self._whole
        readings = len(self._readings) if self._readings is not None else 1
        length = max((right - left) * factor, (high - low) * min(4 / readings, 1.0))
        self.length = length if length < high - low else None
        if self.cursor is not None:
            self._pan_to(self.cursor + length / 2)

    def _move_cursor(self, by: float) -> None:
        """The cursor always lands on a reading, and a key moves it by at least one."""
        if (x := self._readings) is None:
            return
        left, right = self._window()
        if self.cursor is None or not left <= self.cursor <= right:
            self.cursor = float(x[max(int(x.searchsorted(right, "right")) - 1, 0)])
            return
        row = x.searchsorted(self.cursor + by) if by > 0 else x.searchsorted(self.cursor + by, "right") - 1
        self.cursor = float(x[min(max(int(row), 0), len(x) - 1)])
        if not left <= self.cursor <= right:
            self._pan_to(self.cursor + (right - left if by < 0 else 0))

    def _label(self, x: float, digits: int = 6) -> str:
        if self.axis == "time":
            return numbers.clock(max(x, 0))
        return f"{x:.0f}" if abs(x) < 10_000 else numbers.short(x, digits)

    def _tick_label(self, tick: float) -> str:
        return self._label(tick, TICK_DIGITS)
