"""The parser of every log that is made of lines: prints, progress bars, tables, CSV and JSON lines."""

from collections.abc import Sequence

from parsers.events import Event, Notice, Reread
from parsers.lines import MAX_LINE_BYTES, LineSplitter
from parsers.patterns import Patterns
from parsers.text.layout import Dialect
from parsers.text.lessons import Lessons, Relearned
from parsers.text.reader import Reader


class TextParser:
    def __init__(self, dialect: Dialect, patterns: tuple[str, ...] = (), kind: str | None = None) -> None:
        """`kind` is the format's name where no named format claims the lines."""
        self._dialect, self._kind = dialect, kind
        self._patterns = Patterns(patterns) if patterns else None
        self._lessons = Lessons()
        self.rewind()

    def rewind(self) -> None:
        self._splitter = LineSplitter()
        self._reader: Reader | None = self._new_reader()
        self._fresh = True
        self._notices: set[str] = set()

    def feed(self, data: bytes) -> list[Event]:
        return self._read(*self._splitter.feed(data), last=False)

    def finish(self) -> list[Event]:
        return self._read(*self._splitter.finish(), last=True)

    def _new_reader(self) -> Reader:
        return Reader(self._dialect, self._lessons, self._patterns, self._kind)

    def _read(self, lines: list[bytes], numbers: Sequence[int], last: bool) -> list[Event]:
        while self._reader:
            try:
                events = self._reader.read(lines, numbers, last)
            except Relearned:
                if not self._fresh:
                    self._reader = None
                    return [Reread()]
                # These are the file's first lines, so they can be read again here.
                self._reader = self._new_reader()
            else:
                self._fresh &= not lines
                return events + self._new_notices()
        return []

    def _new_notices(self) -> list[Event]:
        notices = [
            f"has a line on which the pattern {pattern!r} backtracks without end; the pattern is left out"
            for pattern in (self._patterns.too_slow if self._patterns else ())
        ]
        if self._splitter.too_long:
            notices.append(f"has lines longer than {MAX_LINE_BYTES // 1024} kB, which are skipped")
        new: list[Event] = [Notice(text) for text in notices if text not in self._notices]
        self._notices.update(notices)
        return new
