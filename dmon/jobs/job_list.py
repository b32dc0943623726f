"""Keeps a summary of each job up to date, reading the logs a slice of time at a time."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from dmon.jobs.reader import JobReader
from dmon.jobs.sources import Source
from dmon.jobs.values import JobLogs, JobReading, Listed

Summary = TypeVar("Summary")

# The screen gets the rows after each slice of reading, and one log takes no more than a part of it.
SLICE_S, LOG_SLICE_S = 0.25, 0.1
# Long logs wait for each other, so that only this many are in memory before they have been summed up.
MOST_LOADING = 2
# The logs of running jobs stay open up to this many bytes in all. The others are read again from their start.
OPEN_BYTES = 128 << 20
# They are read so seldom that it comes to this many bytes a second, which takes about a tenth of a core.
REREAD_BYTES_PER_S = 1 << 20
# A round over the jobs begins after this long, or after this many times what the last one took.
ROUND_S, ROUND_COSTS = 2.0, 10
# The same for looking at the folders again, which an answer of Slurm's also brings about.
RELIST_S, RELIST_COSTS = 2.0, 100
IDLE_S = 0.1


@dataclass(frozen=True)
class ListUpdate(Generic[Summary]):
    """The list at one moment."""

    title: str = "jobs"
    # None until there is something to list.
    rows: tuple[Summary, ...] | None = None
    unread: int = 0
    notices: tuple[str, ...] = ()


class JobList(Generic[Summary]):
    """Of each job it keeps only what `summarize` returns, so ended jobs take next to no memory."""

    def __init__(self, source: Source, summarize: Callable[[JobReading], Summary]) -> None:
        self.source, self._summarize = source, summarize
        self._listed: dict[str, Listed] = {}
        self._rows: dict[str, Summary] = {}
        self._readers: dict[str, JobReader] = {}
        self._unread: set[str] = set()
        # The rows that this round has still to read, and those whose files have still to be looked for.
        self._due: dict[str, None] = {}
        self._unmatched: set[str] = set()
        self._loading: set[str] = set()
        self._held: dict[str, int] = {}
        # For each running job whose log was closed: its size, and when it was read.
        self._closed: dict[str, tuple[int, float]] = {}
        self._version: object = None
        self._next_round = self._next_listing = -math.inf
        self._round_cost = self._listing_cost = 0.0
        self._stopped = False
        # Cleared while a run's own screen is shown, which the list must not slow down.
        self.is_wanted = threading.Event()
        self.is_wanted.set()
        # When the slice that is under way began.
        self.reading_since = math.inf

    def read_all(self) -> ListUpdate[Summary]:
        """Waits for Slurm, and reads every log once."""
        self.source.version(wait=True)
        progress = self.source.query.progress
        with progress.looking_in(self.source.title):
            self._relist()
            count = len(self._due)
            progress.show(lambda: f"Reading {self.source.title}: {count - len(self._unread):,} of {count:,}")
            for key in self._due:
                self._read(key, math.inf)
                self._readers[key].close()
        return self._update()

    def start(self, post: Callable[[ListUpdate[Summary] | Exception], object]) -> None:
        """A daemon, since a read from a dead file server can block for ever."""
        threading.Thread(target=self._loop, args=(post,), name="jobs", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def tick(self) -> ListUpdate[Summary] | None:
        """One slice of work. None if there was none to do."""
        began, version = time.monotonic(), self.source.version(wait=False)
        if version is None:
            return None
        if version != self._version or (not self._due and began >= self._next_listing):
            self._version = version
            self._relist()
            self._listing_cost = time.monotonic() - began
            return self._update()
        if not self._due:
            if began < self._next_round:
                return None
            self._due = dict.fromkeys(key for key, reader in self._readers.items() if not reader.is_over)
        for key in list(self._due):
            if time.monotonic() >= began + SLICE_S:
                break
            if key in self._loading or len(self._loading) < MOST_LOADING:
                del self._due[key]
                if not self._read(key, LOG_SLICE_S):
                    self._due[key] = None
        self._round_cost += time.monotonic() - began
        if not self._due:
            self._next_round = time.monotonic() + max(ROUND_S, self._round_cost * ROUND_COSTS)
            if self._next_listing == math.inf:
                self._next_listing = time.monotonic() + max(RELIST_S, self._listing_cost * RELIST_COSTS)
            self._round_cost = 0.0
        return self._update()

    def _loop(self, post: Callable[[ListUpdate[Summary] | Exception], object]) -> None:
        try:
            while self.is_wanted.wait() and not self._stopped:
                self.reading_since = time.monotonic()
                update, self.reading_since = self.tick(), math.inf
                if update:
                    post(update)
                # Even between slices, so that the screen gets its turn.
                time.sleep(IDLE_S / 5 if self._due else IDLE_S)
        except Exception as error:
            post(error)

    def _relist(self) -> None:
        self._listed = listed = {row.key: row for row in self.source.rows()}
        for key in self._rows.keys() - listed.keys():
            for kept in (self._rows, self._readers, self._held, self._closed):
                kept.pop(key, None)
        self._unread = {key for key in listed if key in self._unread or key not in self._rows}
        self._loading &= listed.keys()
        for key in self._unread:
            logs = JobLogs(replace(self.source.query, job=listed[key].job_id))
            self._rows[key] = self._summarize(JobReading(listed[key], logs))
        self._due = dict.fromkeys(
            sorted(listed, key=lambda key: (key not in self._unread, _reading_order(listed[key])))
        )
        self._unmatched, self._next_listing = set(listed), math.inf

    def _read(self, key: str, budget_s: float) -> bool:
        """Returns whether the row is up to date."""
        if key in self._unmatched and not self._files_or_state_changed(key):
            return True
        reader = self._readers[key]
        if key in self._closed:
            rest_s = sum(size for size, _ in self._closed.values()) / REREAD_BYTES_PER_S
            if key not in self._loading and time.monotonic() < self._closed[key][1] + rest_s:
                return True
        if (reading := reader.read(budget_s)) is None:
            self._loading.add(key)
            return False
        self._loading.discard(key)
        self._unread.discard(key)
        self._rows[key], self._held[key] = self._summarize(reading), reader.bytes_held
        self._closed.pop(key, None)
        if reader.is_over or sum(self._held.values()) > OPEN_BYTES:
            reader.close()
            size = self._held.pop(key)
            self._closed |= {} if reader.is_over else {key: (size, time.monotonic())}
        return True

    def _files_or_state_changed(self, key: str) -> bool:
        """Looks for the row's files again. A job that has ended is read again only if something changed."""
        began, listed = time.monotonic(), self._listed[key]
        logs = self.source.logs_of(listed)
        self._unmatched.remove(key)
        self._listing_cost += (cost := time.monotonic() - began)
        self._round_cost -= cost
        if (reader := self._readers.get(key)) is None:
            self._readers[key] = JobReader(listed, logs)
            return True
        is_same = logs == reader.logs and _slurm_state(listed) == _slurm_state(reader.listed)
        if listed.job and not listed.job.active and not is_same:
            reader.close()
            self._closed.pop(key, None)
        reader.listed, reader.logs = listed, logs
        return not (is_same and reader.is_over) or key in self._loading

    def _update(self) -> ListUpdate[Summary]:
        rows = tuple(self._rows.values())
        return ListUpdate(self.source.title, rows, len(self._unread), tuple(self.source.notices))


def _slurm_state(row: Listed) -> object:
    return row.job and (row.job.state, row.job.ended, row.job.failed_step, row.job.cancelled_by)


def _reading_order(row: Listed) -> tuple[bool, float]:
    """The rows that are likely to stand at the top of the list are read first."""
    job = row.job
    return (False, 0) if job is None else (job.state in ("COMPLETED", "CANCELLED"), -(job.ended or math.inf))
