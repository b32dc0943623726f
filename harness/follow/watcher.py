"""A process beside the command of `dmon run`, which logs its end, and says why no training was logged."""

import os
import re
import select
import time
from contextlib import suppress
from pathlib import Path

import psutil

from harness.follow import ending
from harness.follow.sidecar import ignore_job_signals
from harness.follow_settings import SETTINGS_VARIABLE, SITE, Settings
from harness.launch.process_state import ExitStatus

# It looks at the command's processes often at first, and then seldom.
FIRST_LOOK_S, LONGEST_PAUSE_S = 0.25, 5.0
# How soon it notices the command's end on a kernel that cannot announce it.
POLL_S = 0.05
_FLAGS_WITHOUT_SITE = re.compile(r"-[bBdiOPqRsuvx]*([IES])[bBdiOPqRsuvxIES]*")


def start(settings: Settings) -> None:
    """It is neither the command's child nor in its session, so the command cannot tell that it is there."""
    command, status = psutil.Process(), ExitStatus(os.getpid())
    if child := os.fork():
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            ignore_job_signals()
            null = os.open(os.devnull, os.O_RDWR)
            for fd in {int(each.name) for each in Path("/dev/fd").iterdir()} - {2, null, status.pidfd}:
                os.dup2(null, fd)
            _watch(settings, command, status, null)
    finally:
        os._exit(0)


def _watch(settings: Settings, command: psutil.Process, status: ExitStatus, null: int) -> None:
    pause_s, has_trained = FIRST_LOOK_S, False
    try:
        while not _ends_within(command, status.pidfd, pause_s):
            pause_s = min(pause_s * 1.2, LONGEST_PAUSE_S)
            for run in settings.marked_runs("started")[-1:]:
                settings.mark(run, "started")  # Tells `dmon wait` that the command is alive.
            if has_trained := has_trained or bool(settings.marked_runs("trained")):
                os.dup2(null, 2)
            elif reason := _unreached(command):
                settings.say(reason)
        ending.after_command(settings, status.read())
    finally:
        Path(f"{settings.scratch}.said").unlink(missing_ok=True)


def _ends_within(command: psutil.Process, pidfd: int, seconds: float) -> bool:
    if pidfd >= 0:
        return bool(select.select([pidfd], [], [], seconds)[0])
    with suppress(psutil.Error):
        for _ in range(round(seconds / POLL_S)):
            if command.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(POLL_S)
    return not command.is_running()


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
