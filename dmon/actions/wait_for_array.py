"""`dmon wait --job` on an array: watches each task until all have ended or hang."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

from dmon import catalog
from dmon.actions.run_waiter import PLAIN_SILENCE_S, EndedWithoutRun, RunWaiter
from dmon.actions.wait import rest
from dmon.catalog import Query, RunFiles
from dmon.catalog.job_run import StillReading
from dmon.catalog.live_runs import LiveRuns
from dmon.snapshot import Snapshot


def wait_for_array(
    query: Query, timeout_s: float | None, on_snapshot: Callable[[Snapshot], None]
) -> Iterator[Snapshot | EndedWithoutRun | None]:
    """Each task as it ends or hangs, and then None if the time has passed first."""
    deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    runs = LiveRuns(query)
    logged: dict[str, list[RunFiles]] = {}
    waiters: dict[str, RunWaiter] = {}
    done: set[str] = set()
    while True:
        began = time.thread_time()
        if runs.relist():
            logged |= _by_task(query, runs.found.runs)
        query.slurm.job(query.job)
        tasks = query.tasks_for(runs.found.runs)
        queued = {job.id for job in tasks if job.active and not job.has_started}
        for task in sorted((logged.keys() | {job.id for job in tasks} | waiters.keys()) - done - queued):
            waiter = waiters[task] = waiters.get(task) or RunWaiter(query.for_task(task, task in logged))
            ending = _ending(waiter, on_snapshot, deadline)
            if ending := ending or (None if tasks else _left_without_run(task, waiter, logged)):
                done.add(task)
                del waiters[task]
                yield ending
        if not waiters and not queued:
            # Without Slurm, only a new log tells of a task that has begun meanwhile.
            logged |= _by_task(query, catalog.find(query).runs)
            if logged.keys() <= done:
                return
        if time.monotonic() >= deadline:
            yield None
            return
        rest(time.thread_time() - began, deadline)


def _by_task(query: Query, runs: Sequence[RunFiles]) -> dict[str, list[RunFiles]]:
    """The last task logs under the number of the queued ones, `48211_[4-9]`, until Slurm gives its index."""
    return {task: own for task, own in catalog.runs_by_task(query, runs).items() if "[" not in task}


def _ending(
    waiter: RunWaiter, on_snapshot: Callable[[Snapshot], None], deadline: float
) -> Snapshot | EndedWithoutRun | None:
    try:
        run = waiter.poll(deadline)
    except EndedWithoutRun as ending:
        return ending
    except StillReading:
        return None
    if run is None:
        return None
    on_snapshot(run)
    return run if waiter.is_over(run, out_of_time=time.monotonic() >= deadline) else None


def _left_without_run(
    task: str, waiter: RunWaiter, logged: dict[str, list[RunFiles]]
) -> EndedWithoutRun | None:
    """Without Slurm's answer, only a long silence tells that such a task will not begin to train."""
    runs = logged.get(task, [])
    if waiter.has_run or any(time.time() < run.modified + PLAIN_SILENCE_S for run in runs):
        return None
    return EndedWithoutRun(task, f"Job {task} has long been silent, and Slurm does not answer for it.")
