"""The parser of every log that is made of lines: prints, progress bars, tables, CSV and JSON lines."""

from collections.abc import Sequence
from functools import lru_cache, partial

from parsers.events import Event, Notice, Reparse
from parsers.lines.splitter import MAX_LINE_BYTES, LineSplitter
from parsers.text.boxes import BoxSorter
from parsers.text.line.layout import Dialect
from parsers.text.line.patterns import UserPatterns
from parsers.text.line.plans import PlanCache
from parsers.text.reader import LineReader
from parsers.text.saves import printed_saves
from parsers.text.series.state import LearnedFormat, NeedsReparse
from parsers.text.torn import RECENT_LINES, is_torn
from parsers.vocabulary import TOO_MANY_METRICS

# Bounds the memory that a log of ever new table headers can take.
_MAX_DIALECTS = 16


class TextParser:
    """Splits bytes into lines for a `LineReader`, and starts over when that raises `NeedsReparse`."""

    def __init__(self, dialect: Dialect, patterns: tuple[str, ...] = (), format_name: str = "text") -> None:
        """`format_name` is reported where no named format matches the loss's lines."""
        self._patterns = UserPatterns(patterns) if patterns else None
        self._learned = LearnedFormat()
        # Kept through a reparse, which then need not analyse the lines again.
        plans_for = lru_cache(_MAX_DIALECTS)(PlanCache)
        self._new_reader = partial(LineReader, dialect, self._learned, self._patterns, format_name, plans_for)
        self.rewind()

    def rewind(self) -> None:
        self._splitter = LineSplitter()
        self._boxes = BoxSorter()
        # None from a `Reparse` event until the rewind that it asks for.
        self._reader: LineReader | None = self._new_reader()
        self._at_start = True
        self._recent: list[bytes] = []

    def feed(self, data: bytes) -> list[Event]:
        lines, numbers = self._splitter.feed(data)
        self._recent = (self._recent + lines[-RECENT_LINES:])[-RECENT_LINES:]
        return self._read(lines, numbers, last=False)

    def finish(self) -> list[Event]:
        lines, numbers = self._splitter.finish()
        return self._read(
            [b"" if is_torn(line, self._recent) else line for line in lines], numbers, last=True
        )

    def _read(self, lines: list[bytes], numbers: Sequence[int], last: bool) -> list[Event]:
        lines, numbers = self._boxes.feed(lines, numbers, last)
        while self._reader:
            try:
                events = self._reader.read(lines, numbers, last)
            except NeedsReparse:
                if not self._at_start:
                    self._reader = None
                    return [Reparse()]
                # These are the file's first lines, so they can be read again here.
                self._reader = self._new_reader()
            else:
                self._at_start &= not lines
                return [*events, *printed_saves(lines, numbers), *self._notices(self._reader)]
        return []

    def _notices(self, reader: LineReader) -> list[Event]:
        too_slow = "has a line on which the pattern {!r} backtracks without end; the pattern is left out"
        notices = list(map(too_slow.format, self._patterns.too_slow if self._patterns else ()))
        if self._splitter.too_long:
            notices.append(f"has lines longer than {MAX_LINE_BYTES // 1024} kB, which are skipped")
        if reader.rows.too_many_metrics:
            notices.append(TOO_MANY_METRICS)
        notices += filter(None, (self._learned.counter_notice, reader.notice))
        side_loop = "has a loop of {:,.0f} batches between its passes of training, whose losses are left out"
        notices += map(side_loop.format, sorted(self._learned.side_totals))
        return list(map(Notice, notices))
