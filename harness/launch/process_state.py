"""What a process beside a rank can see of it."""

import fcntl
import os
import re
import select
import struct
from contextlib import suppress
from pathlib import Path

from harness import frames

# A rank whose heartbeat thread has not run for this long holds the GIL or is stopped.
STALL_S = 5.0
# How long a rank may take to give its stack.
ANSWER_S = 0.5
DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_STATES = {"R": "running", "S": "sleeping", "D": "disk", "T": "stopped", "t": "stopped"}
# Linux 6.15 keeps the exit status of a process for those who hold its pidfd.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")


class ExitStatus:
    """How a process that is not a child has ended. It must be made while that process lives."""

    def __init__(self, pid: int) -> None:
        self._pid, self.pidfd = pid, -1
        with suppress(OSError, AttributeError):
            self.pidfd = os.pidfd_open(pid)

    def read(self) -> int | None:
        """Negative for a signal. /proc has it only until the process's parent has waited."""
        with suppress(OSError, ValueError):
            return os.waitstatus_to_exitcode(int(Path(f"/proc/{self._pid}/stat").read_bytes().split()[-1]))
        with suppress(OSError, ValueError):
            asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, asked))
            return os.waitstatus_to_exitcode(status) if mask & _PIDFD_INFO_EXIT else None
        return None


def state(pid: int) -> str | None:
    """None for a process that has ended."""
    try:
        return _STATES.get(Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")[2][:1])
    except OSError:
        return None


def variables(pid: int) -> dict[str, str]:
    """The environment with which it was started."""
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return {
        name: value for name, equals, value in (each.partition("=") for each in entries) if name and equals
    }


def survives(pid: int, number: int, if_unknown: bool = False) -> bool:
    """Whether it has a handler for the signal, in Python or in C, or ignores it. Only Linux tells."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        if masks := re.findall(rb"^Sig(?:Cgt|Ign):\s*(\w+)", status, re.MULTILINE):
            return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return if_unknown


def is_safe_to_signal(pid: int, number: int) -> bool:
    """A stopped process would only queue it, and Linux does not resume a sleep or a poll after one."""
    with suppress(OSError):
        if re.search(
            "nanosleep|poll|select|sigsuspend|sigtimedwait|pause", Path(f"/proc/{pid}/wchan").read_text()
        ):
            return False
    return state(pid) != "stopped" and survives(pid, number)


def stack_in(dump: bytes) -> str | None:
    """faulthandler's dump, in the form and the order of a traceback."""
    return frames.format_stack(DUMPED_FRAME.findall(dump.decode(errors="replace"))) or None


def has_input(fd: int) -> bool:
    """Whether a read would return at once. `select` takes no descriptor above 1,023."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))
