"""A run as discovery has found it, with what the ends of its files show."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, wraps
from pathlib import Path
from typing import TypeAlias, TypeVar, get_args
from weakref import WeakKeyDictionary

from dmon.discovery.files import OutOfTime, RunFile, RunFiles, SourceKind
from dmon.discovery.joining.ends import FileEnds, may_be_resumed, parse_ends
from dmon.discovery.joining.series import MIN_EQUAL, NO_READINGS, Series, equal_readings
from dmon.discovery.peek import peek
from dmon.discovery.walk import FileEntry
from parsers import names
from parsers.detect import ReadOptions, TagContext
from parsers.skim_resume import Resume

Result = TypeVar("Result")
Logs: TypeAlias = tuple[tuple[FileEntry, TagContext | None, int | None], ...]
KINDS: tuple[SourceKind, ...] = get_args(SourceKind)
# Of a run's files, this many first ones and as many last ones are read.
_FILES_AT_EACH_END = 2


@dataclass(frozen=True, eq=False)
class Excerpt:
    """The ends of one run's files, put together. It stays the same object while they do not change."""

    # Each file's, and of those, the ones that give the series.
    ends: tuple[FileEnds, ...]
    stepping: tuple[FileEnds, ...]
    series: dict[str, Series]
    # The training loss, or in a log without one, a reward.
    main: Series
    # What an observed script has printed, where that may tell of a resume.
    output: "Excerpt | None" = None

    @property
    def unit(self) -> str:
        return next((each.facts.step_unit for each in self.stepping), None) or "step"

    @cached_property
    def total(self) -> int | None:
        facts = self.stepping[-1].facts if self.stepping else None
        return facts.total_steps if facts and not facts.total_is_doubtful else None

    @cached_property
    def resume(self) -> Resume | None:
        said = next((each.resume for each in self.ends if each.resume), None)
        said = said or (self.output.resume if self.output else None)
        if self.printed_ahead:
            return Resume(self.printed_ahead, said.path if said else None, is_stated=True)
        return said

    @cached_property
    def printed_ahead(self) -> int:
        """By how many steps a script that has resumed by itself is ahead of its observer's count."""
        if not (self.output and self.output.unit == "step" and len(self.main) and self.main.first <= 1):
            return 0
        printed, said = self.output.main, self.output.resume
        if not printed.begins_late:
            return 0
        stated = said.step if said and said.is_stated else None
        if stated and -1 <= printed.first - stated <= 2 * max(printed.stride, 1):
            return stated
        # Without a word of it, the losses must be the same. The script may count from 0.
        guesses = (int(printed.first - each) for each in (printed.stride, 1, 0))
        return next((n for n in guesses if (equal_readings(printed, self.main, n) or 0) >= MIN_EQUAL), 0)

    @cached_property
    def saves(self) -> list[tuple[int, str]]:
        return sorted({save for each in self.ends for save in each.saves})

    @cached_property
    def has_failed(self) -> bool:
        return any(each.has_failed or each.facts.outcome in ("failed", "stopped") for each in self.ends)

    @cached_property
    def says_finished(self) -> bool:
        return any(each.facts.outcome == "finished" for each in self.stepping[-1:])

    @cached_property
    def has_reached_total(self) -> bool:
        return len(self.main) > 0 and self.main.last + (self.main.first == 0) >= (self.total or math.inf)


@dataclass
class ExcerptReader:
    """How the ends of a folder's files are parsed, and how much time is left for that."""

    options: ReadOptions
    # How many readings each end should hold.
    readings: int
    left_s: float

    def read(self, logs: Logs, output: FileEntry | None) -> Excerpt:
        if self.left_s < 0:
            raise OutOfTime
        began = time.monotonic()
        known = _known_excerpts(logs[0][0].path if logs else None)
        if (key := (logs, output, self.options, self.readings)) not in known:
            known.clear()
        excerpt = known[key] = known.get(key) or _excerpt(*key)
        self.left_s -= time.monotonic() - began
        return excerpt


