"""Puts the hosts of a run on one clock, from the fact that all ranks end a step together."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from dmon.model.attempt import Attempt
from dmon.model.curve import finite_median
from dmon.model.reading.rank_process import BEAT_STEP, BEAT_TIME, COLLECTIVES, NEXT_S, RankProcess, late_s
from dmon.model.reading.table import Table
from parsers import names
from parsers.events import STEP, TIME, Floats

# Ranks can really end a step this many seconds apart, and so little skew changes no verdict.
MIN_SKEW_S = 2.0
# Once a host is aligned, it is corrected again only when it is this far off.
MIN_DRIFT_S = 4.0
# The median over this many steps ignores a slow first one, and a save on one rank.
STEPS_COMPARED = 9
# The last records of two hosts that both write are no further apart than this.
LEVEL_S = 10.0

# The harness writes a heartbeat this often.
BEAT_S = 2.0

# Adds seconds to all of a process's times after one of them, on its own clock.
ShiftAfter = Callable[[RankProcess, float, float], None]


class HostClocks:
    """The offset of each host's clock from the run's clock, which is that of the first rank's host."""

    def __init__(self) -> None:
        self._offsets: dict[str, float] = {}
        self._settled: set[str] = set()
        # For each attempt and host, the step from which its clock has yet to be compared.
        self._compared_to: dict[tuple[int, str], float] = {}

    def offset(self, host: str | None) -> float:
        """Seconds to add to a host's times."""
        return self._offsets.get(host or "", 0.0)

    def align(self, attempt: Attempt) -> bool:
        """Learn from an attempt's first steps. Returns whether any host's offset changed."""
        is_settled = all(proc.host in self._settled for proc in attempt.procs.values())
        if is_settled or not (tables := _tables_by_host(attempt)):
            return False
        reference = next((host for host in tables if host in self._settled), next(iter(tables)))
        self._settled.add(reference)
        changed = False
        for host in tables.keys() - self._settled:
            gaps = _gaps(tables[reference], tables[host], -math.inf)[1][:STEPS_COMPARED]
            if (gap := finite_median(gaps.tolist())) is None:
                continue
            skew = gap + self.offset(reference)
            offset = skew if abs(skew) >= MIN_SKEW_S else 0.0
            changed |= offset != self.offset(host)
            self._offsets[host] = offset
            if len(gaps) == STEPS_COMPARED:
                self._settled.add(host)
        return changed

    def follow(self, attempt: Attempt, shift_after: ShiftAfter) -> None:
        """Correct the clocks that have drifted or jumped since they were aligned."""
        procs: defaultdict[str, list[RankProcess]] = defaultdict(list)
        for _, proc in sorted(attempt.procs.items()):
            procs[proc.host].append(proc)
        if len(procs) < 2 or len(tables := _tables_by_host(attempt)) < 2:
            return

        def shift_host(host: str, time: float, seconds: float) -> None:
            for proc in procs[host]:
                shift_after(proc, time, seconds)

        reference, *others = tables
        for host in others:
            if _waits_for_others(procs[host][0], tables[host], tables[reference]):
                for time, seconds in self._drifts(attempt, host, reference, tables):
                    shift_host(host, time, seconds)
        for host, time, seconds in _jumps_ahead({host: its[0] for host, its in procs.items()}):
            shift_host(host, time, -seconds)

    def _drifts(
        self, attempt: Attempt, host: str, reference: str, tables: dict[str, Table]
    ) -> Iterator[tuple[float, float]]:
        """Each time on the host's clock after which it is off, and by how much, as the last was corrected."""
        table, first = tables[host], self._compared_to.get((attempt.number, host), -math.inf)
        if len(table) - table.first_row_from(first) < 2 * STEPS_COMPARED:
            return
        rows, gaps = _gaps(tables[reference], table, first)
        gaps += self.offset(reference) - self.offset(host)
        whole = len(gaps) // STEPS_COMPARED * STEPS_COMPARED
        if not whole:
            return
        # The last block is compared again, since a jump late in it shows only in the median of the next.
        self._compared_to[attempt.number, host] = float(table.data[STEP, rows[whole - STEPS_COMPARED]])
        levels = np.sort(gaps[:whole].reshape(-1, STEPS_COMPARED))[:, STEPS_COMPARED // 2]
        corrected = 0.0
        for block, level in enumerate(levels.tolist()):
            if abs(off := level - corrected) >= MIN_DRIFT_S:
                begin = max(block - 1, 0) * STEPS_COMPARED
                is_off = np.abs(gaps[begin : begin + 2 * STEPS_COMPARED] - level) < abs(off) / 2
                row = rows[begin + int(is_off.argmax())]
                yield float(table.data[TIME, row - 1]) if row else -math.inf, off
                corrected = level


def _tables_by_host(attempt: Attempt) -> dict[str, Table]:
    """The steps of each host's first rank."""
    tables: dict[str, Table] = {}
    for rank in sorted(attempt.procs.keys() & attempt.tables.keys()):
        if (host := attempt.procs[rank].host) not in tables:
            tables[host] = max(attempt.tables[rank], key=len)
    return tables


def _gaps(reference: Table, table: Table, from_step: float) -> tuple[NDArray[np.intp], Floats]:
    """The table's rows whose steps the reference has too, and how much later the reference ended each."""
    first = table.first_row_from(from_step)
    known, own = reference.data[:, reference.first_row_from(from_step) :], table.data[:, first:]
    _, there, here = np.intersect1d(known[STEP], own[STEP], assume_unique=True, return_indices=True)
    return here + first, known[TIME, there] - own[TIME, here]


def _waits_for_others(proc: RankProcess, table: Table, reference: Table) -> bool:
    """Ranks that train apart really end a step at different times, which says nothing of their clocks."""
    counts_collectives = bool((proc.beats.data[COLLECTIVES, -1:] > 0).any())
    is_level = table.data[STEP, -1:].tolist() == reference.data[STEP, -1:].tolist()
    return counts_collectives or names.WAIT_S in table.names or is_level


def _jumps_ahead(procs: dict[str, RankProcess]) -> Iterator[tuple[str, float, float]]:
    """Hosts whose heartbeats skip a time, and end that much ahead of those that skip none.

    This finds a jump that no steps follow, which would make all other hosts look silent.
    """
    times = {host: proc.beats.data[BEAT_TIME] for host, proc in procs.items() if len(proc.beats)}
    newest = {host: float(its[-1]) + procs[host].clock_offset for host, its in times.items()}
    if not newest or max(newest.values()) - min(newest.values()) <= LEVEL_S:
        return
    skips = {}
    for host in times:
        # The jump may lie any time back, but not before the last steps, which have been compared.
        steps = procs[host].beats.data[BEAT_STEP]
        recent = procs[host].beats.data[
            :, max(int(steps.searchsorted(steps[-1] - 2 * STEPS_COMPARED)) - 1, 0) :
        ]
        pauses = zip(recent[BEAT_TIME].tolist(), late_s(recent).tolist(), strict=False)
        skips[host] = [(time, seconds) for time, seconds in pauses if seconds > LEVEL_S]
    due = {host: time + float(procs[host].beats.data[NEXT_S, -1]) for host, time in newest.items()}
    level = max((time for host, time in due.items() if not skips[host]), default=math.inf)
    for host, skipped in skips.items():
        ahead_s = newest[host] - level
        if ahead_s <= sum(seconds for _, seconds in skipped) + LEVEL_S:
            for time, seconds in reversed(skipped):
                if ahead_s > LEVEL_S:
                    yield host, time, seconds - BEAT_S
                    ahead_s -= seconds
