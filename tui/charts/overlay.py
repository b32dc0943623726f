"""Draws several runs in one chart. Each has a letter, and the highlighted one is drawn on top."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from string import ascii_letters

from dmon.leaderboard import Leaderboard, Standing
from dmon.live import Update
from dmon.snapshot import EMPTY_CURVE, Curve, Snapshot
from tui.charts.chart import Marks
from tui.charts.panels import RUN_COLOURS, Trace
from tui.text.styles import CURSOR, DIM

# A chart's title names up to this many runs, and of more only the highlighted one.
RUNS_IN_TITLE = 3
# Where the highlighted run's letter stands, as shares of its curve's visible length.
HIGHLIGHTED_MARKS = (0.15, 0.4, 0.7, 1.0)
# The others' letters are spread over the later part, where the curves have drawn apart.
FIRST_MARK = 0.35


@dataclass(frozen=True)
class OverlaidRun:
    """A run, with what tells its curves from the others'."""

    run: Snapshot
    standing: Standing
    letter: str
    style: str
    is_highlighted: bool

    @property
    def symbol(self) -> tuple[str, str]:
        """Its letter as the charts and the legend show it."""
        return self.letter, f"{self.style} {CURSOR}" if self.is_highlighted else self.style.replace(DIM, "")


class Overlay:
    """The shown run and those that are overlaid on it. A run looks the same in every chart."""

    def __init__(self, update: Update, highlighted: Path | None) -> None:
        assert update.run and update.overlay_board
        self.board: Leaderboard = update.overlay_board
        runs = [update.run, *update.overlay]
        chosen = next((run for run in runs if run.path == highlighted), runs[0])
        # Colours that repeat would tell nothing apart, so among many runs only the highlighted one has one.
        is_few = len(runs) <= len(RUN_COLOURS)
        self.runs = []
        for run, standing, letter, colour in zip(
            runs, self.board.given, cycle(ascii_letters), cycle(RUN_COLOURS)
        ):
            own, other = (colour, colour) if is_few else (RUN_COLOURS[0], DIM)
            style = f"bold {own}" if run is chosen else other
            self.runs.append(OverlaidRun(run, standing, letter, style, run is chosen))
        self.highlighted = next(each for each in self.runs if each.is_highlighted)

    def traces(self, metric: str, curve_of: Callable[[Snapshot], Curve | None]) -> list[Trace]:
        """One for each run that has the curve, and for the highlighted one in any case."""
        traces = []
        for at, each in enumerate(self.runs):
            if not (curve := curve_of(each.run)) and not each.is_highlighted:
                continue
            own_place = 1 - (1 - FIRST_MARK) * (at + 0.5) / len(self.runs)
            places = HIGHLIGHTED_MARKS if each.is_highlighted else (own_place,)
            is_named = each.is_highlighted or len(self.runs) <= RUNS_IN_TITLE
            has_diverged = each.standing.result.fault in ("diverged", "NaN")
            on_top, is_crowded = each.is_highlighted, len(self.runs) > len(RUN_COLOURS)
            marks = Marks(each.symbol, places, on_top, on_top and is_crowded, on_top or not has_diverged)
            label = each.standing.label * is_named
            traces.append(
                Trace(label, each.run, curve or EMPTY_CURVE, each.style, metric=metric, marks=marks)
            )
        return traces
