"""Has the kernel kill a rank's process group once its launcher and its reaper are both dead.

PR_SET_PDEATHSIG would kill the rank alone, and at once, before the reaper had seen whose children are whose.
"""

import fcntl
import os
import signal
import socket
from contextlib import suppress


class DeathSignal:
    """A socket that is never written to. The rank inherits `theirs`, and the reaper inherits `ours`."""

    def __init__(self) -> None:
        self.ours, self.theirs = socket.socketpair()

    def arm(self, group: int) -> None:
        """From now on, the last close of `ours` sends SIGKILL to the group. Only Linux can do that."""
        with suppress(AttributeError, OSError):
            fcntl.fcntl(self.theirs, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self.theirs, fcntl.F_SETOWN, -group)
            fcntl.fcntl(self.theirs, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        """Kills nothing."""
        fcntl.fcntl(self.theirs, fcntl.F_SETFL, 0)
        self.theirs.close()
        self.ours.close()
