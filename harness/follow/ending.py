"""What is said and logged when the command of `dmon run` ends."""

import os
import sys
from contextlib import suppress

from harness.follow import folders, node_log
from harness.follow_settings import Settings
from harness.tracebacks import describe

NOTHING_TRAINED = (
    "nothing trained under this command: no process that dmon reached through PYTHONPATH ran a backward pass "
    "or an optimizer step of torch's."
)


def in_command(settings: Settings) -> None:
    """For a command that is a Python process. It knows its error, and speaks before the shell's prompt."""
    error = getattr(sys, "last_value", None)
    _say_if_nothing_trained(settings)
    if isinstance(error, Exception):
        _log_failure(settings, 1, describe(error, sys.argv))


def after_command(settings: Settings, code: int | None) -> None:
    """`code` is negative for a signal, and None where the kernel no longer tells."""
    _say_if_nothing_trained(settings)
    if code or (code is None and not settings.marked_runs("started")):
        _log_failure(settings, code, None)
    for run in settings.marked_runs("started"):
        settings.mark(run, "ended")
    with suppress(OSError):
        folders.expected(settings).rmdir()
    # A script that calls `harness.attach()` before it imports torch may have logged elsewhere.
    for run in settings.marked_runs("trained"):
        with suppress(OSError):
            if len(marks := list(run.iterdir())) == 1:
                marks[0].unlink()
                run.rmdir()


def _say_if_nothing_trained(settings: Settings) -> None:
    if not settings.marked_runs("trained"):
        settings.say(NOTHING_TRAINED)


def _log_failure(settings: Settings, code: int | None, error: dict[str, str] | None) -> None:
    runs = settings.marked_runs("started")
    # In a batch job nobody sees the console, and `dmon wait` would hold the allocation for a run to come.
    is_awaited = "SLURM_JOB_ID" in os.environ and settings.said() == NOTHING_TRAINED
    if not (runs or is_awaited) or settings.marked_runs("failed"):
        return
    with suppress(OSError):
        run = runs[-1] if runs else folders.claim_next(settings)
        for stage in ("started", "failed"):
            settings.mark(run, stage)
        log = node_log.open_at(node_log.path_of(run, "command"), settings.began)
        log.write_now("command_exit", exit_code=code, error=error)
        log.close()
