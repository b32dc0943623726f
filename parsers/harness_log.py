"""The project's own format: one JSON record a line. docs/log-format.md defines it."""

import re
from collections import defaultdict
from functools import reduce
from operator import or_
from typing import Any

import msgspec
import numpy as np

from parsers.events import (
    MAX_RANKS,
    Beat,
    Checkpoint,
    Damaged,
    End,
    Event,
    Exit,
    Facts,
    Gpu,
    Hang,
    Info,
    Launch,
    Readings,
    Restart,
    Signal,
    Stall,
    Start,
    Unreadable,
)
from parsers.harness_steps import Step, as_readings, in_range

FORMAT = "harness"
VERSION = 1
# Far above any traceback, and small enough that a file with no newline cannot fill memory.
MAX_RECORD_BYTES = 8 << 20


class _Metrics(msgspec.Struct, tag_field="event", tag="metrics", gc=False):
    time: float
    step: float
    metrics: dict[str, float | None]


class _AnyRecord(msgspec.Struct):
    event: str
    v: int | None = None


_KNOWN = (
    Step,
    _Metrics,
    Start,
    Info,
    Gpu,
    Beat,
    Checkpoint,
    End,
    Launch,
    Exit,
    Stall,
    Hang,
    Signal,
    Restart,
)
_KNOWN_EVENTS = {kind.__struct_config__.tag for kind in _KNOWN}
# Lax decoding is what reads the strings "nan", "inf" and "-inf" as numbers.
_decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(reduce(or_, _KNOWN), strict=False)
_any_decoder = msgspec.json.Decoder(_AnyRecord)
_UNDECODABLE = (msgspec.DecodeError, RecursionError, UnicodeError)

_OPENING = re.compile(rb'"event"\s*:\s*"(?:start|launch)"')
_VERSIONED = re.compile(rb'"v"\s*:\s*\d')
_GPU = re.compile(rb'"event"\s*:\s*"gpu"')
_STEP = re.compile(rb'"event"\s*:\s*"(?:step|beat)"')
_TIMED = re.compile(rb'"time"\s*:\s*\d')
_OWN_FIELD = re.compile(rb'"(?:step_s|data_s|wait_s|out_bytes|vram_bytes|ram_bytes)"\s*:')


def claims(head: bytes) -> bool:
    """Other programs also write `"event": "step"`, so a record must show more than that."""
    return any(
        line.lstrip(b"\xef\xbb\xbf\0 ").startswith(b"{")
        and (
            (_OPENING.search(line) and _VERSIONED.search(line))
            or (_GPU.search(line) and _TIMED.search(line) and b'"index"' in line)
            or (_STEP.search(line) and _TIMED.search(line) and _OWN_FIELD.search(line))
        )
        for line in head.splitlines()
    )


class HarnessParser:
    def __init__(self) -> None:
        self.rewind()

    def rewind(self) -> None:
        self._rest = b""
        self._lines = 0

    def feed(self, data: bytes) -> list[Event]:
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
        events: list[Event] = [] if self._lines else [Facts(format=FORMAT)]
        first_line, count = self._lines + 1, data.count(b"\n")
        self._lines += count
        try:
            records = _decoder.decode_lines(data)
        except _UNDECODABLE:
            records = []
        if len(records) != count:
            records = [_decode_line(line) for line in data.split(b"\n")[:-1]]
        batch = _Batch(events)
        batch.take(records, first_line)
        return events


class _Batch:
    """Turns decoded lines into events, with the readings of one attempt gathered into few tables."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._steps: list[Step] = []
        self._step_lines: list[int] = []
        self._metrics: defaultdict[tuple[str, ...], list[tuple[float | None, ...]]] = defaultdict(list)
        self._damaged = 0

    def take(self, records: list[Any], first_line: int) -> None:
        add_step, add_line = self._steps.append, self._step_lines.append
        for line, record in enumerate(records, first_line):
            if type(record) is Step:
                add_step(record)
                add_line(line)
                if record.metrics is not None:
                    self._take_metrics(record, line)
                    record.metrics = None
            elif type(record) is _Metrics:
                self._take_metrics(record, line)
            elif record is None or (record and not _is_sound(record)):
                self._damaged += 1
            elif record:
                if type(record) is Start:
                    self._flush()
                record.line = line
                self._events.append(record)
        self._flush()
        if self._damaged:
            self._events.append(Damaged(self._damaged))

    def _take_metrics(self, record: Step | _Metrics, line: int) -> None:
        metrics = record.metrics or {}
        if None in metrics.values():
            metrics = {name: value for name, value in metrics.items() if value is not None}
        if not in_range(record.step, record.time):
            self._damaged += type(record) is _Metrics
        elif metrics:
            self._metrics[tuple(metrics)].append((record.step, record.time, line, *metrics.values()))

    def _flush(self) -> None:
        if self._steps:
            tables = as_readings(self._steps, self._step_lines)
            self._events += tables
            self._damaged += len(self._steps) - sum(len(table.rows) for table in tables)
        for metric_names, rows in self._metrics.items():
            self._events.append(Readings(None, metric_names, np.array(rows, dtype=np.float64)))
        self._steps.clear()
        self._step_lines.clear()
        self._metrics.clear()


def _is_sound(record: Any) -> bool:
    if type(record) in (Start, Launch):
        _check_version(record.v)
    if type(record) is Start and not 0 < record.world_size <= MAX_RANKS:
        return False
    return bool(
        in_range(getattr(record, "step", 0), record.time) and 0 <= getattr(record, "rank", 0) < MAX_RANKS
    )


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
        record = _any_decoder.decode(text)
    except _UNDECODABLE:
        return None
    if record.event in ("start", "launch"):
        _check_version(record.v or 0)
    return None if record.event in _KNOWN_EVENTS else False
