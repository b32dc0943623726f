"""Runs the user's `--on-alert` command. Text from logs reaches it as data, never as part of the command."""

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any

from dmon.actions.status import alert_report
from dmon.snapshot import Snapshot

# A command is ended after this long, and `dmon wait` gives those still running this long when it is done.
COMMAND_LIMIT_S, CLOSE_WAIT_S = 60.0, 10.0
# A run that is opened late may hold hundreds of alerts. Only this many commands run at once.
MOST_AT_ONCE = 4
# The system refuses to start a command with a huge variable. The JSON holds the whole text.
VARIABLE_LENGTH = 4000


def notifications(run: Snapshot) -> dict[object, dict[str, Any]]:
    """The run's alerts and its failure, each under a key that stays the same while it lasts."""
    found: dict[object, dict[str, Any]] = {alert.key: alert_report(alert) for alert in run.alerts}
    ending = {"kind": run.state, "rank": None, "step": run.step, "end_step": None}
    if (cause := run.diagnosis) and cause.cause != "nan_loss" and not cause.planned:
        message = f"{cause.message} {cause.advice}"
        found[run.attempts] = ending | {"kind": cause.cause, "rank": cause.rank, "message": message}
    elif cause is None and run.state in ("failed", "stopped", "silent"):
        found[run.attempts] = ending | {"message": run.remark or f"The run has {run.state}."}
    hosts = {rank.rank: rank.host for rank in run.ranks} if found else {}
    for key, alert in found.items():
        origin = {"run": run.name, "state": run.state, "host": hosts.get(alert["rank"])}
        found[key] = origin | alert | {"text": f"{run.name}: {alert['message']}"}
    return found


class AlertCommand:
    """A shell command that is run once for each alert, on a thread, with a time limit."""

    def __init__(self, command: str, warn: Callable[[str], None]) -> None:
        self._command, self._warn = command, warn
        self._threads: list[threading.Thread] = []
        self._running: set[Popen[bytes]] = set()
        self._slots = threading.Semaphore(MOST_AT_ONCE)
        self._closed = False

    def run(self, alert: dict[str, Any]) -> None:
        thread = threading.Thread(target=self._execute, args=(alert,), name="on-alert", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_WAIT_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        self._closed = True
        for process in list(self._running):
            self._end(process)

    def _execute(self, alert: dict[str, Any]) -> None:
        env = dict(os.environ)
        for name, value in alert.items():
            env[f"DMON_ALERT_{name.upper()}"] = "" if value is None else str(value)[:VARIABLE_LENGTH]
        with self._slots:
            if self._closed:
                return
            try:
                process = Popen(self._command, shell=True, stdin=PIPE, env=env, start_new_session=True)
            except (OSError, ValueError) as error:
                self._warn(f"--on-alert could not start: {error}")
                return
            self._running.add(process)
            try:
                process.communicate(json.dumps(alert).encode() + b"\n", COMMAND_LIMIT_S)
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
