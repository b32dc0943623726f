"""A process beside the command of `dmon run`, which says in one line why no training was logged."""

import os
import re
import select
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from harness.follow import folders
from harness.follow_settings import SETTINGS_VARIABLE, SITE, Settings

# It looks at the command's processes often at first, and then seldom.
FIRST_LOOK_S, LONGEST_PAUSE_S = 0.25, 5.0
# How soon it notices the command's end on a kernel that cannot announce it.
POLL_S = 0.05
_FLAGS_WITHOUT_SITE = re.compile(r"-[bBdiOPqRsuvx]*([IES])[bBdiOPqRsuvxIES]*")


def start(settings: Settings) -> None:
    """It is neither the command's child nor in its session, so the command cannot tell that it is there."""
    command = psutil.Process()
    if child := os.fork():
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            # Slurm signals every process of a job.
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, signal.SIG_IGN)
            for fd in (0, 1):
                os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)  # noqa: PTH208
            _watch(settings, command)
    finally:
        os._exit(0)


def _watch(settings: Settings, command: psutil.Process) -> None:
    pause_s = FIRST_LOOK_S
    try:
        while not _ends_within(command, pause_s):
            if settings.marked_runs(has_trained=True):
                return
            if reason := _unreached(command):
                settings.say(reason)
            pause_s = min(pause_s * 1.2, LONGEST_PAUSE_S)
        settings.say_if_nothing_trained()
        folders.remove_if_unused(settings)
    finally:
        Path(f"{settings.scratch}.said").unlink(missing_ok=True)


def _ends_within(command: psutil.Process, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    with suppress(psutil.Error):
        while command.is_running() and command.status() != psutil.STATUS_ZOMBIE:
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            try:
                with os.fdopen(os.pidfd_open(command.pid)) as process:
                    if select.select([process], [], [], left_s)[0]:
                        break
            except (OSError, AttributeError):
                time.sleep(POLL_S)
    return True


def _unreached(command: psutil.Process) -> str | None:
    """Why a process with torch has not loaded the observer. torch starts its own workers without it."""
    waiting = [command]
    for process in waiting:
        with suppress(psutil.Error, OSError):
            if b"/libtorch_python.so" not in Path(f"/proc/{process.pid}/maps").read_bytes():
                waiting += process.children()
                continue
            env, words = process.environ(), process.cmdline()
            end = next(
                (at for at, word in enumerate(words) if at and (word[:1] != "-" or word in "-m -c")), 0
            )
            opening = f"process {process.pid} uses torch, but is not observed"
            if flag := next(filter(None, map(_FLAGS_WITHOUT_SITE.fullmatch, words[1:end])), None):
                return f"{opening}: Python's -{flag[1]} keeps the observer out."
            # A process that sets its title overwrites both variables.
            if SETTINGS_VARIABLE in env and SITE not in env.get("PYTHONPATH", ""):
                return f"{opening}: its PYTHONPATH was replaced. Add to it, as in PYTHONPATH=src:$PYTHONPATH."
    return None
