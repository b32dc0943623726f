"""Runs the user's `--on-alert` command. Text from logs reaches it as data, never as part of the command."""

import contextlib
import json
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any, TypeAlias

from dmon import words
from dmon.actions.status import alert_report
from dmon.health.results import Alert
from dmon.snapshot import Snapshot
from dmon.stacks.values import StackReport

# A command is ended after this long. When `dmon wait` is done, it gives the alerts' commands the second time,
# and the failure's the third.
COMMAND_LIMIT_S, CLOSE_WAIT_S, FAILURE_LIMIT_S = 60.0, 10.0, 30.0
# Only this many alerts' commands run at once.
MOST_AT_ONCE = 4
# A run that is opened late may hold hundreds of alerts that have ended.
ENDED_OF_EACH_KIND = 3
# The system refuses to start a command with a huge variable. The JSON holds the whole text.
VARIABLE_LENGTH = 4000

Notification: TypeAlias = dict[str, Any]


def worth_delivering(alerts: list[Alert]) -> list[Alert]:
    """The open alerts, and then the latest few of each kind among those that have already ended."""
    ended: defaultdict[str, list[Alert]] = defaultdict(list)
    for alert in alerts:
        if alert.end_step is not None:
            ended[alert.kind].append(alert)
    latest = (alert for of_kind in ended.values() for alert in of_kind[-ENDED_OF_EACH_KIND:])
    return [*(alert for alert in alerts if alert.end_step is None), *latest]


def of_alert(run: Snapshot, alert: Alert) -> Notification:
    return _notification(run, alert_report(alert))


def of_ending(run: Snapshot) -> Notification | None:
    """None for a run that has finished, or has stopped as planned."""
    fields: Notification = {"kind": run.state, "rank": None, "step": run.step, "end_step": None}
    if cause := run.diagnosis:
        fields |= {"kind": cause.cause, "rank": cause.rank, "host": cause.host}
        fields["message"] = f"{cause.message} {cause.advice}"
        return None if cause.planned else _notification(run, fields)
    fields["message"] = run.remark or f"The run has {run.state}."
    return None if run.state == "finished" else _notification(run, fields)


def with_stacks(ending: Notification, stacks: StackReport) -> Notification:
    """A silent run's ending, with what its stacks show."""
    fields: Notification = {name: f"{ending[name]} {stacks.headline}" for name in ("message", "text")}
    suspect = {"rank": stacks.suspect.rank, "host": stacks.suspect.host} if stacks.suspect else {}
    return ending | fields | suspect


def of_full_disk(run: Snapshot) -> Notification:
    fields = {"kind": "disk_full", "rank": None, "step": run.step, "end_step": None, "message": run.remark}
    return _notification(run, fields)


def of_job_without_run(name: str, message: str) -> Notification:
    fields = {"run": name, "state": "failed", "kind": "failed", "message": message, "text": message}
    return dict.fromkeys(("host", "rank", "step", "end_step")) | fields


def _notification(run: Snapshot, fields: dict[str, Any]) -> Notification:
    host = next((rank.host for rank in run.ranks if rank.rank == fields["rank"]), None)
    origin = {"run": run.name, "state": run.state, "host": host}
    return origin | fields | {"text": f"{run.name}: {fields['message']}"}


class AlertCommand:
    """A shell command that a few threads run once for each alert, with a time limit."""

    def __init__(self, command: str, warn: Callable[[str], None]) -> None:
        self._command, self._warn = command, warn
        self._threads = ThreadPoolExecutor(MOST_AT_ONCE, "on-alert")
        self._waiting: list[Future[None]] = []
        self._running: set[Popen[bytes]] = set()
        # Held while the failure's command runs, so that no other starts ahead of it.
        self._may_start = threading.Lock()
        self._closed = False

    def run(self, alert: Notification) -> None:
        self._waiting = [each for each in self._waiting if not each.done()]
        self._waiting.append(self._threads.submit(self._run_in_turn, alert))

    def run_now(self, failure: Notification) -> None:
        """Returns when the command has ended, however many alerts wait for their turn."""
        with self._may_start:
            self._finish(self._start(failure), failure, FAILURE_LIMIT_S)

    def close(self) -> None:
        futures.wait(self._waiting, CLOSE_WAIT_S)
        with self._may_start:
            self._closed = True
            dropped = sum(not each.done() for each in self._waiting) - len(self._running)
        for process in list(self._running):
            self._end(process)
        self._threads.shutdown(wait=False, cancel_futures=True)
        if dropped > 0:
            self._warn(f"--on-alert was too slow, and was not run for {words.counted(dropped, 'alert')}.")

    def _run_in_turn(self, alert: Notification) -> None:
        with self._may_start:
            process = None if self._closed else self._start(alert)
        self._finish(process, alert, COMMAND_LIMIT_S)

    def _start(self, alert: Notification) -> Popen[bytes] | None:
        env = dict(os.environ)
        for name, value in alert.items():
            env[f"DMON_ALERT_{name.upper()}"] = "" if value is None else str(value)[:VARIABLE_LENGTH]
        try:
            process = Popen(self._command, shell=True, stdin=PIPE, env=env, start_new_session=True)
        except (OSError, ValueError) as error:
            self._warn(f"--on-alert could not start: {error}")
            return None
        self._running.add(process)
        return process

    def _finish(self, process: Popen[bytes] | None, alert: Notification, limit_s: float) -> None:
        if process is None:
            return
        try:
            process.communicate(json.dumps(alert).encode() + b"\n", limit_s)
            if process.returncode > 0:
                self._warn(f"--on-alert exited with code {process.returncode}.")
        except TimeoutExpired:
            self._end(process)
        self._running.discard(process)

    def _end(self, process: Popen[bytes]) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        self._warn("--on-alert did not finish, and was ended.")
