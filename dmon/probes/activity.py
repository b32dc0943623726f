"""Tells whether this process gets any work done outside training: output, traffic, or a working child."""

import math
import os
import sys
import sysconfig
import time
from collections.abc import Hashable, Iterable

from dmon.probes.host import ChildProcess, child_processes, io_counts, main_thread_wrote
from dmon.probes.sockets import tcp_bytes

LOOK_EVERY_S = 2.0
# Amounts fade by a factor of e in this time. So the thresholds are a single burst, or a tenth of that each
# second, which a tracker's or a monitor's background threads stay far below.
FADE_S = 10.0
WORKING_BYTES, WORKING_CPU_S = 1 << 18, 1.5

_THRESHOLDS = {"network": WORKING_BYTES, "disk": WORKING_BYTES, "child": 1, "output": 1}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Counters that only rise, by what they count for: a socket, a thread or a process.
Counts = Iterable[tuple[Hashable, float]]


class _RecentAmount:
    """How much some counters have risen lately."""

    def __init__(self, threshold: float) -> None:
        self._threshold, self._amount, self._time = threshold, 0.0, time.monotonic()
        self._counts: dict[Hashable, float] | None = None

    def has_risen(self, readings: Counts) -> bool:
        counts, now = dict(readings), time.monotonic()
        before = counts if self._counts is None else self._counts
        rise = sum(max(count - before.get(key, 0), 0) for key, count in counts.items())
        self._amount = self._amount * math.exp((self._time - now) / FADE_S) + rise
        self._counts, self._time = counts, now
        is_enough = self._amount >= self._threshold
        # One large burst must not make every trickle after it count.
        self._amount *= not is_enough
        return is_enough


class ActivityProbe:
    """Looks at the process only while a step is overdue."""

    def __init__(self) -> None:
        # What it was last seen doing since training stood still: `output`, `disk`, `network` or `child`.
        self.latest: str | None = None
        self._trained_at, self._looked_at = time.monotonic(), 0.0
        self._amounts: dict[str, _RecentAmount] = {}

    def is_at_work(self, has_trained: bool, is_overdue: bool, files: list[str]) -> bool:
        """Whether it has worked since the last look. `files` are those of the main thread's stack."""
        now = time.monotonic()
        if has_trained:
            self.latest, self._amounts, self._trained_at = None, {}, now
        if not is_overdue or now - max(self._trained_at, self._looked_at) < LOOK_EVERY_S:
            return False
        self._looked_at = now
        self._amounts = self._amounts or {kind: _RecentAmount(least) for kind, least in _THRESHOLDS.items()}
        children = list(child_processes())
        counts: dict[str, Counts] = {
            "network": tcp_bytes([os.getpid(), *(child.pid for child in children)]).items(),
            "disk": _own_bytes(),
            "child": _work_of(children),
            "output": _output_bytes(children, since=time.time() - (now - self._trained_at)),
        }
        risen = [kind for kind, amount in self._amounts.items() if amount.has_risen(counts[kind])]
        # Inside torch it waits for other ranks or for a loader's worker, which may spin or log as it hangs.
        if _waits_in_torch(files):
            risen = [kind for kind in risen if kind in ("network", "disk")]
        self.latest = risen[0] if risen else self.latest
        return bool(risen)


def _output_bytes(children: list[ChildProcess], since: float) -> Counts:
    """Of the main thread, and of the programs started since. Other threads print even if it is stuck."""
    yield None, main_thread_wrote()
    for child in children:
        # One that has only just begun may be a tool that a monitor runs now and then.
        if since - 1 <= child.started <= time.time() - LOOK_EVERY_S:
            yield child.pid, io_counts(str(child.pid)).get("wchar", 0)


def _waits_in_torch(files: list[str]) -> bool:
    """Going by the innermost frame outside the standard library, since torch also calls the script."""
    own = (file for file in files if "-packages/" in file or not file.startswith(_STANDARD_LIBRARY))
    packages = (
        sys.modules[name].__path__[0] + os.sep for name in ("torch", "harness") if name in sys.modules
    )
    return next(own, "").startswith(tuple(packages))


def _file_bytes(task: str) -> int:
    """Reads count only if they reach a disk, since a monitor's reads of /proc are no work."""
    counts = io_counts(task)
    return counts.get("wchar", 0) + counts.get("read_bytes", 0)


def _own_bytes() -> Counts:
    yield "all threads", _file_bytes("self")
    yield "main thread", io_counts(f"self/task/{os.getpid()}").get("rchar", 0)


def _work_of(children: list[ChildProcess]) -> Counts:
    """CPU time and bytes, each as a share of its threshold. Children that have ended count too."""
    times = os.times()
    yield None, (times.children_user + times.children_system) / WORKING_CPU_S
    for child in children:
        yield child.pid, child.cpu_s / WORKING_CPU_S + _file_bytes(str(child.pid)) / WORKING_BYTES
