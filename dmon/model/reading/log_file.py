"""Follows one file of a run, and parses what is new in it."""

import math
import time
from typing import Literal, TypeAlias

import numpy as np

from dmon.discovery.files import RunFile
from dmon.follow import CHUNK_BYTES, FIRST_CHUNK_BYTES, Rewritten, open_log
from dmon.model.reading.columns import Columns
from dmon.model.reading.log_tail import LogTail
from dmon.model.reading.parsed_log import ParsedLog
from parsers import names
from parsers.detect import HEAD_BYTES, ReadOptions, choose_parser
from parsers.events import STEP, Event, Parser, Reparse, Resumed, Unreadable
from parsers.failures.finding import Finding

# "follow" waits for the rest of a last line, "once" takes it as it is, and "ends" also skips a large file's
# middle.
ReadMode: TypeAlias = Literal["follow", "once", "ends"]

# A quiet file is polled after this share of its silence, and no file sooner than after these seconds.
POLL_SHARE, SOONEST_POLL_S = 0.1, 0.05
# After this long no more of a half-written last line is coming, so it is taken as it is.
ABANDONED_S = 600
# Clocks in a cluster differ by less. A log whose records are older than its file by more was copied.
MAX_SKEW_S = 3600
# A chunk costs a visit to each table, so in a file of many tags or ranks it is larger, up to a limit.
CHUNK_BYTES_PER_TABLE, MAX_CHUNK_BYTES = 3 << 10, 4 << 20
# Text that is slow to parse comes in chunks of about this much CPU time, so that its progress shows.
CHUNK_S = 0.5
_NOT_PRINTED = ("harness", "tensorboard")