@dataclass(eq=False)
class Source:
    """One of the runs that discovery has found, and what joining has decided about it."""

    files: RunFiles
    reader: ExcerptReader
    evidence: tuple[str, ...] = ()
    step_offset: int = 0
    # Whether it prints no steps, and takes those of another source.
    is_renumbered: bool = False
    resumed_from: int | None = None

    @cached_property
    def logs(self) -> list[tuple[FileEntry, TagContext | None, int | None]]:
        """Those that are read, each with its tags and its rank."""
        pairs = zip(self.files.entries, self.files.files, strict=True)
        logs = [(entry, file.tags, file.rank) for entry, file in pairs if file.role == "log" and entry.size]
        # An observer's files without a rank are its launchers'.
        logs = [log for log in logs if log[2] is not None or self.files.kind != "observer"]
        return logs[:_FILES_AT_EACH_END] + logs[_FILES_AT_EACH_END:][-_FILES_AT_EACH_END:]

    @cached_property
    def output(self) -> FileEntry | None:
        """What an observed script has printed: Slurm's file, since a rank's copy may lack the first lines."""
        if self.files.kind != "observer":
            return None
        pairs = [pair for pair in zip(self.files.entries, self.files.files, strict=True) if pair[0].size]
        found = [
            entry
            for entry, file in sorted(pairs, key=lambda pair: pair[1].rank or 0)
            if file.role == "output"
        ]
        return next(iter(slurm_outputs(self.files) or found), None)

    @cached_property
    def excerpt(self) -> Excerpt:
        return self.reader.read(tuple(self.logs), self.output)

    @property
    def has_steps(self) -> bool:
        return len(self.excerpt.main) > 0 and self.excerpt.unit != "reading"

    def as_part(self, job: int | None) -> RunFiles:
        files = self.files.files
        if self.step_offset:
            files = tuple(map(self._counted_on, files))
        return replace(
            self.files,
            files=files,
            evidence=self.evidence,
            of_job=job,
            renumbered=self.is_renumbered,
            resumed_from=self.resumed_from,
        )

    def _counted_on(self, file: RunFile) -> RunFile:
        """What the script prints may count on already, and the total may be that of the whole chain."""
        printed = self.excerpt.output if self.excerpt.printed_ahead else None
        if printed and file.role != "log":
            return file
        is_whole = printed and printed.total == self.excerpt.total
        return replace(file, step_offset=self.step_offset, total_offset=0 if is_whole else self.step_offset)


@dataclass(eq=False)
class Job:
    """The source that gives a job's state, and the job's other sources."""

    lead: Source
    companions: list[Source] = field(default_factory=list)

    @property
    def sources(self) -> list[Source]:
        return [self.lead, *self.companions]

    @property
    def numbered(self) -> Source:
        """The first source that has steps."""
        return next((source for source in self.sources if source.has_steps), self.lead)


@dataclass(eq=False)
class Experiment:
    """Jobs that continue each other, oldest first, and the sources that may span several of them."""

    jobs: list[Job]
    shared: list[Source] = field(default_factory=list)

    @property
    def kind(self) -> SourceKind:
        return self.jobs[-1].lead.files.kind

    @property
    def sources(self) -> list[Source]:
        return [source for job in self.jobs for source in job.sources] + self.shared


def slurm_outputs(run: RunFiles) -> tuple[FileEntry, ...]:
    """Slurm's files for an observed job, if they have losses."""
    evidence = (entry for entry, file in zip(run.entries, run.files, strict=True) if file.role == "evidence")
    return tuple(
        entry for entry in evidence if run.job_id and run.job_id in entry.name and peek(entry).has_loss
    )


def cached_by_excerpts(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function whose first arguments are two excerpts. A result is kept only as long as both are."""
    results: WeakKeyDictionary[Excerpt, WeakKeyDictionary[Excerpt, tuple[object, Result]]] = (
        WeakKeyDictionary()
    )

    @wraps(function)
    def cached(one: Excerpt, other: Excerpt, *more: object) -> Result:
        if (of_one := results.get(one)) is None:
            of_one = results[one] = WeakKeyDictionary()
        if other not in of_one or of_one[other][0] != more:
            of_one[other] = more, function(one, other, *more)
        return of_one[other][1]

    return cached


@lru_cache(maxsize=1 << 13)
def _known_excerpts(first_file: Path | None) -> dict[object, Excerpt]:
    """Holds only the latest, since a live file has another at each listing."""
    return {}


def _excerpt(logs: Logs, output: FileEntry | None, options: ReadOptions, readings: int) -> Excerpt:
    ends = [(parse_ends(entry, tags, options, readings), rank) for entry, tags, rank in logs]
    with_series = [(each, rank) for each, rank in ends if each.series]
    with_loss = [(each, rank) for each, rank in with_series if names.LOSS in each.series] or with_series
    stepping = [each for each, rank in with_loss if rank == with_loss[0][1]]
    series: dict[str, Series] = {}
    for each in stepping:
        series |= {name: series.get(name, NO_READINGS).then(own) for name, own in each.series.items()}
    others = sorted(series.keys() - {names.LR, names.EVAL_LOSS}, key=lambda name: (-len(series[name]), name))
    main = series[names.LOSS if names.LOSS in series else others[0]] if others else NO_READINGS
    printed = (
        _excerpt(((output, None, None),), None, options, readings)
        if output and may_be_resumed(output)
        else None
    )
    return Excerpt(tuple(each for each, _ in ends), tuple(stepping), series, main, printed)
