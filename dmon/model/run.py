"""One job: reads its files as they grow, and keeps them indexed by attempt and rank."""

import math
import time
from collections import defaultdict, deque

import msgspec

from dmon.discovery.files import RunFile, RunFiles
from dmon.model import printed
from dmon.model.attempt import Attempt
from dmon.model.ceiling import MEMORY_CEILING_BYTES, keep_under
from dmon.model.clocks import Clocks
from dmon.reading.gpu_track import GpuTrack, match_gpus
from dmon.reading.history import History, stated
from dmon.reading.life import Life
from dmon.reading.source import Mode, Source
from dmon.reading.table import ANY_READING, Table
from parsers.choose import ReadOptions
from parsers.events import Exit, Facts

# Polling a file takes about 25 µs, so with this wait for each, quiet files cost under 0.5% of a core.
QUIET_POLL_S_PER_FILE = 0.006


class Run:
    def __init__(
        self, files: RunFiles, options: ReadOptions, mode: Mode, ceiling: int = MEMORY_CEILING_BYTES
    ) -> None:
        self.options, self._mode, self._ceiling = options, mode, ceiling
        self._sources: dict[RunFile, Source] = {}
        # Counts the times that earlier readings changed or went, after which nothing derived from them holds.
        self.generation = 0
        # Counts every change.
        self.version = 0
        # The latest step at moments of this host's clock, which gives the pace of a log without times.
        self.arrivals: deque[tuple[float, float]] = deque(maxlen=100)
        self._files_changed = False
        self._forget()
        self.set_files(files)

    @property
    def sources(self) -> list[Source]:
        return list(self._sources.values())

    @property
    def histories(self) -> list[History]:
        return [source.history for source in self._sources.values() if source.spec.role == "log"]

    @property
    def exists(self) -> bool:
        sources = self._sources.values()
        # A job that died before it printed anything of its own is a run too.
        return any(source.history.says_anything for source in sources) or any(
            clue.role not in ("hint", "fresh")
            for s in sources
            if s.spec.role == "log"
            for clue in s.epilogue.clues
        )

    @property
    def caught_up(self) -> bool:
        return all(source.caught_up for source in self._sources.values())

    @property
    def share_read(self) -> float:
        """Files that have not been opened yet count as being of the others' mean size."""
        opened = [source.file for source in self._sources.values() if source.caught_up or source.file.size]
        size = sum(file.size for file in opened) * len(self._sources) / max(len(opened), 1)
        return min(sum(file.offset for file in opened) / max(size, 1), 1.0)

    @property
    def heard(self) -> float:
        """When the job last wrote, on this host's clock.

        A GPU recorder that outlives the job does not count.
        """
        sources = self._sources.values()
        own = [s.heard for s in sources if s.spec.role != "evidence" and not _only_gpus(s.history)]
        return max(own or [source.heard for source in sources], default=-math.inf)

    @property
    def last_time(self) -> float:
        """The time of the newest record, on the run's clock."""
        histories = [history for history in self.histories if not _only_gpus(history)] or self.histories
        return max((each.last_time + self.clock_offset(each) for each in histories), default=-math.inf)

    def clock_offset(self, history: History) -> float:
        if history.lives:
            return history.lives[-1].clock_offset
        return self.clocks.offset(history.launches[-1].host) if history.launches else 0.0

    def gpu_of(self, rank: int) -> GpuTrack | None:
        return self._gpu_of.get(rank)

    def set_files(self, files: RunFiles) -> None:
        self.files = files
        wanted = _worth_reading(files.files)
        if wanted != list(self._sources):
            self._sources = {spec: self._sources.get(spec) or self._open(spec) for spec in wanted}
            self._files_changed = True

    def refresh(self, now: float, budget_s: float = math.inf) -> bool:
        """Read what is new, for about this long at most. Returns whether anything changed."""
        deadline = time.monotonic() + budget_s
        changed = printed_changed = False
        unweighed, longest_wait_s = 0, len(self._sources) * QUIET_POLL_S_PER_FILE
        for source in self._sources.values():
            while source.next_poll <= now and time.monotonic() < deadline:
                offset = source.file.offset
                if source.poll(now, longest_wait_s):
                    changed = True
                    printed_changed |= source.spec.role == "output"
                unweighed += max(source.file.offset - offset, 0)
                if unweighed > self._ceiling // 4:
                    unweighed = 0
                    self._index(printed_changed=False)
        if changed or self._files_changed:
            self._index(printed_changed)
            self._note_arrival(now)
            return True
        return False

    def _open(self, spec: RunFile) -> Source:
        return Source(spec, self.options, self._mode)

    def _forget(self) -> None:
        self.generation += 1
        self.attempts: list[Attempt] = []
        self.facts = Facts()
        self.hosts: dict[int, str | None] = {}
        self.gpus: list[GpuTrack] = []
        self._gpu_of: dict[int, GpuTrack] = {}
        self.clocks = Clocks()
        self.reduced = False
        self._tables: list[Table] = []
        self.histories_with_readings: list[History] = []
        self.printed: list[Table] = []
        self._seen: dict[RunFile, tuple[History, int]] = {}

    def _index(self, printed_changed: bool) -> None:
        self.version, self._files_changed = self.version + 1, False
        seen = {spec: (source.history, source.history.layout) for spec, source in self._sources.items()}
        if any(spec not in seen or seen[spec][0] is not old for spec, (old, _) in self._seen.items()):
            if self.reduced:
                # One file's share cannot be taken out of what was pooled for good.
                self._sources = {spec: self._open(spec) for spec in self._sources}
                seen = {spec: (source.history, 0) for spec, source in self._sources.items()}
            self._forget()
        relaid, self._seen = seen != self._seen, seen
        if relaid:
            self._lay_out()
        if any([self.clocks.align(attempt) for attempt in self.attempts]) or relaid:  # noqa: C419
            self._set_clocks()
        changed_from: dict[int, float] = {}
        for source in self._sources.values():
            for number, step in source.history.changed_from.items():
                changed_from[number] = min(step, changed_from.get(number, step))
            source.history.changed_from.clear()
        for attempt in self.attempts:
            if attempt.number in changed_from:
                attempt.changed_from(changed_from[attempt.number])
        if relaid or printed_changed or self.printed:
            self._add_printed()
        self.reduced |= keep_under(self._ceiling, self.attempts, self.gpus)

    def _lay_out(self) -> None:
        histories = self.histories
        outputs = [source.history for source in self._sources.values() if source.spec.role == "output"]
        # Where the harness saw no step, the script's own lines are all that there is.
        if not any(history.tables for history in histories) and self._printed_alone(outputs):
            histories += outputs
        self.histories_with_readings = [history for history in histories if history.tables]
        self._tables = [table for history in histories for table in history.tables.values()]
        lives = [life for history in histories for life in history.lives]
        numbers = {table.attempt for table in self._tables} | {life.attempt for life in lives}
        numbers |= {number for history in histories for number in history.resumed_at}
        known = {attempt.number: attempt for attempt in self.attempts}
        attempts = {number: known.get(number) or Attempt(number) for number in sorted(numbers or {0})}
        self.attempts = list(attempts.values())
        self._index_tables()
        for life in lives:
            attempts[life.attempt].lives[life.rank] = life
        for history in histories:
            for record in history.exits:
                self._attempt_of(record).exits[record.rank] = (record, history.path)
        self.gpus = [track for history in histories for track in history.gpus.values()]
        self._gpu_of = match_gpus(self.gpus, lives)
        self.hosts = {}
        facts = {}
        for history in reversed(histories):
            facts.update(stated(history.facts))
            self.hosts.update({rank: host or self.hosts.get(rank) for rank, host in history.hosts.items()})
        for history in reversed(histories):
            if history.tables and history.facts.format:
                facts.update(format=history.facts.format, step_unit=history.facts.step_unit)
        self.facts = Facts(**{**facts, **({"format": "harness"} if lives else {})})

    def _printed_alone(self, outputs: list[History]) -> bool:
        """A script prints before the log's first write, so its lines stand alone only once it has ended."""
        lives = [history.lives[-1] for history in self.histories if history.lives]
        return any(life.end for life in lives) or any(len(t) > 20 for o in outputs for t in o.tables.values())

    def _index_tables(self) -> None:
        for attempt in self.attempts:
            own, adopted = (
                [t for t in ts if t.attempt == attempt.number] for ts in (self._tables, self.printed)
            )
            attempt.index(own, adopted)

    def _attempt_of(self, record: Exit) -> Attempt:
        """A launcher and its ranks share a clock, so an exit without an attempt ends the last start
        before it.
        """
        if record.attempt is not None:
            return next((each for each in self.attempts if each.number >= record.attempt), Attempt(-1))
        begun = [
            attempt
            for attempt in self.attempts
            if record.rank in attempt.lives and attempt.lives[record.rank].start.time <= record.time
        ]
        return begun[-1] if begun else self.attempts[0]

    def _set_clocks(self) -> None:
        for attempt in self.attempts:
            for rank, life in attempt.lives.items():
                life.clock_offset = self.clocks.offset(life.host)
                for table in attempt.tables.get(rank, []):
                    if table.clock_offset != life.clock_offset:
                        table.clock_offset = life.clock_offset
                        attempt.changed_from(-math.inf)
        for track in self.gpus:
            track.clock_offset = self.clocks.offset(track.host)

    def _add_printed(self) -> None:
        outputs = [s for s in self._sources.values() if s.spec.role == "output" and s.history.says_anything]
        progress = (
            {attempt.number: attempt.curve(ANY_READING) for attempt in self.attempts} if outputs else {}
        )
        spans = {number: (float(c.step[0]), float(c.step[-1])) for number, c in progress.items() if len(c)}
        if not spans or any(output.history in self.histories_with_readings for output in outputs):
            return
        logged = {name for history in self.histories for name in history.metric_names}
        lives: defaultdict[int | None, list[Life]] = defaultdict(list)
        for attempt in self.attempts:
            for rank in {output.spec.rank or 0 for output in outputs} & attempt.lives.keys():
                lives[rank].append(attempt.lives[rank])
        before, self.printed = self.printed, []
        for output in (output for output in outputs if lives[output.spec.rank]):
            tables = list(printed.printed_tables(output, lives[output.spec.rank], spans, logged))
            self.printed += tables
            logged |= {name for table in tables for name in table.names}
            total = output.history.facts.total_steps
            if total and printed.counts_steps(output, max(last for _, last in spans.values())):
                self.facts = msgspec.structs.replace(self.facts, total_steps=total)
        if before or self.printed:
            self._index_tables()

    def _note_arrival(self, now: float) -> None:
        if self._mode == "follow" and self.caught_up and self.attempts and not self.attempts[-1].lives:
            progress = self.attempts[-1].curve(ANY_READING)
            if len(progress) and (not self.arrivals or progress.step[-1] != self.arrivals[-1][1]):
                self.arrivals.append((min(self.heard, now), float(progress.step[-1])))


def _only_gpus(history: History) -> bool:
    return bool(history.gpus) and not history.lives and not history.launches


def _worth_reading(files: tuple[RunFile, ...]) -> list[RunFile]:
    """Scripts print their figures on the first rank, or on the last under pipeline parallelism."""
    ranks = [file.rank or 0 for file in files if file.role == "output"]
    printing = {min(ranks), max(ranks)} if ranks else set()
    return [file for file in files if file.role != "output" or (file.rank or 0) in printing]