class LogFile:
    """One file's reader and parser, what they have yielded so far, and when to poll the file next."""

    def __init__(self, spec: RunFile, options: ReadOptions, mode: ReadMode) -> None:
        self.spec = spec
        self._options, self._mode = options, mode
        # Why the file cannot be read, or read further, as the rest of a sentence that names it.
        self.problem: str | None = None
        # When the file last grew, on this host's clock.
        self.last_write = -math.inf
        self.last_poll = self.next_poll = -math.inf
        self._first_attempt, self._goes_back = spec.attempt, False
        # False while the file has only carriage returns, which are then taken for its line ends.
        self._has_newlines: bool | None = None
        self._most_bytes = MAX_CHUNK_BYTES
        # The next chunk, or the error in reading it.
        self._fetched: bytes | Exception | None = None
        self._start_over(None)

    @property
    def has_io_error(self) -> bool:
        """Whether its problem is an error of the file system, which may be temporary."""
        return self.problem not in (None, self.reader.damage) and not self._unreadable

    @property
    def findings_after_last_step(self) -> list[Finding]:
        last = self.parsed.last_step_lines[1]
        return [each for each in self.tail.findings if each.line >= last]

    @property
    def is_fetched(self) -> bool:
        return self._fetched is not None

    def is_due(self, now: float) -> bool:
        return self.next_poll <= now or not self.caught_up

    def fetch(self) -> None:
        """Take the next chunk from the file, for `poll` to parse. Another thread may do this part."""
        for_tables = len(self.parsed.tables) * CHUNK_BYTES_PER_TABLE
        self.reader.chunk_bytes = min(max(for_tables, CHUNK_BYTES), self._most_bytes)
        try:
            self._fetched = self.reader.read()
        except Exception as error:
            self._fetched = error

    def poll(self, now: float, longest_wait_s: float) -> bool:
        """Read one chunk, or conclude that there is none. Returns whether anything changed."""
        before, self.last_poll = self.problem, now
        try:
            changed = self._read(now)
        except Rewritten:
            self._goes_back, self._has_newlines = False, None
            self._start_over(None)
            return True
        except OSError as error:
            self.problem, changed = f"cannot be read: {error.strerror}.", False
            self.caught_up, self.reader.size = True, self.reader.offset
        except Unreadable as error:
            self.problem, changed = str(error), True
            self.caught_up = self._unreadable = True
        if self.caught_up:
            quiet = now - self.last_write
            self.next_poll = now + max(min(quiet * POLL_SHARE, longest_wait_s), SOONEST_POLL_S)
        return changed or self.problem != before

    def follow_on_from(self, rotated: "LogFile") -> bool:
        """Begin in the attempt in which the log's previous file ends, or in the next if the steps go back.

        Returns whether the file must be read again for that.
        """
        first, last = _loss_steps(self.parsed, self._first_attempt), _loss_steps(rotated.parsed)
        if first:
            self._goes_back = any(first[rank][0] < last[rank][1] for rank in first.keys() & last.keys())
        before, self._first_attempt = self._first_attempt, rotated.parsed.attempt + self._goes_back
        if before != self._first_attempt:
            self._start_over(None)
        return before != self._first_attempt

    def read_again(self) -> None:
        """From the file's start, with what has been learned of its format."""
        if self._parser:
            self._parser.rewind()
        self._start_over(self._parser)

    def _start_over(self, parser: Parser | None) -> None:
        self.reader = open_log(self.spec.path, ends_only=self._mode == "ends")
        self.parsed = ParsedLog(
            str(self.spec.path),
            self.spec.rank,
            self._first_attempt,
            self.spec.step_offset,
            self.spec.total_offset,
        )
        # For a rank's captured output: the offset after each line, which places that line in time.
        self.line_ends = Columns(1)
        self.tail = LogTail(of_one_rank=self.spec.rank is not None)
        self.caught_up = False
        self.next_poll = -math.inf
        self._parser = parser
        self._head = b""
        # How far the file has been parsed.
        self.bytes_taken, self._fetched = 0, None
        self._unreadable = self._finished = False
        self._first_read = True

    def _read(self, now: float) -> bool:
        if self._fetched is None:
            self.fetch()
        data, self._fetched = self._fetched or b"", None
        offset, self.bytes_taken = self.bytes_taken, self.reader.offset
        if isinstance(data, Exception):
            raise data
        if self._unreadable:
            # Only a rewrite can help such a file, so its new bytes are skipped.
            self.caught_up = True
            return False
        self.problem = self.reader.damage
        if data and self._finished:
            raise Rewritten
        self.caught_up = not data or self.reader.offset >= self.reader.size
        if data and self.spec.role == "output":
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + offset + 1
            self.line_ends.append(ends[np.newaxis].astype(np.float64))
        parsed = self.parsed
        if data and not self._has_newlines:
            data = self._with_newlines(data, offset)
        if len(data) >= FIRST_CHUNK_BYTES:
            began = time.thread_time()
            self._parse(data, last=False)
            in_time = len(data) * CHUNK_S / max(time.thread_time() - began, 1e-6)
            self._most_bytes = min(max(int(in_time), FIRST_CHUNK_BYTES), MAX_CHUNK_BYTES)
        elif data:
            self._parse(data, last=False)
        if self.parsed is not parsed:
            return True
        if self._first_read:
            self.last_write = self._last_written(now)
        elif data:
            self.last_write = now
        if not self.caught_up:
            return True
        first, self._first_read = self._first_read, False
        if not self._finished and (self._mode != "follow" or (first and now - self.last_write > ABANDONED_S)):
            self._finished = True
            self._parse(b"", last=True)
        return first or bool(data)

    def _with_newlines(self, data: bytes, offset: int) -> bytes:
        """Nothing, if a first newline shows the earlier returns to be redraws. The file is read again."""
        is_bar_or_binary = not offset and (data.startswith(b"\r") or "tfevents" in self.spec.path.name)
        if is_bar_or_binary or b"\n" in data or b"\0" in data or self.spec.role == "output":
            had_returns, self._has_newlines = self._has_newlines is False, True
            if had_returns:
                self._start_over(None)
            return b"" if had_returns else data
        self._has_newlines = False if b"\r" in data else self._has_newlines
        return data.replace(b"\r", b"\n")

    def _parse(self, data: bytes, last: bool) -> None:
        if self.spec.role == "evidence":
            self.tail.feed(data, 0, last)
            return
        if self._parser is None:
            data = self._head = self._head + data
            if not data or not (last or len(data) >= HEAD_BYTES or b"\n" in data or b"\r" in data):
                return
            name = self.spec.path.name.removesuffix(".gz")
            self._parser = choose_parser(name, data[:HEAD_BYTES], self._options, self.spec.tags)
            self._head = b""
            if self._parser is None:
                raise Unreadable("is not a text file.")
        events: list[Event] = self._parser.feed(data) if data else []
        if last:
            events += self._parser.finish()
        if Reparse in map(type, events):
            self.read_again()
        else:
            self.parsed.add(events)
            if self.spec.role == "log" and self.parsed.facts.format not in _NOT_PRINTED:
                gaps = self.parsed.between_attempts if Resumed in map(type, events) else {}
                new = {number: gap for number, gap in gaps.items() if number not in self.tail.errors_before}
                self.tail.feed(data, self.parsed.last_step_lines[1], last, new)

    def _last_written(self, now: float) -> float:
        """The later of the file's time and its records', since either clock may be behind this host's."""
        modified = self.reader.modified
        recorded = self.parsed.last_time - self.parsed.clock_shift_s if self.parsed.procs else modified
        return recorded if recorded < modified - MAX_SKEW_S else min(max(modified, recorded), now)


def _loss_steps(parsed: ParsedLog, attempt: int | None = None) -> dict[int, tuple[float, float]]:
    """Each rank's first and last step with a loss, by default in the file's last attempt."""
    number, steps = parsed.attempt if attempt is None else attempt, dict[int, tuple[float, float]]()
    for table in parsed.tables.values():
        if table.attempt == number and names.LOSS in table.names and len(table):
            first, last = steps.get(table.rank, (math.inf, -math.inf))
            steps[table.rank] = min(first, table.data[STEP, 0]), max(last, table.data[STEP, -1])
    return steps
