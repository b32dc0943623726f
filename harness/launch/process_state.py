"""What a process beside a rank can see of it."""

import os
import re
import select
from contextlib import suppress
from pathlib import Path

from harness import frames

DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_STATES = {"R": "running", "S": "sleeping", "D": "disk", "T": "stopped", "t": "stopped"}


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
