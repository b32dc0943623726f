"""`dmon formats`: shows how a file is parsed, line by line, for a user whose curve looks wrong."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from dmon.catalog import Query, find, nothing_found, require_paths
from dmon.discovery.files import RunFile
from dmon.errors import InputError
from dmon.follow import Rewritten, open_log
from parsers.detect import HEAD_BYTES, ReadOptions, choose_parser, parse_at_once
from parsers.events import Damaged, Event, Facts, Notice, Readings, Record, Unreadable
from parsers.formats import FORMATS
from parsers.lines.splitter import LineSplitter

# Past any job's start-up lines, and read in a moment.
SAMPLE_BYTES = 4 << 20


@dataclass
class ExplainedLine:
    """A line of a log, and the readings that were parsed from it."""

    # None in a file without lines.
    number: int | None
    text: str
    rank: int | None
    step: float
    values: dict[str, float] = field(default_factory=dict)


@dataclass
class FileExplanation:
    """The format of a file, and its first lines that gave readings."""

    path: Path
    run: str
    format: str | None = None
    step_unit: str = "step"
    # Each is the rest of a sentence that begins with the file's name.
    remarks: list[str] = field(default_factory=list)
    lines: list[ExplainedLine] = field(default_factory=list)
    # The first lines that hold a digit, where none gave a reading.
    unread: list[tuple[int, str]] = field(default_factory=list)


def format_names() -> list[str]:
    return sorted(each.name for each in FORMATS)


def explain(query: Query, max_files: int, max_lines: int) -> tuple[list[FileExplanation], int]:
    """How the first files under the paths are read, and how many files there are."""
    require_paths(query)
    found = find(query)
    files = [(run.name, file) for run in found.runs for file in run.files]
    if not files:
        raise InputError(nothing_found(query, found))
    return [_explain(run, file, query.options, max_lines) for run, file in files[:max_files]], len(files)


def _explain(run: str, file: RunFile, options: ReadOptions, max_lines: int) -> FileExplanation:
    result = FileExplanation(file.path, run)
    if file.role == "evidence":
        result.remarks.append("gives no readings, and is searched for the cause of a failure")
        return result
    try:
        data, events = _parse_start(file, options)
    except (OSError, Unreadable, Rewritten) as error:
        why = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)
        result.remarks.append(why)
        return result
    if len(data) >= SAMPLE_BYTES:
        result.remarks.append(f"is longer than {SAMPLE_BYTES >> 20} MB, and only that much was read here")
    for event in events:
        if isinstance(event, Facts):
            result.format = event.format or result.format
            result.step_unit = event.step_unit or result.step_unit
        elif isinstance(event, Record):
            result.format = "harness"
        elif isinstance(event, Notice):
            result.remarks.append(event.text)
    if damaged := sum(event.count for event in events if isinstance(event, Damaged)):
        result.remarks.append(f"has damaged records, which are skipped: {damaged:,}")
    texts = _texts(data) if result.format not in ("tensorboard", "hf-state", "json") else {}
    result.lines = _first_lines(events, texts, file.rank, max_lines)
    if not result.lines and not result.format:
        result.unread = [(n, text) for n, text in texts.items() if any(map(str.isdigit, text))][:max_lines]
    return result


def _parse_start(spec: RunFile, options: ReadOptions) -> tuple[bytes, list[Event]]:
    file, data = open_log(spec.path), b""
    while len(data) < SAMPLE_BYTES and (more := file.read()):
        data += more
    parser = choose_parser(spec.path.name.removesuffix(".gz"), data[:HEAD_BYTES], options, spec.tags)
    if parser is None:
        raise Unreadable("is not a text file")
    events = parse_at_once(parser, data, is_whole_file=len(data) < SAMPLE_BYTES)
    return data, events + ([Notice(file.damage)] if file.damage else [])


def _texts(data: bytes) -> dict[int, str]:
    """Each line by its number, as a terminal would be left showing it."""
    lines, numbers = LineSplitter().feed(data + b"\n")
    return {n: line.decode(errors="replace") for n, line in zip(numbers, lines, strict=True) if line.strip()}


def _first_lines(
    events: list[Event], texts: dict[int, str], rank: int | None, limit: int
) -> list[ExplainedLine]:
    values: dict[tuple[int, float, int], dict[str, float]] = defaultdict(dict)
    for event in events:
        if isinstance(event, Readings):
            row_rank = rank if event.rank is None else event.rank
            for step, _, line, *row in event.rows[:limit].tolist():
                number = int(line) if line in texts else 0
                key = number, step, -1 if row_rank is None else row_rank
                values[key] |= zip(event.names, row, strict=True)
    return [
        ExplainedLine(number or None, texts.get(number, ""), None if row_rank < 0 else row_rank, step, row)
        for (number, step, row_rank), row in sorted(values.items())[:limit]
    ]
