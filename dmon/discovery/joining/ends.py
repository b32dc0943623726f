"""Parses the first and the last readings of a file, and nothing in between."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from dmon.discovery.joining.series import NO_READINGS, Series
from dmon.discovery.peek import read_ends
from dmon.discovery.walk import FileEntry
from dmon.follow import is_gzip, read_at
from parsers import events, names
from parsers.detect import HEAD_BYTES, ReadOptions, TagContext, choose_parser, parse_at_once
from parsers.events import FIRST_VALUE, STEP, TIME, Facts, Floats
from parsers.lines.splitter import returns_end_lines
from parsers.skim_resume import Resume, ends_badly, find_resume, folders_named, may_begin_late

# An end grows through these sizes until it holds enough readings. The largest gets past a long start-up, or
# the tracebacks of some hundred ranks.
_SIZES = (2 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20)
_SEARCHED_BYTES = 16 << 10
_METRIC_WORDS = (b"loss", b"reward", b"return")
_COMPARED = re.compile(r"loss|reward|return|^lr$")
_STATE_RECORD = re.compile(rb'\{[^{}]*"step"[^{}]*\}')
_LINE_END = re.compile(rb"[\r\n]")


@dataclass(eq=False)
class FileEnds:
    """What the two ends of one file hold."""

    # The losses, rewards and learning rate of its lowest rank, without what a restart has replaced.
    series: dict[str, Series] = field(default_factory=dict)
    # The names on the lines of the loss.
    columns: frozenset[str] = frozenset()
    facts: Facts = field(default_factory=Facts)
    restarts: int = 0
    # Whether the middle was skipped.
    has_gap: bool = False
    # The step and the path of each checkpoint.
    saves: list[tuple[int, str]] = field(default_factory=list)
    resume: Resume | None = None
    has_failed: bool = False
    # A printed log's first line, and the paths that its start names.
    opening: bytes = b""
    folders: frozenset[str] = frozenset()
    starts: list[events.Start] = field(default_factory=list)
    # The settings that an observer has logged, each as it first stood.
    config: dict[str, Any] = field(default_factory=dict)


def parse_ends(entry: FileEntry, tags: TagContext | None, options: ReadOptions, readings: int) -> FileEnds:
    """Each end is read until it holds about this many readings. A file that cannot be read holds none."""
    try:
        head, tail = read_ends(entry) if is_gzip(entry.path) else _ends(entry, readings)
        if entry.name == "trainer_state.json":
            return _of_trainer_state(head + tail)
        if returns_end_lines(head):
            head, tail = head.replace(b"\r", b"\n"), tail.replace(b"\r", b"\n")
        # A large file without a word of training is not worth parsing.
        is_other = bool(tail) and not options.patterns and not _count_readings(head + tail)
        found = _collected([] if is_other else _events(entry, head + tail, tags, options))
    except (OSError, events.Unreadable):
        return FileEnds()
    found.has_gap = bool(tail)
    if "tfevents" not in entry.name and not found.starts:
        found.resume, found.has_failed = find_resume(head), ends_badly(tail or head)
        found.opening = re.sub(rb"\d+", b"0", _LINE_END.split(head.lstrip()[:200])[0])
        found.folders = folders_named(head)
    return found


def read_head(entry: FileEntry, readings: int) -> bytes:
    return read_ends(entry)[0] if is_gzip(entry.path) else _end(entry, readings, at_start=True)


@lru_cache(maxsize=1 << 14)
def may_be_resumed(entry: FileEntry) -> bool:
    """A quick search of a printed log's start, which parses nothing."""
    try:
        found = may_begin_late(read_at(entry.path, 0, _SEARCHED_BYTES))
    except OSError:
        return False
    return entry.size > _SEARCHED_BYTES or is_gzip(entry.path) if found is None else found


def _ends(entry: FileEntry, readings: int) -> tuple[bytes, bytes]:
    """Whole lines. The second is empty if the first is the whole file."""
    head, tail = (_end(entry, readings, at_start) for at_start in (True, False))
    if len(head) + len(tail) >= entry.size:
        return head + tail[len(head) + len(tail) - entry.size :], b""
    if "tfevents" in entry.name:
        return head, tail
    return head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1], _LINE_END.split(tail, maxsplit=1)[-1]


def _end(entry: FileEntry, readings: int, at_start: bool) -> bytes:
    for size in (min(size, entry.size) for size in _SIZES):
        data = read_at(entry.path, 0 if at_start else entry.size - size, size)
        if size == entry.size or _count_readings(data) >= readings:
            break
    return data


def _count_readings(data: bytes) -> int:
    return max(map(data.lower().count, _METRIC_WORDS))


def _events(
    entry: FileEntry, data: bytes, tags: TagContext | None, options: ReadOptions
) -> list[events.Event]:
    parser = choose_parser(entry.name.removesuffix(".gz"), data[:HEAD_BYTES], options, tags)
    return parse_at_once(parser, data) if parser else []


def _collected(found: list[events.Event]) -> FileEnds:
    ends = FileEnds()
    # For each attempt, the step, time and value of each metric and rank.
    attempts: list[defaultdict[tuple[str, int], list[Floats]]] = [defaultdict(list)]
    for event in found:
        match event:
            case events.Readings():
                for column, name in enumerate(event.names, FIRST_VALUE):
                    if _COMPARED.search(name):
                        attempts[-1][name, event.rank or 0].append(event.rows[:, [STEP, TIME, column]])
                if names.LOSS in event.names:
                    ends.columns |= frozenset(event.names)
            case events.Resumed() | events.Start():
                attempts += [defaultdict(list)] if attempts[-1] else []
                ends.starts += [event] if isinstance(event, events.Start) else []
                ends.facts = msgspec.structs.replace(ends.facts, outcome=None)
            case events.PrintedSave() | events.Checkpoint():
                ends.saves.append((event.step, event.path))
            case events.Info() if event.config:
                ends.config = event.config | ends.config
            case events.End():
                ends.has_failed = event.status != "finished"
                ends.facts = msgspec.structs.replace(
                    ends.facts, outcome=None if ends.has_failed else "finished"
                )
        if isinstance(event, Facts):
            ends.facts = msgspec.structs.replace(ends.facts, **events.stated(event))
        elif isinstance(event, events.Start | events.Info) and event.total_steps:
            ends.facts = msgspec.structs.replace(ends.facts, total_steps=event.total_steps)
    ends.restarts = len(attempts) - 1
    for attempt in attempts:
        for name, rank in dict(sorted(attempt, reverse=True)).items():
            ends.series[name] = ends.series.get(name, NO_READINGS).then(_series(attempt[name, rank]))
    ends.series = {name: series for name, series in ends.series.items() if len(series)}
    return ends


def _series(blocks: list[Floats]) -> Series:
    rows = np.concatenate(blocks)
    rows = rows[np.isfinite(rows[:, 0])]
    rows = rows[rows[:, 0].argsort(kind="stable")]
    return Series(*rows[np.diff(rows[:, 0], append=np.inf) != 0].T)


def _of_trainer_state(data: bytes) -> FileEnds:
    """Its records are read one by one, since a document without its middle is no JSON."""
    rows: defaultdict[str, list[Floats]] = defaultdict(list)
    for text in _STATE_RECORD.findall(data):
        with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
            record = json.loads(text)
            for name in record.keys() & {names.LOSS, names.EVAL_LOSS}:
                rows[name].append(np.array([[float(record["step"]), np.nan, float(record[name])]]))
    return FileEnds({name: series for name, blocks in rows.items() if len(series := _series(blocks))})
