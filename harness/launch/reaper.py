"""A small process next to a launcher's ranks, for the two things that the launcher cannot do itself.

It outlives a killed launcher, and ends what the ranks have started. It also tells who a signal was for. Like
a rank, it is the launcher's child and has a session of its own. So a signal that reaches it, as Slurm's do,
has reached the ranks too, and to forward that one would run the script's handler twice.
"""

import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from harness.launch import reaper_main
from harness.launch.rank_process import RankChild

# Only a reaper that has been stopped takes longer, and the launcher then goes on without its help.
TIMEOUT_S = 10.0


class Reaper:
    """The launcher's link to that process, for one attempt."""

    def __init__(self, ranks: list[RankChild]) -> None:
        self._link, theirs = socket.socketpair()
        self._link.settimeout(TIMEOUT_S)
        self._answers = True
        program = Path(reaper_main.__file__)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # Neither the script nor "harness" is on its command line, so `pkill -9 -f` of those spares it.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", program.name, *(str(rank.process.pid) for rank in ranks)],
                cwd=program.parent,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[rank.death_signal.ours.fileno() for rank in ranks],
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def has_had(self, number: int) -> bool:
        """Whether the signal that the launcher has just got was sent to its children as well."""
        with suppress(OSError):
            if self._answers:
                self._link.sendall(bytes([number]))
                return self._link.recv(1) == bytes([True])
        self._answers = False  # A late answer would be taken for the next question's.
        return False

    def close(self, kill: bool) -> None:
        """Returns once the ranks' descendants are gone, so that a restart finds their GPUs and ports free."""
        with suppress(OSError), self._link:
            if not kill:
                self._link.sendall(bytes([reaper_main.LEAVE]))
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(TIMEOUT_S)
