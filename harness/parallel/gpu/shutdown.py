"""Closes the NCCL groups that the harness has opened, without waiting long for a rank that has died."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress

from harness.patching import unless_forked

# NCCL's shutdown takes a second or two, and never ends if a peer has died in a collective.
TIMEOUT_S = 10.0


def ends_in_time(shut_down: Callable[[], object]) -> bool:
    """False if the call has raised, or is left running on its thread."""
    ended = threading.Event()

    def run() -> None:
        with suppress(Exception):
            shut_down()
            ended.set()

    thread = threading.Thread(target=run, name="harness-shutdown", daemon=True)
    thread.start()
    thread.join(TIMEOUT_S)
    return ended.is_set()


def at_exit(call: Callable[[], object]) -> None:
    """After the log is closed. A failure there would only add a traceback to a job that has ended."""

    def run() -> None:
        with suppress(Exception):
            call()

    atexit.register(unless_forked(run))
