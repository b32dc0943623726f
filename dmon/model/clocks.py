"""Corrects clock skew between a run's hosts, from the fact that all ranks end a step together."""

import numpy as np

from dmon.model.attempt import Attempt
from dmon.model.curve import finite_median
from dmon.model.reading.table import Table
from parsers.events import STEP, TIME

# Ranks can really end a step this many seconds apart, and so little skew changes no verdict.
MIN_SKEW_S = 2.0
# The median over this many steps ignores a slow first one.
STEPS_COMPARED = 9


class HostClocks:
    """The offset of each host's clock from the run's clock, which is that of the first rank's host."""

    def __init__(self) -> None:
        self._offsets: dict[str, float] = {}
        self._settled: set[str] = set()

    def offset(self, host: str | None) -> float:
        """Seconds to add to a host's times."""
        return self._offsets.get(host or "", 0.0)

    def align(self, attempt: Attempt) -> bool:
        """Learn from an attempt's steps. Returns whether any host's offset changed."""
        tables: dict[str, Table] = {}
        for rank in sorted(attempt.procs.keys() & attempt.tables.keys()):
            if (host := attempt.procs[rank].host) not in tables:
                tables[host] = max(attempt.tables[rank], key=len)
        if not tables:
            return False
        reference = next((host for host in tables if host in self._settled), next(iter(tables)))
        self._settled.add(reference)
        changed = False
        for host in tables.keys() - self._settled:
            known, other = tables[reference].data, tables[host].data
            _, there, here = np.intersect1d(known[STEP], other[STEP], assume_unique=True, return_indices=True)
            gaps = (known[TIME, there] - other[TIME, here])[:STEPS_COMPARED]
            if (gap := finite_median(gaps.tolist())) is None:
                continue
            skew = gap + self.offset(reference)
            offset = skew if abs(skew) >= MIN_SKEW_S else 0.0
            changed |= offset != self.offset(host)
            self._offsets[host] = offset
            if len(gaps) == STEPS_COMPARED:
                self._settled.add(host)
        return changed
