"""Tab 6, where the time of a step goes."""

from dataclasses import replace

from dmon.live import ViewRequest
from dmon.snapshot import Profile, ProfileRequest, Snapshot, SourceLine
from tui.charts.phases import legend, stacked_bars
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, box, wrapped
from tui.draw.table import table
from tui.text import profile as text
from tui.text.columns import with_values
from tui.text.styles import DIM
from tui.views.view import FooterKeys, ScreenState, View

# The table keeps this many lines before the chart gets a row, and the chart is not drawn lower than this.
MIN_LINES, MIN_CHART_ROWS, MAX_CHART_ROWS = 4, 4, 21


class ProfileTab(View):
    """The split of a step over time, what stands out, and the lines that take the most time."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._wanted = ProfileRequest()
        self._cursor: Cursor[SourceLine] = Cursor()

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        if (profile := run.profile) is None:
            return self._why_none(run)
        sentences = [
            *(line for each in text.findings(profile) for line in wrapped(each, width - 4, limit=2)),
            *(line for each in profile.notes for line in wrapped(each, width - 4, DIM)),
        ]
        key = legend(profile.phases, width - 2) if profile.phases else []
        lines = text.shown_lines(profile)
        # Two boxes have four rows of borders, and the table has a header.
        room = height - 5 - len(key) - min(len(lines), MIN_LINES)
        if room + min(len(lines), MIN_LINES) < 1:
            return self._lines(profile, lines, width, height)
        sentences = sentences[: max(room - MIN_CHART_ROWS, min(room, 2), 0)]
        room -= len(sentences)
        rows = min(room, MAX_CHART_ROWS, max(height * 2 // 5, room + MIN_LINES - len(lines)))
        chart = stacked_bars(profile.periods, width - 2, rows) if key and rows >= MIN_CHART_ROWS else []
        content = [*chart, *key, *([(" ", ""), *line] for line in sentences)]
        window = "last minute (w)" if self._wanted.recent else "whole run (w)"
        above = box(text.scope(profile).rstrip("."), content, width, len(content) + 2, window)
        return [*above, *self._lines(profile, lines, width, height - len(above))]

    def request(self) -> ViewRequest:
        return ViewRequest(profile=self._wanted)

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        window = ("w", "whole run" if self._wanted.recent else "last minute")
        run = self.state.update.run
        return [window, *([("←→", "rank")] if run and len(run.ranks) > 1 else []), ("↑↓", "line"), *playback]

    def handle_key(self, key: str) -> bool:
        run = self.state.update.run
        if key == "w":
            self._wanted = replace(self._wanted, recent=not self._wanted.recent)
        elif key in ("left", "right") and run:
            choices = [None, *(each.rank for each in run.ranks)]
            index = choices.index(self._wanted.rank) if self._wanted.rank in choices else 0
            rank = choices[(index + (1 if key == "right" else -1)) % len(choices)]
            self._wanted = replace(self._wanted, rank=rank)
        else:
            return self._cursor.handle_key(key)
        return True

    def _lines(self, profile: Profile, lines: list[SourceLine], width: int, height: int) -> list[Line]:
        if not lines:
            return box(text.lines_title(profile), "No line has been sampled yet.", width, height)
        shown = self._cursor.show(lines, max(height - 3, 1))
        header, *rows = table(
            with_values(text.LINE_COLUMNS, lines), shown, [(" ", "")] * len(shown), width - 2, None
        )
        title = text.lines_title(profile)
        note = "←→ rank" * (profile.ranks > 1)
        return box(title, [header, *self._cursor.highlight(rows, width - 2)], width, height, note)

    def _why_none(self, run: Snapshot) -> str:
        if self._wanted.rank is not None:
            return f"Rank {self._wanted.rank} has logged no profile. ← and → choose another."
        if run.format == "harness":
            return (
                "No profile so far. It begins after the first step, but not in logs of dmon's first release."
            )
        return (
            "This log has no profile. Start the job with dmon run or python -m harness to log one, "
            "or use dmon profile, which samples a live job for a few seconds."
        )
