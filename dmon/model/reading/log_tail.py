"""The parts of a text log that can explain a failure: what follows its last step, and its start."""

import re
from functools import cached_property
from typing import TypeAlias

from parsers.failures.finding import Finding
from parsers.failures.locations import ProcessLocation, find_locations
from parsers.failures.scan import first_trigger, scan_failures
from parsers.lines.splitter import clean

# Buffered steps can land after an error, so this many lines before the last step are kept too.
LINES_BEFORE = 500
# The lines before a finding may say that its error was caught, or whom it is about.
LEAD_IN_LINES, LEAD_IN_BYTES = 3, 2 << 10
# Of a longer tail, this much of the start is kept, where the first error is, and as much of the end.
HALF_BYTES = 512 << 10
# How much is kept of the start of a whole job's log, and of one rank's, of which there may be thousands.
HEAD_BYTES, RANK_HEAD_BYTES = 256 << 10, 4 << 10
# A shorter first line is no mark of a start.
MIN_FIRST_LINE = 12
# For each attempt, the lines between which the one before it ended.
Gaps: TypeAlias = dict[int, tuple[int, int]]
_NUMBER = re.compile(rb"\d+")


class LogTail:
    """Keeps those parts of one file as it grows, within a fixed size, and scans them for errors on demand."""

    def __init__(self, of_one_rank: bool) -> None:
        self.head, self._head_bytes = b"", RANK_HEAD_BYTES if of_one_rank else HEAD_BYTES
        self.lines_read = 0
        # For each later attempt in the file, the error that ended the one before it.
        self.errors_before: dict[int, Finding | None] = {}
        self._unfinished = b""
        # The last whole lines, which a finding in the next bytes may need.
        self._lead_in = b""
        # Whole lines that may hold findings, each piece with the number of its first line.
        self._pieces: list[tuple[int, bytes]] = []

    def feed(
        self, data: bytes, last_step_line: int, finished: bool = False, gaps: Gaps | None = None
    ) -> None:
        """Takes the file's next bytes, the line of the last step read so far or 0, and any new restarts."""
        if more := data[: max(self._head_bytes - len(self.head), 0)]:
            self.head += more
            self.__dict__.pop("locations", None)
        data = self._unfinished + data
        whole, newline, rest = (data + b"\n" * (finished and data[-1:] not in b"\n")).rpartition(b"\n")
        self._unfinished, whole = rest[-HALF_BYTES:], whole + newline
        first, self.lines_read = self.lines_read + 1, self.lines_read + whole.count(b"\n")
        before = self._pieces
        if before and before[-1][0] + before[-1][1].count(b"\n") == first:
            self._pieces = [*before[:-1], (before[-1][0], before[-1][1] + whole)]
        else:
            self._pieces = [*before, (first - self._lead_in.count(b"\n"), self._lead_in + whole)]
        self._lead_in = _last_lines(self._lead_in + whole[-LEAD_IN_BYTES:])
        self._note_endings(gaps or {})
        keep_from = last_step_line - LINES_BEFORE
        self._pieces = _bounded([kept for piece in self._pieces if (kept := _from(*piece, keep_from))])
        if self._pieces != before:
            self.__dict__.pop("findings", None)

    def _note_endings(self, gaps: Gaps) -> None:
        if not gaps:
            return
        first = min(start for start, _ in gaps.values())
        kept = filter(None, (_from(*piece, first) for piece in self._pieces))
        found = [each for line, text in kept for each in scan_failures(text, line) if _may_end_a_job(each)]
        for attempt, (start, end) in gaps.items():
            self.errors_before[attempt] = next((each for each in found if start <= each.line < end), None)

    @cached_property
    def findings(self) -> list[Finding]:
        return [finding for line, text in self._pieces for finding in scan_failures(text, line)]

    def text_after(self, line: int) -> bytes:
        """What is kept of the lines below that of a finding."""
        kept = (text.split(b"\n", max(line + 1 - first, 0))[-1] for first, text in self._pieces)
        return b"".join(kept) + self._unfinished

    def repeats_first_line(self, text: bytes) -> bool:
        """Whether the text holds the file's first line, with any numbers: a sign that the job began again."""
        first = _NUMBER.sub(b"0", self.head.lstrip().partition(b"\n")[0])
        return len(first) >= MIN_FIRST_LINE and first in _NUMBER.sub(b"0", text).split(b"\n")

    @cached_property
    def locations(self) -> list[ProcessLocation]:
        return find_locations(clean(self.head).decode("utf-8", "replace"))


def _may_end_a_job(error: Finding) -> bool:
    was_caught = error.reach == "caught" or ("logged" in error.facts and error.reach != "uncaught")
    return error.role in ("own", "waiting") and not was_caught


def _last_lines(text: bytes) -> bytes:
    return b"\n".join(text[-LEAD_IN_BYTES:].rsplit(b"\n", LEAD_IN_LINES + 1)[-LEAD_IN_LINES - 1 :])


def _from(line: int, text: bytes, keep_from: int) -> tuple[int, bytes] | None:
    """The piece from that line on, less what comes before anything that might be a finding."""
    if keep_from > line:
        kept = text.count(b"\n") - (keep_from - line)
        if kept <= 0:
            return None
        line, text = keep_from, text[len(text.rsplit(b"\n", kept + 1)[0]) + 1 :]
    if (start := first_trigger(text[:1024])) is None and (start := first_trigger(text)) is None:
        return None
    for _ in range(LEAD_IN_LINES):
        start = text.rfind(b"\n", 0, max(start - 1, 0)) + 1
    return line + text.count(b"\n", 0, start), text[start:]


def _bounded(pieces: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
    if sum(len(text) for _, text in pieces) <= 3 * HALF_BYTES:
        return pieces
    (first_line, first), (last_line, last) = pieces[0], pieces[-1]
    cut = last.find(b"\n", max(len(last) - HALF_BYTES, 0), -1) + 1 or max(len(last) - HALF_BYTES, 0)
    head = first[: first.rfind(b"\n", 0, HALF_BYTES) + 1]
    return [(first_line, head), (last_line + last.count(b"\n", 0, cut), last[cut:])]
