"""The readings and records that one file has yielded so far."""

import math
from bisect import bisect_right
from collections import defaultdict

import msgspec
import numpy as np

from dmon.model.reading.clock_jumps import ClockJumps
from dmon.model.reading.gpu_track import GPU_TIME, GpuTrack
from dmon.model.reading.rank_process import BEAT_TIME, RankProcess
from dmon.model.reading.table import Table
from parsers import events, names
from parsers.events import LINE, STEP, TIME, Facts, stated

# Ten times what a run that logs each layer's norms brings. Each metric costs time at every update.
MAX_METRICS = 10_000
_BEGINNINGS = (events.Start, events.Launch, events.Restart)


class ParsedLog:
    """Stores a parser's events: readings as tables, and the harness's records by rank process."""

    def __init__(
        self,
        path: str,
        rank: int | None = None,
        attempt: int = 0,
        step_offset: int = 0,
        total_offset: int = 0,
    ) -> None:
        self.path, self._step_offset, self._total_offset = path, step_offset, total_offset
        # The rank of readings that name none, and the attempt that new ones belong to.
        self.rank, self.attempt = rank, attempt
        self.tables: dict[tuple[int, int, tuple[str, ...]], Table] = {}
        self.metric_names: set[str] = set()
        self.facts = Facts()
        self.hosts: dict[int, str | None] = {}
        self.procs: list[RankProcess] = []
        self.launches: list[events.Launch] = []
        self.exits: list[events.Exit] = []
        self.notes: list[events.LauncherNote] = []
        self.gpus: dict[tuple[str | None, int, str | None], GpuTrack] = {}
        # The line at which each later attempt of a text log begins.
        self.resumed_at: dict[int, int | None] = {}
        # For those attempts: the line of the last loss before, and the step at which each says it resumes.
        self.stopped_at: dict[int, int] = {}
        self.resumed_from: dict[int, int] = {}
        self._last_loss_line = 0
        self.printed_saves: list[events.PrintedSave] = []
        self.damaged = 0
        self.notices: list[str] = []
        self.last_time = -math.inf
        # None to keep the times as they were written.
        self.clock: ClockJumps | None = ClockJumps()
        # For each attempt, the lowest step with new readings. The run takes these and clears them.
        self.changed_from: dict[int, float] = {}
        # Counts the changes that are more than new rows, after which the run must index this file again.
        self.layout = 0

    @property
    def has_content(self) -> bool:
        has_facts = stated(self.facts).keys() - {"format", "step_unit"}
        return bool(self.tables or self.hosts or self.launches or self.gpus or has_facts)

    @property
    def starts_and_ends(self) -> int:
        """How many of ranks it has recorded."""
        return len(self.procs) + len(self.exits) + bool(self.procs and self.procs[-1].end)

    @property
    def last_step(self) -> float:
        """The highest with a reading in the file's last attempt, or minus infinity."""
        own = (table for table in self.tables.values() if table.attempt == self.attempt and len(table))
        return max((table.data.item(STEP, -1) for table in own), default=-math.inf)

    @property
    def last_step_lines(self) -> tuple[int, int]:
        """The lines of the last but one and of the last training step, or 0."""
        tables = [table for table in self.tables.values() if table.attempt == self.attempt]
        tables = [table for table in tables if names.LOSS in table.names] or tables
        ends = [[0, 0, *np.nan_to_num(table.data[LINE, -2:]).astype(int).tolist()][-2:] for table in tables]
        before, last = max(ends, key=lambda lines: lines[1], default=(0, 0))
        return before, max(last, self.resumed_at.get(self.attempt) or 0)

    @property
    def between_attempts(self) -> dict[int, tuple[int, int]]:
        """For each later attempt of a text log: the line of the last loss before it, and its own first."""
        return {number: (self.stopped_at[number], line) for number, line in self.resumed_at.items() if line}

    def attempt_at(self, line: int) -> int:
        """The attempt to which a line of a text log belongs."""
        return self.attempt - sum(line < (began or 0) for began in self.resumed_at.values())

    def add(self, new: list[events.Event]) -> None:
        if self._step_offset:
            new = list(map(self._counted_on, new))
        if self.clock:
            self.clock.correct(new)
        beats: defaultdict[RankProcess, list[events.Beat]] = defaultdict(list)
        gpus: defaultdict[GpuTrack, list[events.Gpu]] = defaultdict(list)
        for event in new:
            # A new attempt may begin on a clock that has been set back.
            if isinstance(event, events.Record) and (
                event.time > self.last_time or type(event) in _BEGINNINGS
            ):
                self.last_time = event.time
            if isinstance(event, events.Beat):
                if self.procs:
                    beats[self.procs[-1]].append(event)
            elif isinstance(event, events.Readings):
                self._add_readings(event)
            elif isinstance(event, events.Gpu):
                gpus[self._track_of(event)].append(event)
            elif isinstance(event, events.ProfileRecord):
                if self.procs:
                    self.procs[-1].profile.add(event, self.procs[-1].start.world_size)
            else:
                self._add_record(event)
                self.layout += 1
        for proc, its_beats in beats.items():
            proc.add_beats(its_beats)
        for track, readings in gpus.items():
            track.add(readings)

    @property
    def clock_shift_s(self) -> float:
        """What is added to the times that are written now."""
        return self.clock.shift_s if self.clock else 0.0

    def shift_after(self, proc: RankProcess, time: float, seconds: float) -> None:
        """Add seconds to a process's times after this one, for a clock that is found to be off from then."""
        columns = [table.data[TIME] for table in self.tables.values() if table.attempt == proc.attempt]
        columns.append(proc.beats.data[BEAT_TIME])
        if self.clock:
            self.clock.shift_by(seconds if proc.is_last else 0.0)
        if proc.is_last:
            columns += [track.data[GPU_TIME] for track in self.gpus.values()]
            self.last_time = max(self.last_time + seconds, time) if self.last_time > time else self.last_time
        for column in columns:
            later = column[bisect_right(column, time) :]
            np.maximum(later + seconds, time, out=later)
        for record in (
            proc.start,
            *proc.checkpoints,
            *proc.failed_checkpoints,
            *proc.moves,
            *proc.notes,
            proc.end,
        ):
            if record and record.time > time:
                record.time = max(record.time + seconds, time)
        self.changed_from[proc.attempt] = -math.inf

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def _counted_on(self, event: events.Event) -> events.Event:
        if isinstance(event, events.Readings):
            rows = event.rows.copy()
            rows[:, STEP] += self._step_offset
            return msgspec.structs.replace(event, rows=rows)
        offsets = {
            "step": self._step_offset,
            "saved_step": self._step_offset,
            "total_steps": self._total_offset,
        }
        own = ((name, getattr(event, name, None)) for name in offsets)
        return msgspec.structs.replace(event, **{name: n + offsets[name] for name, n in own if n is not None})

    def _add_record(self, event: events.Event) -> None:
        match event:
            case events.Start():
                self._begin(event)
            case events.Info() if self.procs:
                known = self.procs[-1].info
                config = {**(known.config or {}), **event.config} if event.config else known.config
                self.procs[-1].info = msgspec.structs.replace(known, **stated(event) | {"config": config})
            case events.Checkpoint() if self.procs:
                self.procs[-1].checkpoints.append(event)
            case events.CheckpointFailed() if self.procs:
                self.procs[-1].failed_checkpoints.append(event)
            case events.CheckpointMoved() if self.procs:
                self.procs[-1].moves.append(event)
            case events.UnfinishedStep() if self.procs:
                self.procs[-1].unfinished = event
            case events.NonFinite() if self.procs:
                self.procs[-1].nonfinite.append(event)
            case events.PrintedSave():
                self.printed_saves.append(event)
            case events.Note() if self.procs:
                self.procs[-1].notes.append(event)
            case events.Memory() if self.procs:
                self.procs[-1].memory.append(event)
            case events.End() if self.procs:
                self.procs[-1].end = event
            case events.Launch():
                self.launches.append(event)
            case events.Starting():
                self.notes = [event]
            case events.LauncherNote():
                self.notes.append(event)
            case events.Exit():
                self.exits.append(event)
            case Facts():
                self.facts = msgspec.structs.replace(self.facts, **stated(event))
            case events.RankSeen():
                self.hosts[event.rank] = event.host or self.hosts.get(event.rank)
            case events.Resumed():
                self.attempt += 1
                self.resumed_at[self.attempt] = event.line
                self.stopped_at[self.attempt] = self._last_loss_line
                if event.step is not None:
                    self.resumed_from[self.attempt] = event.step
                self.facts = msgspec.structs.replace(self.facts, outcome=None)
            case events.Damaged():
                self.damaged += event.count
            case events.Notice():
                self.notice(event.text)

    def _begin(self, start: events.Start) -> None:
        following = self.procs[-1].attempt + (not start.supersedes) if self.procs else 0
        self.rank, self.attempt = start.rank, max(following, start.attempt or 0)
        info = msgspec.convert(msgspec.structs.asdict(start), events.Info)
        for earlier in self.procs[-1:]:
            earlier.is_last = False
        self.procs.append(RankProcess(self.path, self.attempt, start, info))
        self.hosts[start.rank] = start.host

    def _add_readings(self, readings: events.Readings) -> None:
        rows = readings.rows
        if not math.isfinite(rows[:, STEP].sum()):
            rows = rows[np.isfinite(rows[:, STEP])]
        if not len(rows):
            return
        key = (self.attempt, (self.rank or 0) if readings.rank is None else readings.rank, readings.names)
        if (table := self.tables.get(key)) is None:
            if len(self.metric_names) + len(set(readings.names) - self.metric_names) > MAX_METRICS:
                self.notice(f"has more than {MAX_METRICS:,} metrics. Later ones are left out.")
                return
            self.metric_names.update(readings.names)
            table = self.tables[key] = Table(self.path, *key)
            self.layout += 1
        lowest = table.add(rows)
        self.changed_from[self.attempt] = min(lowest, self.changed_from.get(self.attempt, lowest))
        if names.LOSS in readings.names and rows[-1, LINE] > self._last_loss_line:
            self._last_loss_line = int(rows[-1, LINE])
        if rows[-1, TIME] > self.last_time:
            self.last_time = float(rows[-1, TIME])

    def _track_of(self, gpu: events.Gpu) -> GpuTrack:
        start = self.procs[-1].start if self.procs else None
        host = gpu.host or (start.host if start else None)
        if (key := (host, gpu.index, gpu.uuid)) not in self.gpus:
            self.gpus[key] = GpuTrack(gpu, host, start.rank if start else None)
            self.layout += 1
        return self.gpus[key]
