"""Takes the stacks for the screen. Only the log is read on the monitor's thread, which owns the run."""

import threading
import time
from collections.abc import Callable

from dmon.errors import InputError
from dmon.model.run_at import RunAt
from dmon.model.timeline import Timeline
from dmon.snapshot.build import OpenRun
from dmon.stacks.logged import logged_report
from dmon.stacks.target import Target, take_stacks
from dmon.stacks.values import StackReport


def take(opened: OpenRun, position: float | None, post: Callable[[StackReport | InputError], object]) -> None:
    """`position` is that of a replay, which has only what the log held then."""
    if position is not None:
        moment = Timeline.of(opened.run).moment(position)
        logged = logged_report(RunAt(opened.run, moment, 0.0), opened.snapshot(0.0, moment).diagnosis)
        post(logged or InputError("The log holds no stacks at this moment of the replay."))
        return
    target = Target.of_run(opened.run, opened.snapshot(time.time()))

    def look() -> None:
        try:
            post(take_stacks(target))
        except (InputError, OSError) as error:
            post(InputError(str(error)))

    threading.Thread(target=look, name="stacks", daemon=True).start()
