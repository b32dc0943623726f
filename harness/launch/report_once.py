"""Prints one line for a refusal that all launchers of a job meet at once, before they have a store."""

import time
from contextlib import suppress

from harness.errors import Refusal, notify
from harness.launch import ports
from harness.launch.environment import LauncherEnv

# What a first launcher that has refused gives the others in place of its store's port.
NO_STORE = 0
# The launchers of a job start within seconds of each other.
TIMEOUT_S = 5.0
POLL_S = 0.1


def report(env: LauncherEnv, message: str) -> None:
    """The others stay until the first has printed, since mpirun kills all launchers when one exits."""
    if env.index == 0 or not _has_first_refused(env):
        notify(message)
    if env.index == 0 and env.size > 1:
        with suppress(Refusal):
            answers, deadline = ports.advertise_port(env, NO_STORE), time.monotonic() + TIMEOUT_S
            for _ in range(env.size - 1):
                answers.acquire(timeout=max(0, deadline - time.monotonic()))


def _has_first_refused(env: LauncherEnv) -> bool:
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(OSError):
            return ports.find_port(env) == NO_STORE
        time.sleep(POLL_S)
    return False
