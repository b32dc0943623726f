"""A run that may be made of several jobs, each with several sources. docs/experiments.md has the rules."""

import math
from pathlib import Path

import msgspec

from dmon.discovery.files import RunFiles
from dmon.model.attempt import Attempt
from dmon.model.attempt_matching import history_before, match_attempts
from dmon.model.reading.log_file import ReadMode
from dmon.model.run import Run
from dmon.model.source_merging import SourceMatch, merge_sources
from parsers.detect import ReadOptions
from parsers.events import stated

# What a job takes from the one before it, and from its other sources, if its own log does not say.
_OF_A_CHAIN = ("total_steps", "total_is_doubtful", "settings")
_OF_ONE_JOB = (*_OF_A_CHAIN, "world_size")


class JoinedRun(Run):
    """As a `Run` it reads the current job, which alone decides the state. Each other part is a `Run` too.

    The earlier jobs' attempts stand before its own, under negative numbers.
    """

    def __init__(self, files: RunFiles, options: ReadOptions, mode: ReadMode) -> None:
        self._parts: dict[Path, Run] = {}
        self._joined: object = ()
        self._companions: list[Run] = []
        self._earlier: list[Attempt] = []
        self._job_of: dict[Attempt, Run] = {}
        self._earlier_versions: list[tuple[Run, int]] = []
        super().__init__(files, options, mode)

    @property
    def attempts(self) -> list[Attempt]:
        return self._earlier + self.own_attempts if self._earlier else self.own_attempts

    @property
    def sources(self) -> list[Run]:
        return [self, *self._parts.values()]

    @property
    def has_training(self) -> bool:
        return super().has_training or any(part.has_training for part in self._parts.values())

    @property
    def last_write(self) -> float:
        """Output may be held back while event files grow. An observer's heartbeats are never held back."""
        live = [] if self.files.kind == "observer" else self._companions_of(len(self.earlier_jobs))
        return max([super().last_write, *(part.last_write for part in live if part.files.of_job is not None)])

    @property
    def last_time(self) -> float:
        timed = [curve for each in self.attempts if self._parts and (curve := each.progress).timed]
        own = super().last_time
        if timed and (self.files.kind != "observer" or own == -math.inf):
            return max(own, float(timed[-1].time[-1]))
        return own

    def job_of(self, attempt: Attempt) -> Run:
        return self._job_of.get(attempt, self)

    def set_files(self, files: RunFiles) -> None:
        others = (*files.jobs[:-1], *files.companions)
        known, self._parts = self._parts, {}
        for part in others:
            self._parts[part.path] = known.get(part.path) or Run(part, self.options, self.mode)
            self._parts[part.path].set_files(part)
        self.earlier_jobs = [self._parts[part.path] for part in files.jobs[:-1]]
        self._companions = [self._parts[part.path] for part in files.companions]
        self._list_other_logs()
        joined = [(part.path, part.of_job, part.renumbered, part.resumed_from) for part in files.parts]
        if joined != self._joined and (joined or self._joined):
            self._joined, self._earlier_versions = joined, []
            self.arrivals.clear()
            for run in (self, *self.earlier_jobs):
                run.index_again()
        super().set_files(files)

    def read(self, now: float, deadline: float) -> bool:
        changed = super().read(now, deadline)
        for part in self._parts.values():
            changed |= part.read(now, deadline)
        if changed and (self._parts or self._earlier):
            self._list_other_logs()
            self._join()
            self.version += 1
        return changed

    def _list_other_logs(self) -> None:
        """Those of the current job first, and then from the newest job to the oldest."""
        numbers = reversed(range(len(self.earlier_jobs) + 1))
        parts = (
            each for job in numbers for each in (*self.earlier_jobs[job : job + 1], *self._companions_of(job))
        )
        self.other_logs = [log for part in dict.fromkeys(parts) for log in part.logs]

    def _companions_of(self, job: int) -> list[Run]:
        return [each for each in self._companions if each.files.of_job in (job, None)]

    def _join(self) -> None:
        jobs = list(zip([*self.earlier_jobs, self], self.files.jobs or [self.files], strict=True))
        unnumbered = {attempt for run, part in jobs if part.renumbered for attempt in run.own_attempts}
        every = [attempt for run, _ in jobs for attempt in run.own_attempts]
        matches: dict[Attempt, list[SourceMatch]] = {attempt: [] for attempt in every}
        history: list[SourceMatch] = []
        for source in self._companions:
            job = source.files.of_job
            if source.facts.step_unit == "reading":
                continue
            own = every if job is None else jobs[job][0].own_attempts
            for attempt, match in match_attempts(source, own, unnumbered, job is not None).items():
                matches[attempt].append(match)
                history = history or (history_before(source, match) if attempt is every[0] else [])
        for number, (run, part) in enumerate(jobs):
            is_printed = part.kind == "printed"
            took_steps = [
                merge_sources(each, matches[each], is_printed, part.renumbered) for each in run.own_attempts
            ]
            if any(took_steps):
                run.facts = msgspec.structs.replace(run.facts, step_unit="step", total_steps=None)
            for source in self._companions_of(number):
                _complete_facts(run, source, _OF_ONE_JOB)
            if number:
                _complete_facts(run, jobs[number - 1][0], _OF_A_CHAIN)
            if part.resumed_from is not None and run.own_attempts and run.own_attempts[0].tables:
                run.own_attempts[0].purge_step = part.resumed_from + 1
        self._put_before(history)

    def _put_before(self, history: list[SourceMatch]) -> None:
        """The earlier attempts stay the same objects while they do not change, so their alerts are kept."""
        sources = [*self.earlier_jobs, *(self._companions if history or self.earlier_jobs else ())]
        versions = [
            (run, run.version) for run in sources if run.files.of_job != len(self.earlier_jobs) or history
        ]
        own = [(run, attempt) for run in self.earlier_jobs for attempt in run.own_attempts]
        if versions == self._earlier_versions and len(self._earlier) == len(history) + len(own):
            return
        self._earlier_versions, first = versions, -len(history) - len(own)
        self._earlier = [Attempt(number) for number in range(first, -len(own))]
        for attempt, match in zip(self._earlier, history, strict=True):
            merge_sources(attempt, [match], is_printed=False, renumber=False)
        self._job_of = {each.renumbered(number): run for number, (run, each) in enumerate(own, -len(own))}
        self._earlier += self._job_of


def _complete_facts(run: Run, other: Run, wanted: tuple[str, ...]) -> None:
    if not run.logs_with_readings:
        # A job without a step has not shown its format yet.
        wanted += ("format", "step_unit")
    elif other.counts_steps != run.counts_steps:
        return
    known = stated(run.facts).keys() | ({"total_is_doubtful"} if run.facts.total_steps else set())
    theirs = {
        name: value for name, value in stated(other.facts).items() if name in wanted and name not in known
    }
    run.facts = msgspec.structs.replace(run.facts, **theirs)
