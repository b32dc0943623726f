"""The reaper's process: follows the ranks' descendants, and kills them when the launcher's socket closes.

It runs as a script, with the standard library alone. Its arguments are the ranks' pids. Each byte that it
reads is an order: LEAVE, or the number of a signal, to which it answers whether it has had that signal too.
"""

import os
import select
import signal
import sys
import time
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

# End without killing anything.
LEAVE = 0
# A child that leaves its session is known only by its parent, who may die, so the reaper looks this often.
SCAN_S = 0.25
# The launcher asks within moments, so an older signal was another one.
SAME_SIGNAL_S = 5.0
# A helper that has left its rank's group, as torch's shared-memory manager does, may clean up and exit.
CLEAN_UP_S = 3.0
POLL_S = 0.02


class Family:
    """The ranks and their descendants, including those whose parents have died."""

    def __init__(self, ranks: list[int]) -> None:
        self._ranks = ranks
        # Each member's session. A rank leads its own.
        self._members = {pid: pid for pid in ranks}
        self._seen: set[int] = set()

    def scan(self) -> None:
        """Reads only the processes that are new. Without /proc, the ranks' groups are all that is known."""
        with suppress(OSError):
            # A container's /proc may list the processes of another namespace, under other numbers.
            if Path("/proc/self").readlink().name != str(os.getpid()):
                return
            with os.scandir("/proc") as entries:
                pids = {int(entry.name) for entry in entries if entry.name.isdecimal()}
            new = {pid: (int(stat[1]), int(stat[3])) for pid in pids - self._seen if (stat := _stat(pid))}
            while joining := self._relatives(new):
                self._members |= {pid: new.pop(pid)[1] for pid in joining}
            self._members = {pid: session for pid, session in self._members.items() if pid in pids}
            self._seen = pids

    def kill(self) -> None:
        # Stopped first, so that no rank logs an error for its lost launcher while its children are looked up.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in set(self._members.values()).intersection(self._ranks):
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(rank, number)
            self.scan()
        deadline, killed = time.monotonic() + CLEAN_UP_S, set[int]()
        while self._living() and time.monotonic() < deadline:
            time.sleep(POLL_S)
        while left := self._living() - killed:
            killed |= left
            for pid in left:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)

    def _relatives(self, new: dict[int, tuple[int, int]]) -> list[int]:
        sessions = {*self._members, *self._members.values()}
        return [
            pid for pid, (parent, session) in new.items() if parent in self._members or session in sessions
        ]

    def _living(self) -> set[int]:
        self.scan()
        return {pid for pid in self._members if _stat(pid)[:1] not in ([], [b"Z"])}


class SignalsHad:
    """Catches every signal, so that only SIGKILL ends the reaper."""

    def __init__(self) -> None:
        self._times: dict[int, deque[float]] = defaultdict(deque)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda got, _: self._times[got].append(time.monotonic()))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Blocked since the launcher forked.

    def take(self, number: int) -> bool:
        """Whether it has just come. Each arrival answers one question."""
        times = self._times[number]
        while times and times[0] < time.monotonic() - SAME_SIGNAL_S:
            times.popleft()
        return bool(times and times.popleft())


def _stat(pid: int) -> list[bytes]:
    """Its state, parent, group, session and so on. Nothing if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except OSError:
        return []


def main() -> None:
    family, had = Family([int(pid) for pid in sys.argv[1:]]), SignalsHad()
    with suppress(OSError):  # A launcher that dies in the middle of a question resets the socket.
        while True:
            while not select.select([0], [], [], SCAN_S)[0]:
                family.scan()
            if not (order := os.read(0, 1)):
                break
            if order[0] == LEAVE:
                return
            family.scan()  # The signal may be the end of the ranks.
            os.write(0, bytes([had.take(order[0])]))
    family.kill()


if __name__ == "__main__":
    main()
