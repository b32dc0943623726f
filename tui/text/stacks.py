"""The lines of a report on stacks, for `dmon stacks`, `dmon wait` and the screen."""

import re
from itertools import groupby
from typing import Literal, TypeAlias

from dmon import words
from dmon.stacks import shown
from dmon.stacks.shown import RankStack, Stack, StackReport
from tui.text.escapes import plain

# What a line is, by which the screen styles it.
Role: TypeAlias = Literal["headline", "finding", "suspect", "ranks", "own", "library", "blank"]
Lines: TypeAlias = list[tuple[Role, str]]

# Of more library frames in a row, only the innermost and the outermost are shown. The JSON has all.
LONGEST_LIBRARY_RUN = 3
_OUTER_FOLDER = re.compile(r"\([^/(]*/([^(]*:\d+\))$")
_MOTIONS = {"still": "standing still", "loops": "looping", "moves": "moving", "unknown": ""}
_PLACES = {"collective": "in a collective", "gpu": "waiting for the GPU", "host": "", "unclear": ""}
_STATES = {shown.STOPPED: "stopped", shown.DISK_WAIT: "in disk wait"}


def report_lines(report: StackReport) -> Lines:
    lines: Lines = [("headline", report.headline)]
    lines += [("finding", finding) for finding in report.findings]
    for at, group in enumerate(report.groups):
        first, is_suspect = (
            group[0],
            at == 0 and report.suspect is not None and report.suspect.pid is not None,
        )
        lines += [("blank", ""), ("suspect" if is_suspect else "ranks", _title(group))]
        for worker in first.workers:
            state = _STATES.get(worker.state or "")
            lines.append(("ranks", f"  loader worker, pid {worker.pid}" + f": {state}" * bool(state)))
            lines += _frames(worker.stack, None, "    ")
        lines += _frames(first.stack, first.source, "  ")
        if first.launch:
            lines.append(
                ("own", f"  Its GPU waits for a collective launched {shown.location(first.launch)}.")
            )
        if not first.stack:
            lines.append(("own", f"  No stack: {first.problem}."))
    return [(role, plain(text)) for role, text in lines]


def report_text(report: StackReport) -> str:
    return "\n".join(text for _, text in report_lines(report))


def shorten_path(line: str, width: int) -> str:
    """A frame that is too long loses its outer folders, since its file and line matter most."""
    while len(line) > width and (shorter := _OUTER_FOLDER.sub(r"(\1", line)) != line:
        line = shorter
    return line


def _title(group: tuple[RankStack, ...]) -> str:
    first, hosts = group[0], words.hosts_phrase({rank.host for rank in group})
    pid = f", pid {first.pid}" if len(group) == 1 and first.rank is not None else ""
    facts = [_STATES.get(first.state or "") or _MOTIONS[first.motion]]
    facts.append(_PLACES[first.place] if first.motion != "moves" else "")
    if not first.stack or first.state == shown.DISK_WAIT:
        facts += [
            "" if first.state in _STATES else first.state or "",
            f"wchan {first.wchan}" * bool(first.wchan),
        ]
    if busy := sorted({round(rank.gpu_util_pct) for rank in group if rank.gpu_util_pct is not None}):
        facts.append(f"GPU {busy[0]}{f'-{busy[-1]}' * (len(busy) > 1)}% busy")
    if any(rank.rank is None for rank in group):
        facts.append("rank unknown")
    return f"{shown.names(group)} on {hosts}{pid}: {', '.join(filter(None, facts))}".removesuffix(": ")


def _frames(stack: Stack, source: str | None, indent: str) -> Lines:
    lines: Lines = []
    for is_library, same in groupby(stack, lambda frame: shown.is_library(frame.file)):
        run: Lines = []
        for frame in same:
            # What stands before a package's own folder is the same for all of them.
            file = frame.file.rpartition("-packages/")[2]
            run.append(
                ("library" if is_library else "own", f"{indent}{frame.function} ({file}:{frame.line})")
            )
            if source and frame == shown.own_frame(stack):
                run.append(("own", f"{indent}    {source}"))
                source = None
        if (
            is_library
            and len(run) > LONGEST_LIBRARY_RUN
            and not shown.is_library(shown.own_frame(stack).file)
        ):
            run[1:-1] = [("library", f"{indent}... {len(run) - 2} more")]
        lines += run
    return lines
