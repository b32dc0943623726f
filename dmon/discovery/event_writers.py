"""Tells what the event files of one run are to each other: ranks that ran together, or restarts."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from dmon.discovery.event_peek import peek_events_start, peek_last
from dmon.discovery.groups import FileGroup, GroupedFile
from parsers import names
from parsers.detect import TagContext
from parsers.tensorboard.skim import LoggedAt

# The time, the host and, but for tensorboardX, the process id and a count of its writers.
_NAME = re.compile(r"tfevents\.\d+\.(?P<process>.*?\.\d+(?=\.\d+(?:\D|$))|.*)")
# No job starts, logs, dies and starts again within this time, while a job's ranks open their files in it.
_SAME_START_S = 1.0
# Composer opens a new file at each flush. Of more files than this from one process, only the ends are read.
MANY_FILES = 64


@dataclass
class _Writer:
    """Files that one process wrote one after the other, and the span of their training loss."""

    members: list[GroupedFile]
    process: str
    opened: float
    purge_step: float | None
    first: LoggedAt | None
    last: LoggedAt | None

    @property
    def rank(self) -> int | None:
        return self.members[0].rank


def assign_attempts_and_ranks(group: FileGroup) -> None:
    """Writers that logged a loss at the same time are ranks. One that came later begins an attempt."""
    attempts: list[list[_Writer]] = [[]]
    others: list[_Writer] = []
    for writer in sorted(_writers(group.members), key=lambda each: (each.opened, each.members[0].order)):
        if not writer.first and writer.purge_step is None:
            others.append(writer)
        elif earlier := next((each for each in attempts[-1] if _continues(each, writer)), None):
            earlier.members += writer.members
            earlier.first, earlier.last = earlier.first or writer.first, writer.last
        elif not attempts[-1] or _is_further_rank(writer, attempts[-1]):
            attempts[-1].append(writer)
        else:
            attempts.append([writer])
    group.members, rank_of_process = [], {}
    for number, writers in enumerate(attempts):
        unnamed = sorted((each for each in writers if each.rank is None and each.first), key=_host_and_pid)
        guessed = {id(each): rank for rank, each in enumerate(unnamed) if len(unnamed) > 1}
        if guessed:
            group.notices = (
                f"{len(guessed)} event files log a loss at the same time, and are read as ranks. They are"
                " numbered by host and process id, which may not be the job's own order.",
            )
        for writer in writers:
            rank = rank_of_process[writer.process] = guessed.get(id(writer), writer.rank)
            group.members += [
                each._replace(attempt=number, rank=rank, purge_step=writer.purge_step)
                for each in writer.members
            ]
    for writer in others:
        rank = rank_of_process.get(writer.process) if writer.rank is None else writer.rank
        group.members += [
            each._replace(attempt=_attempt_of(writer, attempts), rank=rank) for each in writer.members
        ]


def process_of(member: GroupedFile) -> str:
    """The host and the process id in an event file's name."""
    return found["process"] if (found := _NAME.search(member.entry.name)) else member.entry.name


def _writers(members: list[GroupedFile]) -> list[_Writer]:
    by_process: dict[tuple[str, Path], list[GroupedFile]] = defaultdict(list)
    for member in sorted(members, key=lambda member: member.order):
        by_process[process_of(member), member.entry.path.parent].append(member)
    return [
        _writer(files, process)
        for (process, _), own in by_process.items()
        for files in (
            [own] if len(own) > MANY_FILES and re.search(r"\.\d+$", process) else ([f] for f in own)
        )
    ]


def _writer(members: list[GroupedFile], process: str) -> _Writer:
    start = peek_events_start(members[0].entry)
    firsts = (peek_events_start(each.entry).spans[tag][0] for each in members if (tag := loss_tag_of(each)))
    lasts = (peek_last(each.entry, tag) for each in reversed(members) if (tag := loss_tag_of(each)))
    opened = members[0].entry.modified if math.isnan(start.opened) else start.opened
    return _Writer(members, process, opened, start.purge_step, next(firsts, None), next(lasts, None))


def loss_tag_of(member: GroupedFile) -> str | None:
    """The tag of the run's training loss, if the file has it."""
    tags = member.tags or TagContext()
    return None if names.LOSS in dict(tags.held) else peek_events_start(member.entry).loss_tag(tags.series)


def _continues(earlier: _Writer, later: _Writer) -> bool:
    """Whether a process has only opened another file."""
    if (
        (earlier.process, earlier.rank) != (later.process, later.rank)
        or not later.first
        or later.purge_step is not None
    ):
        return False
    if not earlier.last:
        return True
    return later.first.step >= earlier.last.step and later.first.time >= earlier.last.time


def _is_further_rank(writer: _Writer, attempt: list[_Writer]) -> bool:
    is_taken = writer.rank is not None and any(each.rank == writer.rank for each in attempt)
    return not is_taken and any(_ran_together(each, writer) for each in attempt)


def _ran_together(earlier: _Writer, later: _Writer) -> bool:
    if not (earlier.first and earlier.last and later.first and later.last):
        return earlier.purge_step == later.purge_step
    if earlier.first.step == later.first.step and earlier.purge_step == later.purge_step:
        is_named = earlier.rank is not None and later.rank is not None
        # One reading each has no span to compare.
        was_open = earlier.first == earlier.last and later.opened <= earlier.first.time
        at_once = later.opened - earlier.opened < _SAME_START_S
        if is_named or (earlier.process != later.process and (was_open or at_once)):
            return True
    # Hosts' clocks differ, so a restart elsewhere may seem to overlap a little.
    spans = [(each.first.time, each.last.time) for each in (earlier, later) if each.first and each.last]
    shortest = min(end - start for start, end in spans)
    overlap = min(end for _, end in spans) - max(start for start, _ in spans)
    return overlap >= shortest / 2


def _attempt_of(writer: _Writer, attempts: list[list[_Writer]]) -> int:
    """For a writer without the loss, such as an evaluation's: its process's attempt, or that of its time."""
    own = [n for n, writers in enumerate(attempts) if any(each.process == writer.process for each in writers)]
    spans = peek_events_start(writer.members[0].entry).spans.values()
    logged = min((first.time for first, _ in spans), default=writer.opened)
    numbers = own or list(range(len(attempts)))
    for number in reversed(numbers[1:]):
        ended = max((each.last.time for each in attempts[number - 1] if each.last), default=-math.inf)
        if logged > ended and writer.opened >= attempts[number][0].opened - _SAME_START_S:
            return number
    return numbers[0]


def _host_and_pid(writer: _Writer) -> tuple[list[str | int], tuple[int, ...]]:
    parts = re.split(r"(\d{1,18})", writer.process)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], writer.members[0].order
