"""A run: the files of one job, read as they grow and indexed by attempt and rank."""

import math
import time
from collections import deque
from enum import Enum, auto

import msgspec

from dmon.discovery.files import RunFile, RunFiles
from dmon.model import indexing, printed_metrics
from dmon.model.attempt import Attempt
from dmon.model.clocks import HostClocks
from dmon.model.memory_limit import MEMORY_CEILING_BYTES, Held, keep_under
from dmon.model.reading.gpu_track import GpuTrack, match_gpus
from dmon.model.reading.log_file import LogFile, ReadMode
from dmon.model.reading.parsed_log import ParsedLog
from dmon.model.reading.polling import Poller
from dmon.model.reading.rank_process import RankProcess
from dmon.model.reading.table import Table
from parsers.detect import ReadOptions
from parsers.events import STEP, Facts

# A launcher's last record may come this long after those of its ranks.
LAUNCHER_OUTLIVES_S = 10.0


class ReadState(Enum):
    """How far a run's files have been read, and whether they hold any training."""

    UNDECIDED = auto()
    NO_TRAINING = auto()
    LOADING = auto()
    UP_TO_DATE = auto()


class Run:
    """Reads a job's files, and indexes their contents. `refresh` moves it between the `ReadState`s.

    It begins UNDECIDED. The first training line or error makes it LOADING, and the end of all its files
    UP_TO_DATE, or NO_TRAINING if there was no such line. New bytes or files lead back from those two. If a
    file is rewritten or removed, the index is dropped and built again, with new attempts.
    The job's own state, such as hung or failed, is for `dmon.health` to judge.
    """

    def __init__(
        self, files: RunFiles, options: ReadOptions, mode: ReadMode, ceiling: int = MEMORY_CEILING_BYTES
    ) -> None:
        self.options, self.mode, self._ceiling = options, mode, ceiling
        self.logs: list[LogFile] = []
        # Only a `JoinedRun` has these: the jobs that this one continues, and the files of all other parts.
        self.earlier_jobs: list[Run] = []
        self.other_logs: list[LogFile] = []
        # Counts every change.
        self.version = 0
        # The latest step at moments of this host's clock, which gives the pace of a log without times.
        self.arrivals: deque[tuple[float, float]] = deque(maxlen=100)
        self.poller = Poller(follows=mode == "follow")
        # What has happened since the index was last brought up to date.
        self._has_changed = self._has_printed = self._is_stale = False
        self.indexed_bytes = self._unindexed_bytes = 0
        self._drop_index()
        self.set_files(files)

    @property
    def attempts(self) -> list[Attempt]:
        return self.own_attempts

    def job_of(self, attempt: Attempt) -> "Run":
        """The run of the job that an attempt is of."""
        return self

    @property
    def sources(self) -> "list[Run]":
        """Itself, and the other parts of a joined run."""
        return [self]

    @property
    def held(self) -> Held:
        return Held(self.own_attempts, self.gpus, self.dropped, self.poller.read_until)

    @property
    def all_logs(self) -> list[LogFile]:
        return self.logs + self.other_logs

    @property
    def parsed_logs(self) -> list[ParsedLog]:
        return [log.parsed for log in self.logs if log.spec.role == "log"]

    @property
    def state(self) -> ReadState:
        if self.has_training:
            return ReadState.UP_TO_DATE if self.caught_up else ReadState.LOADING
        return ReadState.NO_TRAINING if self.caught_up else ReadState.UNDECIDED

    @property
    def has_training(self) -> bool:
        """A job that died before it printed anything of its own counts too."""
        findings = (each for log in self.logs if log.spec.role == "log" for each in log.tail.findings)
        is_error = (each.role not in ("hint", "restart") for each in findings)
        return any(log.parsed.has_content for log in self.logs) or any(is_error)

    @property
    def problems(self) -> list[str]:
        """Why files cannot be read, or what was skipped in files that gave nothing."""
        found = [f"{log.spec.path} {log.problem}" for log in self.logs if log.problem]
        skipped = [
            (log, text) for log in self.logs if not log.parsed.has_content for text in log.parsed.notices
        ]
        return found + [
            f"{log.spec.path} {text}. No training lines were found in the rest." for log, text in skipped
        ]

    @property
    def counts_steps(self) -> bool:
        """False where the log counts epochs, or nothing."""
        return self.facts.step_unit in (None, "step")

    @property
    def caught_up(self) -> bool:
        return not self.poller.is_mid_round and not self.is_behind

    @property
    def is_behind(self) -> bool:
        """Whether any file is known to hold more than has been read."""
        return not all(log.caught_up for log in self.all_logs)

    @property
    def share_read(self) -> float:
        """Files that have not been opened yet count as being of the others' mean size."""
        opened = [log.reader for log in self.all_logs if log.caught_up or log.reader.size]
        size = sum(file.size for file in opened) * len(self.all_logs) / max(len(opened), 1)
        return min(sum(file.offset for file in opened) / max(size, 1), 1.0)

    @property
    def last_write(self) -> float:
        """When the job last wrote, on this host's clock. `dmon record` may outlive it, and does not count."""
        own = [f.last_write for f in self.logs if f.spec.role != "evidence" and not _only_gpus(f.parsed)]
        return max(own or [log.last_write for log in self.logs], default=-math.inf)

    @property
    def last_time(self) -> float:
        """The time of the newest record, on the run's clock."""
        parsed_logs = [parsed for parsed in self.parsed_logs if not _only_gpus(parsed)] or self.parsed_logs
        return max((self.time_of(each, each.last_time) for each in parsed_logs), default=-math.inf)

    def time_of(self, parsed: ParsedLog, time: float) -> float:
        """A time in one file, on the run's clock."""
        if parsed.procs:
            return time + parsed.procs[-1].clock_offset
        return self.launcher_time(parsed.launches[-1].host, time) if parsed.launches else time

    def launcher_time(self, host: str | None, time: float) -> float:
        """A launcher writes too seldom to show its clock's jumps, so it gets those of its host's ranks."""
        parsed = self._rank_log_of.get(host or "")
        # A record from before a jump back would land in the future.
        if parsed and time + parsed.clock_shift_s <= parsed.last_time + LAUNCHER_OUTLIVES_S:
            time += parsed.clock_shift_s
        return time + self.clocks.offset(host)

    def trains_on_after(self, log: LogFile) -> bool:
        """Whether the file was rotated away, and a later file of the same log has steps."""
        for later, earlier in self.poller.previous.items():
            if earlier is log:
                if later.parsed.last_step_lines[1]:
                    return True
                log = later
        return False

    def describe_rank(self, rank: int) -> str:
        return f"rank {rank} ({host})" if (host := self.hosts.get(rank)) else f"rank {rank}"

    def vram_total_bytes(self, rank: int) -> float | None:
        gpu = track.reading_at(math.inf) if (track := self.gpu_of.get(rank)) else None
        return (gpu.total_bytes or None) if gpu else None

    def set_files(self, files: RunFiles) -> None:
        self.files = files
        wanted, known = _worth_reading(files.current.files), {log.spec: log for log in self.logs}
        if wanted != list(known):
            self.logs = [known.get(spec) or LogFile(spec, self.options, self.mode) for spec in wanted]
            self._has_changed = True
            self.poller.set_logs(self.logs)
            if "steps" in self.dropped and any(spec.role == "log" for spec in set(wanted) - known.keys()):
                # A new file may hold steps that the others have dropped.
                self.poller.read_again(self.logs)

    def refresh(self, now: float, budget_s: float = math.inf) -> bool:
        """Read what is new, for about this long at most. Returns whether anything changed."""
        if changed := self.read(now, time.monotonic() + budget_s):
            self._note_arrival(now)
        return changed

    def index_again(self) -> None:
        """The next `refresh` builds the index anew."""
        self._has_changed = self._is_stale = True

    def read(self, now: float, deadline: float) -> bool:
        """As `refresh`, until this time of the monotonic clock."""
        version, was_partly_read = self.version, bool(self.poller.partly_read_s)
        # Once rows have been pooled, a file's first step is no longer known.
        may_renumber = not any(attempt.is_pooled for attempt in self.own_attempts)
        for log, size in self.poller.poll(now, deadline, may_renumber):
            self._has_changed = True
            self._has_printed |= log.spec.role == "output"
            self._unindexed_bytes += size
            if self._unindexed_bytes > self._ceiling // 8:
                self._index()
        self._has_changed |= was_partly_read != bool(self.poller.partly_read_s)
        if self._has_changed and not self.poller.is_mid_round:
            self._index()
        return self.version != version

    def _drop_index(self) -> None:
        self.own_attempts: list[Attempt] = []
        self.facts = Facts()
        self.hosts: dict[int, str | None] = {}
        self.gpus: list[GpuTrack] = []
        # Each process's GPU, and each rank's in the last attempt in which it is known.
        self.gpu_of_process: dict[RankProcess, GpuTrack] = {}
        self.gpu_of: dict[int, GpuTrack] = {}
        self.clocks = HostClocks()
        self.log_of: dict[RankProcess, LogFile] = {}
        self._rank_log_of: dict[str, ParsedLog] = {}
        # The kinds of detail that were dropped to save memory.
        self.dropped: set[str] = set()
        self._tables: list[Table] = []
        self.logs_with_readings: list[ParsedLog] = []
        self.printed: list[Table] = []
        self._seen: dict[RunFile, tuple[ParsedLog, int]] = {}

    def _index(self) -> None:
        has_printed, self._has_printed, self._has_changed = self._has_printed, False, False
        self.indexed_bytes += self._unindexed_bytes
        self.version, self._unindexed_bytes = self.version + 1, 0
        seen = {log.spec: (log.parsed, log.parsed.layout) for log in self.logs}
        indexed = ((spec, parsed) for spec, (parsed, layout) in self._seen.items() if layout)
        if any(spec not in seen or seen[spec][0] is not parsed for spec, parsed in indexed):
            if self.dropped:
                # One file's readings cannot be taken out of the ranks' merged ones, so all are read again.
                old = {parsed for parsed, _ in self._seen.values()}
                self.poller.read_again([log for log in self.logs if log.parsed in old])
                seen = {log.spec: (log.parsed, log.parsed.layout) for log in self.logs}
            self._drop_index()
        rebuilt, self._seen, self._is_stale = self._is_stale or seen != self._seen, seen, False
        if rebuilt:
            self._rebuild_index()
        if any([self.clocks.align(attempt) for attempt in self.own_attempts]) or rebuilt:  # noqa: C419
            self._set_clocks()
        for attempt in self.own_attempts:
            self.clocks.follow(
                attempt, lambda proc, *shift: self.log_of[proc].parsed.shift_after(proc, *shift)
            )
        changes = [log.parsed.changed_from for log in self.logs]
        for attempt in self.own_attempts:
            if steps := [each.pop(attempt.number) for each in changes if attempt.number in each]:
                attempt.changed_from(min(steps))
        if rebuilt or has_printed or self.printed:
            self._add_printed()
        keep_under(self._ceiling, [self.held])

    def _rebuild_index(self) -> None:
        parsed_logs = self.parsed_logs
        outputs = [log.parsed for log in self.logs if log.spec.role == "output"]
        # Where the harness saw no step, the script's own lines are all that there is.
        tables = (table for parsed in parsed_logs for table in parsed.tables.values())
        if not any(table.data[STEP, -1:].any() for table in tables) and self._has_only_printed_steps(outputs):
            parsed_logs += outputs
        self.logs_with_readings = [parsed for parsed in parsed_logs if parsed.tables]
        self._tables = [table for parsed in parsed_logs for table in parsed.tables.values()]
        procs = [proc for parsed in parsed_logs for proc in parsed.procs]
        self.log_of = {proc: log for log in self.logs for proc in log.parsed.procs}
        self._rank_log_of = {proc.host: self.log_of[proc].parsed for proc in procs if proc.is_last}
        purges = {log.spec.attempt: step for log in self.logs if (step := log.spec.purge_step) is not None}
        self.own_attempts = indexing.attempts_in(parsed_logs, purges, self.own_attempts)
        self._index_tables()
        self.gpus = [track for parsed in parsed_logs for track in parsed.gpus.values()]
        self.gpu_of_process = match_gpus(self.gpus, sorted(procs, key=lambda proc: proc.attempt))
        self.gpu_of = {proc.rank: track for proc, track in self.gpu_of_process.items()}
        self.hosts, self.facts = indexing.hosts_in(parsed_logs), indexing.facts_in(parsed_logs)

    def _has_only_printed_steps(self, outputs: list[ParsedLog]) -> bool:
        """A script prints before the log's first write, so wait for its end or for many lines."""
        procs = [parsed.procs[-1] for parsed in self.parsed_logs if parsed.procs]
        return any(proc.end for proc in procs) or any(len(t) > 20 for o in outputs for t in o.tables.values())

    def _index_tables(self) -> None:
        for attempt in self.own_attempts:
            attempt.index(self._tables, self.printed)

    def _set_clocks(self) -> None:
        for attempt in self.own_attempts:
            for rank, proc in attempt.procs.items():
                proc.clock_offset = self.clocks.offset(proc.host)
                for table in attempt.tables.get(rank, []):
                    if table.clock_offset != proc.clock_offset:
                        table.clock_offset = proc.clock_offset
                        attempt.changed_from(-math.inf)
        for track in self.gpus:
            track.clock_offset = self.clocks.offset(track.gpu.host)

    def _add_printed(self) -> None:
        outputs = [log for log in self.logs if log.spec.role == "output" and log.parsed.has_content]
        if not outputs or any(output.parsed in self.logs_with_readings for output in outputs):
            return
        before = self.printed
        self.printed, total = printed_metrics.of_outputs(outputs, self.own_attempts, self.parsed_logs)
        if total:
            self.facts = msgspec.structs.replace(self.facts, total_steps=total)
        if before or self.printed:
            self._index_tables()

    def _note_arrival(self, now: float) -> None:
        if self.mode == "follow" and self.caught_up and self.attempts and not self.attempts[-1].procs:
            progress = self.attempts[-1].progress
            if len(progress) and (not self.arrivals or progress.step[-1] != self.arrivals[-1][1]):
                self.arrivals.append((min(self.last_write, now), float(progress.step[-1])))


def _only_gpus(parsed: ParsedLog) -> bool:
    return bool(parsed.gpus) and not parsed.procs and not parsed.launches


def _worth_reading(files: tuple[RunFile, ...]) -> list[RunFile]:
    """Scripts print their figures on the first rank, or on the last under pipeline parallelism."""
    ranks = [file.rank or 0 for file in files if file.role == "output"]
    printing = {min(ranks), max(ranks)} if ranks else set()
    return [file for file in files if file.role != "output" or (file.rank or 0) in printing]
