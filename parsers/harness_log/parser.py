"""Recognises and decodes the harness's log."""

import json
import re
from collections import defaultdict
from functools import reduce
from operator import or_
from typing import Any

import msgspec
import numpy as np

from parsers.events import MAX_RANKS, RECORDS, Damaged, Event, Facts, Launch, Readings, Start, Unreadable
from parsers.harness_log.steps import StepRecord, as_readings, in_range

VERSION = 1
# Far above any traceback, and small enough that a file with no newline cannot fill memory.
MAX_RECORD_BYTES = 8 << 20

_MetricRows = defaultdict[tuple[str, ...], list[tuple[float | None, ...]]]


class _MetricsRecord(msgspec.Struct, tag_field="event", tag="metrics", gc=False):
    """Readings between steps."""

    time: float
    step: float
    metrics: dict[str, float | None]


class _AnyRecord(msgspec.Struct):
    """What every version's records have."""

    event: str
    v: int | None = None


_KNOWN = (StepRecord, _MetricsRecord, *RECORDS)
_RECORD: Any = reduce(or_, _KNOWN)
_KNOWN_EVENTS = {kind.__struct_config__.tag for kind in _KNOWN}
# Lax decoding is what reads the strings "nan", "inf" and "-inf" as numbers.
_decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(_RECORD, strict=False)
_UNDECODABLE = (msgspec.DecodeError, RecursionError, UnicodeError)

_LINE = re.compile(rb"[^\r\n]+")
_OPENING = re.compile(rb'"event"\s*:\s*"(?:start|launch)"')
_VERSIONED = re.compile(rb'"v"\s*:\s*\d')
_GPU = re.compile(rb'"event"\s*:\s*"gpu"')
_STEP = re.compile(rb'"event"\s*:\s*"(?:step|beat)"')
_TIMED = re.compile(rb'"time"\s*:\s*\d')
_OWN_FIELD = re.compile(rb'"(?:step_s|data_s|wait_s|out_bytes|vram_bytes|ram_bytes)"\s*:')


def is_harness_log(head: bytes) -> bool:
    """By a file's first bytes. Other programs also write `"event": "step"`, so that is not enough."""
    return any(
        line.lstrip(b"\xef\xbb\xbf\0 ").startswith(b"{")
        and (
            (_OPENING.search(line) and _VERSIONED.search(line))
            or (_GPU.search(line) and _TIMED.search(line) and b'"index"' in line)
            or (_STEP.search(line) and _TIMED.search(line) and _OWN_FIELD.search(line))
        )
        for line in map(re.Match.group, _LINE.finditer(head))
    )


class HarnessParser:
    """Decodes a chunk at once, or line by line where it has damage or unknown events."""

    def __init__(self) -> None:
        self.rewind()

    def rewind(self) -> None:
        self._rest = b""
        self._lines = 0
        self._after_return = False

    def feed(self, data: bytes) -> list[Event]:
        # An editor may have saved the log with other line ends. JSON holds no bare carriage return.
        if data and (self._after_return or b"\r" in data):
            rest_of_end = b"\n" * self._after_return
            self._after_return = data.endswith(b"\r")
            data = data.removeprefix(rest_of_end).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        data = self._rest + data
        end = data.rfind(b"\n") + 1
        rest = data[end:]
        # What is cut from an overlong line leaves it damaged, and it is counted when it ends.
        self._rest = rest if len(rest) <= MAX_RECORD_BYTES else b"!"
        return self._read(data[:end]) if end else []

    def finish(self) -> list[Event]:
        """A last record that is whole counts. A torn one may be in mid-write, so it is no damage."""
        rest, self._rest = self._rest, b""
        return self._read(rest + b"\n") if _decode_line(rest) else []

    def _read(self, data: bytes) -> list[Event]:
        events: list[Event] = [] if self._lines else [Facts(format="harness")]
        # NumPy counts four times as fast as `bytes.count`.
        first_line, count = self._lines + 1, int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        self._lines += count
        try:
            records = _decoder.decode_lines(data)
        except _UNDECODABLE:
            records = []
        if len(records) != count:
            records = [_decode_line(line) for line in data.split(b"\n")[:-1]]
        return events + _as_events(records, first_line)


def _as_events(records: list[Any], first_line: int) -> list[Event]:
    """The events of decoded lines, with the readings of one attempt gathered into few tables."""
    events: list[Event] = []
    metrics: _MetricRows = defaultdict(list)
    is_step, damaged, flushed = bytearray(b"\1") * len(records), 0, 0

    def flush(end: int) -> int:
        """Adds the readings before this record. Returns the number of steps that were out of range."""
        tables = as_readings(records[flushed:end], is_step[flushed:end], first_line + flushed)
        events.extend(tables)
        events.extend(Readings(None, names, np.array(rows, np.float64)) for names, rows in metrics.items())
        metrics.clear()
        return is_step.count(1, flushed, end) - sum([len(table.rows) for table in tables])

    # Plain steps are most of a log, and this loop skips them.
    others = [
        at for at, each in enumerate(records) if type(each) is not StepRecord or each.metrics is not None
    ]
    for at in others:
        record = records[at]
        if type(record) is StepRecord:
            _add_metrics(metrics, record, first_line + at)
            record.metrics = None
            continue
        is_step[at] = 0
        if record is None or (record and not _is_valid(record)):
            damaged += 1
        elif type(record) is _MetricsRecord:
            _add_metrics(metrics, record, first_line + at)
        elif record:
            if type(record) is Start:
                damaged, flushed = damaged + flush(at), at
            record.line = first_line + at
            events.append(record)
    damaged += flush(len(records))
    return [*events, Damaged(damaged)] if damaged else events


def _add_metrics(rows: _MetricRows, record: StepRecord | _MetricsRecord, line: int) -> None:
    metrics = record.metrics or {}
    if None in metrics.values():
        metrics = {name: value for name, value in metrics.items() if value is not None}
    if metrics and in_range(record.step, record.time):
        rows[tuple(metrics)].append((record.step, record.time, line, *metrics.values()))


def _is_valid(record: Any) -> bool:
    if type(record) in (Start, Launch):
        _check_version(record.v)
    if type(record) is Start and not 0 < record.world_size <= MAX_RANKS:
        return False
    step, rank = getattr(record, "step", 0), getattr(record, "rank", 0) or 0
    return bool(in_range(step, record.time) and 0 <= rank < MAX_RANKS)


def _check_version(version: int) -> None:
    if version > VERSION:
        raise Unreadable(f"is in log format {version}, and this dmon reads format {VERSION}. Upgrade dmon.")


def _decode_line(line: bytes) -> Any:
    """The line's record; False for a blank line or an event of a later release; None for damage."""
    text = line.decode("utf-8-sig", "replace").strip("\0 \t\r")
    if not text:
        return False
    if len(line) > MAX_RECORD_BYTES:
        return None
    try:
        return _decoder.decode(text)
    except _UNDECODABLE:
        pass
    try:
        # Python's own JSON spells NaN and Infinity without quotes, and such a loss must not be lost.
        fields = json.loads(text)
        record = msgspec.convert(fields, _AnyRecord)
        if record.event in ("start", "launch"):
            _check_version(record.v or 0)
        return msgspec.convert(fields, _RECORD, strict=False) if record.event in _KNOWN_EVENTS else False
    except (ValueError, RecursionError, OverflowError):
        return None
