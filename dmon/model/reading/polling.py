"""Decides which of a run's files are read when, so that a large job does not overload the file server."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice, pairwise

from dmon.discovery.naming import unrotated
from dmon.model.reading.log_file import LogFile
from dmon.model.reading.sampled_logs import SampledLogs

# A run opens this many files a second while its job writes, and this many once it has long been quiet.
OPENS_PER_S, QUIET_OPENS_PER_S = 750, 10
# A run with more files than this cannot read them all at each update of the screen. It is read in rounds.
MAX_FILES_AT_ONCE = 500
# A quiet job's next round comes after this share of its silence.
SILENCE_SHARE = 0.5
# Polling a file takes about 25 µs, so with this wait for each, quiet files cost under 0.5% of a core.
QUIET_POLL_S_PER_FILE = 0.006
# Long files take turns at this many bytes, so that the ranks' histories load side by side.
TURN_BYTES = 1 << 20
# Where an open takes longer than this, several threads open a batch of files at once.
SLOW_OPEN_S, THREADS = 0.001, 32
BATCH_FILES, BATCH_BYTES = 512, 16 << 20
# The ranks' records of one step reach their files within this time.
WRITE_LAG_S = 2.0


class Poller:
    """Reads the files in turn, and goes on where the last call's time ran out.

    A run of few files is read whole at each call. A larger one is read in rounds of all its files, some
    seconds apart. Between them only `sampled` is looked at, and trouble there brings the next round forward.
    """

    def __init__(self, follows: bool) -> None:
        self._follows = follows
        self.logs: list[LogFile] = []
        # For each file of a rotated log, the one before it.
        self.previous: dict[LogFile, LogFile] = {}
        self.sampled = SampledLogs()
        # The run's records of this many last seconds may have been read from only some of its files.
        self.partly_read_s = 0.0
        self._queue: deque[LogFile] = deque()
        self._open_s: deque[float] = deque(maxlen=9)
        self._began = self._quiet_until = self._rounds_paid_until = -math.inf
        self._is_urgent = False
        self._starts_and_ends = 0

    @property
    def has_rounds(self) -> bool:
        return self._follows and len(self.logs) > MAX_FILES_AT_ONCE

    @property
    def is_mid_round(self) -> bool:
        return self.has_rounds and bool(self._queue)

    def set_logs(self, logs: list[LogFile]) -> None:
        self.logs, self._queue, self._began = logs, deque(), -math.inf
        self.sampled, self.partly_read_s, self._quiet_until = SampledLogs(), 0.0, -math.inf
        self.previous = {
            later: earlier
            for earlier, later in pairwise(logs)
            if later.spec.role == "log" and unrotated(earlier.spec.path) == unrotated(later.spec.path)
        }

    def read_again(self, logs: list[LogFile]) -> None:
        for log in logs:
            log.read_again()
        self._queue = deque(self.logs)

    def read_until(self, attempt: int) -> float:
        """The step of an attempt beyond which a file that is still being read may hold more."""
        steps = [math.inf]
        for log in (log for log in self.logs if log.spec.role == "log" and not log.caught_up):
            if not log.bytes_taken and log not in self.previous:
                steps.append(-math.inf)
            elif log.parsed.tables and log.parsed.attempt == attempt:
                steps.append(log.parsed.last_step)
            elif log.parsed.procs and log.parsed.attempt <= attempt:
                steps.append(-math.inf)
        return min(steps)

    def poll(self, now: float, deadline: float, may_renumber: bool) -> Iterator[tuple[LogFile, int]]:
        """Each file that has changed, with the bytes read from it, until this time of the monotonic clock.

        With `may_renumber`, a rotated log's file is read again if it proves to be of another attempt.
        """
        self._fill_queue(now)
        if not self._queue:
            return
        # A long read takes time, and each file is judged by the moment at which it is read.
        clock_offset, longest_wait_s = now - time.monotonic(), len(self.logs) * QUIET_POLL_S_PER_FILE
        while self._queue and time.monotonic() < deadline:
            self._fetch_ahead(now)
            log = self._queue.popleft()
            previous, turn_end = self.previous.get(log), log.bytes_taken + TURN_BYTES
            if previous and not previous.caught_up:
                self._queue.append(log)
                continue
            if previous and may_renumber and log.follow_on_from(previous):
                yield log, 0
            if not log.is_due(now):
                continue
            while (moment := time.monotonic()) < deadline and log.bytes_taken < turn_end:
                offset = log.bytes_taken
                changed = log.poll(moment + clock_offset, longest_wait_s)
                self._open_s.append(log.reader.open_s)
                if (previous and may_renumber and log.follow_on_from(previous)) or changed:
                    yield log, max(log.bytes_taken - offset, 0)
                if log.caught_up:
                    break
            else:
                self._queue.append(log)
        if self.has_rounds and not self._queue:
            self._end_round(time.monotonic() + clock_offset)

    def _fill_queue(self, now: float) -> None:
        if not self.has_rounds:
            queued = set(self._queue)
            self._queue += [log for log in self.logs if log not in queued]
            return
        self.sampled.look(now)
        if self._queue:
            return
        round_s = len(self.logs) / OPENS_PER_S
        is_urgent = (
            self._is_urgent or self.sampled.shows_trouble
        ) and self._rounds_paid_until <= now + round_s
        is_due = now >= self._began + round_s and (self.sampled.has_grown or now >= self._quiet_until)
        if is_urgent or is_due:
            # A few urgent rounds may come at once, but in the long run they only double the rate.
            self._rounds_paid_until = max(self._rounds_paid_until, now) + round_s / 2
            self._began, self._queue = now, deque(self.logs)
            for log in self.logs:
                # Quiet files are skipped, but not those that may hold their part of a new step.
                if is_urgent or (self.sampled.has_grown and log.parsed.tables):
                    log.next_poll = -math.inf

    def _end_round(self, now: float) -> None:
        last_write = max(log.last_write for log in self.logs)
        is_writing = last_write >= self._began - WRITE_LAG_S
        self.partly_read_s = now - self._began + WRITE_LAG_S if is_writing else 0.0
        self._quiet_until = now + min((now - last_write) * SILENCE_SHARE, len(self.logs) / QUIET_OPENS_PER_S)
        # Ranks start and end together, so those that were read first may have done so since.
        before, self._starts_and_ends = (
            self._starts_and_ends,
            sum([log.parsed.starts_and_ends for log in self.logs]),
        )
        self._is_urgent = is_writing and self._starts_and_ends != before
        self.sampled.begin_again(self.logs, now)

    def _fetch_ahead(self, now: float) -> None:
        """On a slow file server, read the next files at once. Elsewhere threads would only add their cost."""
        is_slow = len(self._open_s) > 2 and sorted(self._open_s)[len(self._open_s) // 2] > SLOW_OPEN_S
        if not is_slow or self._queue[0].is_fetched or not self._queue[0].is_due(now):
            return
        due = (log for log in self._queue if log.is_due(now) and not log.is_fetched)
        batch, sizes = deque(islice(due, BATCH_FILES)), list[int]()

        def fetch() -> None:
            with contextlib.suppress(IndexError):
                while sum(sizes) < BATCH_BYTES:
                    (log := batch.popleft()).fetch()
                    sizes.append(log.reader.offset - log.bytes_taken)

        # Daemons, unlike those of an executor: a read that blocks for ever must not keep dmon alive.
        count = min(THREADS, len(batch))
        threads = [threading.Thread(target=fetch, name="fetch", daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
