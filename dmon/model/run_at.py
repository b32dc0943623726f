"""A run as it stood at one moment."""

import math
from collections import ChainMap
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from dmon.model import curve, eval_loss
from dmon.model.attempt import Attempt
from dmon.model.curve import RECENT_STEPS, Curve, Summary
from dmon.model.reading.rank_process import RankProcess
from dmon.model.reading.table import Derived, Metric
from dmon.model.run import Run
from dmon.model.timeline import LATEST, Moment
from parsers import names
from parsers.events import FIRST_VALUE, LINE, MAX_RANKS, STEP, TIME, End, Exit, LauncherNote, Signal

Note = TypeVar("Note", bound=LauncherNote)
# A job that ends this long after a signal other than SIGTERM or SIGINT has not ended of that signal.
SIGNAL_EFFECT_S = 60.0


class RunAt:
    """A read-only view of a run that ends at a moment. All verdicts and snapshots read the run through it."""

    def __init__(self, run: Run, moment: Moment, wall_time: float) -> None:
        self.run, self.moment = run, moment
        self.is_latest = moment == LATEST
        self.attempts = [attempt for attempt in run.attempts if attempt.number <= moment.attempt]
        self.attempt = self.attempts[-1] if self.attempts else Attempt(0)
        # How long nothing has been written, and the present on the run's clock, if it has one.
        self._last_write = run.last_write
        self.quiet_s = max(wall_time - self._last_write, 0.0) if self.is_latest else 0.0
        now = run.last_time + self.quiet_s if self.is_latest else moment.time
        self.now = now if math.isfinite(now) else None
        self._curves: dict[Metric, Curve] = {}
        self._recent: dict[int, dict[Metric, list[float]]] = {}

    @cached_property
    def procs(self) -> dict[int, RankProcess]:
        """The ranks of the current attempt that have started under the harness."""
        procs = sorted(self.attempt.procs.items())
        return {rank: proc for rank, proc in procs if proc.began <= self.moment.time}

    @cached_property
    def ends(self) -> dict[int, End]:
        """The end records of those ranks."""
        return {rank: end for rank, proc in self.procs.items() if (end := proc.end_by(self.moment.time))}

    @cached_property
    def exits(self) -> dict[int, Exit]:
        """What the launcher saw of the ranks' ends."""
        records = (record for record, _ in self.attempt.exits.values())
        return {record.rank: record for record in records if self.exit_time(record) <= self.moment.time}

    def exit_time(self, record: Exit) -> float:
        return self.run.launcher_time(self.host_of(record.rank), record.time)

    @cached_property
    def alive(self) -> list[RankProcess]:
        return [proc for rank, proc in self.procs.items() if rank not in self.ends and rank not in self.exits]

    @cached_property
    def first_failure_time(self) -> float:
        times = [self.procs[rank].ended for rank, end in self.ends.items() if end.status == "failed"]
        for rank, record in self.exits.items():
            proc = self.procs.get(rank)
            has_failed = record.signal or record.exit_code or record.unexplained
            if has_failed and not record.by_launcher and not (proc and proc.end):
                times.append(self.exit_time(record))
        return min(times, default=math.inf)

    def launcher_notes(self, kind: type[Note]) -> list[tuple[Note, str, float]]:
        """Those of the current attempt, each with its file and its time on the run's clock."""
        return [(note, path, time) for note, path, time in self._notes if isinstance(note, kind)]

    def stop_signals(self) -> list[tuple[Signal, str, float]]:
        """The launchers' signals, without those that the script handled and trained on past."""
        notes = self.launcher_notes(Signal)
        stops = [time for note, _, time in notes if note.signal in ("SIGTERM", "SIGINT")]
        end = min([self.first_failure_time, *stops])
        return [each for each in notes if end == math.inf or each[2] >= end - SIGNAL_EFFECT_S]

    @cached_property
    def _notes(self) -> list[tuple[LauncherNote, str, float]]:
        return [
            (note, parsed.path, time)
            for job in [self.run.job_of(self.attempt)]
            for parsed in job.parsed_logs
            for note in parsed.notes
            if note.attempt in (None, self.attempt.own_number)
            if (time := job.time_of(parsed, note.time)) <= self.moment.time
        ]

    @cached_property
    def ranks(self) -> list[int]:
        if self.procs:
            known = self.run.hosts.keys() | self.exits.keys()
            return sorted({rank for rank in known if rank < (self.world_size or 0)} | self.procs.keys())
        seen = self.run.hosts.keys() | {rank for attempt in self.attempts for rank in attempt.tables}
        return sorted(rank for rank in seen if rank < MAX_RANKS) or [0]

    @cached_property
    def world_size(self) -> int | None:
        return max((proc.start.world_size for proc in self.procs.values()), default=self.run.facts.world_size)

    @cached_property
    def total_steps(self) -> int | None:
        procs = (proc for attempt in reversed(self.attempts) for proc in attempt.procs.values())
        total = next((proc.info.total_steps for proc in procs if proc.info.total_steps), None)
        total = total or self.run.facts.total_steps
        # A total that the run has passed is wrong.
        return total if total and total >= (self.step or 0) else None

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """That of the last attempt which has one. Where ranks differ, the lowest one's value counts."""
        for attempt in reversed(self.attempts):
            configs = [config for _, proc in sorted(attempt.procs.items()) if (config := proc.info.config)]
            if configs:
                return configs[0] | dict(ChainMap(*configs))
        return None

    @cached_property
    def metric_names(self) -> tuple[str, ...]:
        known = (name for attempt in self.attempts for name in attempt.names if isinstance(name, str))
        return tuple(dict.fromkeys(known))

    @cached_property
    def eval_loss_name(self) -> str:
        own = eval_loss.name_among(set(self.metric_names)) if self.attempt.procs else None
        return own or names.EVAL_LOSS

    @property
    def progress(self) -> Curve:
        """Every step that has a reading, with its time."""
        return self.curve(Derived.STEP)

    @property
    def step(self) -> int | None:
        return int(self.progress.step[-1]) if len(self.progress) else None

    @cached_property
    def whole_step(self) -> float:
        """The last step that has been read from every rank, or infinity if that is the newest."""
        partly_read_s, progress = self.run.poller.partly_read_s, self.attempt.progress
        if not (self.is_latest and partly_read_s and progress.timed):
            return math.inf
        before = max(int(progress.time.searchsorted(self.run.last_time - partly_read_s)) - 1, 0)
        last = before + np.flatnonzero(progress.count[before:] >= progress.count[before])[-1]
        return math.inf if last == len(progress) - 1 else float(progress.step[last])

    def unread_s(self, proc: RankProcess) -> float:
        """For how long the job is known to have written on since this rank's file was last read."""
        log = self.run.log_of.get(proc) if self.is_latest else None
        return max(self._last_write - log.last_poll, 0.0) if log else 0.0

    def host_of(self, rank: int) -> str | None:
        proc = self.attempt.procs.get(rank)
        return proc.host if proc else self.run.hosts.get(rank)

    def attempt_curve(self, name: Metric = Derived.STEP, attempt: Attempt | None = None) -> Curve:
        """A metric in one attempt. By default, the progress of the current one."""
        attempt = attempt or self.attempt
        step = self.moment.step_in(attempt)
        if attempt is self.attempt and name is not Derived.STEP:
            step = min(step, self.whole_step)
        return attempt.curve(name).until(step, self.moment.time)

    @cached_property
    def replaced_from(self) -> list[float]:
        """For each attempt, the step from which later ones have replaced its readings."""
        # A resumed script often evaluates before it trains on, which must not replace the loss of that step.
        has_loss = any(attempt.tables_by_rank(names.LOSS) for attempt in self.attempts)
        name = names.LOSS if has_loss else Derived.STEP
        limits = [math.inf]
        for attempt in reversed(self.attempts[1:]):
            first = self.attempt_curve(name, attempt).step[:1].tolist()
            limits.append(min([limits[-1], attempt.purge_step, *first]))
        return limits[::-1]

    def curve(self, name: Metric) -> Curve:
        """A reading over the whole run, pooled over ranks."""
        if name not in self._curves:
            self._curves[name] = self._spliced([self.attempt_curve(name, each) for each in self.attempts])
        return self._curves[name]

    def rank_curve(self, rank: int, name: Metric) -> Curve:
        parts = [
            attempt.rank_curve(rank, name).until(self.moment.step_in(attempt), self.moment.time)
            for attempt in self.attempts
        ]
        return self._spliced(parts)

    def rank_loss(self, rank: int) -> Summary | None:
        recent = Summary.of(self.rank_curve(rank, names.LOSS).mean)
        if not any(rank in attempt.reduced_loss for attempt in self.attempts):
            return recent
        # Of rows that were freed only a summary is left, which can neither end at a moment nor lose steps.
        whole = self.is_latest and len(self.attempts) == 1
        return self.attempt.reduced_loss[rank].followed_by(recent) if whole else None

    def recent(self, rank: int) -> dict[Metric, list[float]]:
        """A rank's newest readings by name, from the last attempt in which it has any."""
        if rank not in self._recent:
            newest_first = (self._recent_in(attempt, rank) for attempt in reversed(self.attempts))
            self._recent[rank] = next(filter(None, newest_first), {})
        return self._recent[rank]

    def _recent_in(self, attempt: Attempt, rank: int) -> dict[Metric, list[float]]:
        step, time = self.moment.step_in(attempt), self.moment.time
        blocks = []
        for table in attempt.tables.get(rank, ()):
            if end := table.rows_until(step, time):
                columns = table.data[:, max(end - RECENT_STEPS, 0) : end].tolist()
                blocks.append((columns[STEP][-1], columns[LINE][-1], table, columns))
        recent: dict[Metric, list[float]] = {}
        for _, _, table, columns in sorted(blocks, key=lambda block: block[:2]):
            recent.update(zip(table.names, columns[FIRST_VALUE:], strict=True))
            recent[Derived.STEP] = columns[STEP]
            recent[Derived.TIME] = [columns[TIME][-1] + table.clock_offset]
        return recent

    def _spliced(self, parts: list[Curve]) -> Curve:
        if len(parts) == 1:
            return parts[0]
        kept, later = [], np.inf
        for part, limit in zip(reversed(parts), reversed(self.replaced_from), strict=False):
            kept.append(part.before(min(limit, later)))
            later = min([later, *kept[-1].step[:1].tolist()])
        return curve.joined(kept[::-1])
