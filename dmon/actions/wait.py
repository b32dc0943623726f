"""`dmon wait`: watches one run, without a screen, until it ends or hangs."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import replace

from dmon.actions.run_waiter import (
    RunWaiter,
)
from dmon.catalog import Query
from dmon.errors import InputError
from dmon.snapshot import Snapshot
from dmon.stacks.values import StackReport

POLL_S, REST_COSTS = 0.5, 5
# A run that is still starting, or takes no steps, is reported again after this long.
REPEAT_S = 300.0
_DURATION = re.compile(r" for (?:at least )?\d")
# The states in which a run's remark says what it waits for.
_BETWEEN = ("queued", "starting")


class NamesArray(Exception):
    """`--job` has turned out to name several tasks."""


def wait(
    query: Query,
    timeout_s: float | None,
    on_snapshot: Callable[[Snapshot], None],
    on_status: Callable[[str], None],
    on_stacks: Callable[[StackReport], None],
) -> Snapshot | None:
    """The run as it ended or hung, or None if the time passed first. Then it may also raise `StillReading`.

    `on_snapshot` gets every snapshot of the run, and `on_status` each new reason why it is not yet training.
    `on_stacks` gets the stacks of a plain job that is about to be called silent.
    """
    waiting, statuses = RunWaiter(query, bool(query.run)), _Statuses(on_status)
    deadline = time.monotonic() + (timeout_s or math.inf)
    while True:
        began = time.thread_time()
        run = waiting.poll(deadline)
        if waiting.finder.names_array:
            raise NamesArray
        if run is None:
            statuses.report(waiting.finder.waiting_for)
        else:
            on_snapshot(run)
            if following := waiting.next_run(run):
                on_status(f"{run.name} has finished. Its command goes on with {following.name}.")
                waiting = RunWaiter(replace(query, paths=(following.parent,), run=following.name))
                continue
            if waiting.is_over(run, out_of_time=time.monotonic() >= deadline):
                try:
                    if stacks := waiting.stacks_if_silent(run):
                        on_stacks(stacks)
                except (InputError, OSError) as error:
                    on_status(f"No stacks were taken. {error}")
                return run
            if run.remark and (run.state in _BETWEEN or run.concern in ("no_steps", "silent_ranks")):
                statuses.report(run.remark)
        if time.monotonic() >= deadline:
            return None
        rest(time.thread_time() - began, deadline)


def rest(poll_cost_s: float, deadline: float) -> None:
    time.sleep(max(min(max(POLL_S, poll_cost_s * REST_COSTS), deadline - time.monotonic()), 0))


class _Statuses:
    """Passes on why a run is not training. A remark holds a duration, and so changes all the time."""

    def __init__(self, on_status: Callable[[str], None]) -> None:
        self._on_status, self._shown, self._repeat_at = on_status, "", 0.0

    def report(self, status: str) -> None:
        is_same_kind = _DURATION.split(status)[0] == _DURATION.split(self._shown)[0]
        if status and status != self._shown and (not is_same_kind or time.monotonic() >= self._repeat_at):
            self._shown, self._repeat_at = status, time.monotonic() + REPEAT_S
            self._on_status(status)
