"""Watch a run without a screen, until it ends or hangs.

Exit codes: 0 it finished, 1 it failed or was stopped, 2 wrong usage, 3 it hangs, 4 the timeout passed.
"""

import argparse
import contextlib
import os
import sys
import time
from collections import Counter
from typing import TextIO

from dmon.actions import on_alert
from dmon.actions.on_alert import Notification
from dmon.actions.run_waiter import EndedWithoutRun
from dmon.actions.wait import NamesArray, wait
from dmon.actions.wait_for_array import wait_for_array
from dmon.catalog import StillReading
from dmon.snapshot import Alert, Snapshot
from dmon.stacks.shown import STACKS_PREFIX, StackReport
from tui.commands._arguments import add_query, positive, query_of
from tui.text.escapes import plain
from tui.text.stacks import report_lines
from tui.text.summary import verdict_of

EXAMPLES = """
  dmon wait logs/ || exit 1    # in a batch script, this ends the job
  dmon wait logs/ --run gpt --timeout 3600
  dmon wait logs/ --on-alert 'echo "$DMON_ALERT_TEXT" | mail -s dmon "$USER"'
"""
FINISHED, FAILED, HUNG, TIMED_OUT = 0, 1, 3, 4
_TASK_ENDINGS = {FAILED: "failed or stopped", HUNG: "hung or silent", FINISHED: "finished"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query(parser, several=False)
    parser.add_argument("--timeout", metavar="S", type=positive, help="give up after this many seconds")
    parser.add_argument(
        "--on-alert",
        metavar="CMD",
        help="a shell command to run for each alert, hang or failure, which gets it in DMON_ALERT_* "
        "variables and as JSON on standard input",
    )


def run(options: argparse.Namespace) -> int:
    query, reporter = query_of(options, live=True), _Reporter(options.on_alert)
    began, timeout_s = time.monotonic(), options.timeout
    try:
        ended = wait(query, timeout_s, reporter.report_alerts, _warn, reporter.report_stacks)
        return _report(ended, reporter, timeout_s)
    except EndedWithoutRun as ending:
        return _report(ending, reporter, timeout_s)
    except StillReading as reading:
        _warn(f"Gave up after {timeout_s:g} s. {reading}")
        return TIMED_OUT
    except NamesArray:
        _warn(f"Job {query.job} is an array. Waiting for all its tasks.")
        left_s = timeout_s and timeout_s - (time.monotonic() - began)
        endings = wait_for_array(query, left_s, reporter.report_alerts)
        codes = Counter(_report(each, reporter, timeout_s) for each in endings)
        counts = (f"{codes[code]:,} {what}" for code, what in _TASK_ENDINGS.items() if codes[code])
        _print(f"Array {query.job}: {', '.join(counts) or 'no task has ended'}.", sys.stdout)
        return next((code for code in (FAILED, HUNG, TIMED_OUT) if codes[code]), FINISHED)
    finally:
        reporter.close()


def _report(ended: Snapshot | EndedWithoutRun | None, reporter: "_Reporter", timeout_s: float | None) -> int:
    """Returns the exit code for this ending."""
    if ended is None:
        _warn(f"Gave up after {timeout_s:g} s.")
        return TIMED_OUT
    if isinstance(ended, EndedWithoutRun):
        _warn(str(ended))
        if ended.ended_well:
            return FINISHED
        reporter.deliver_now(on_alert.of_job_without_run(ended.job_id, str(ended)))
        return FAILED
    reporter.report_ending(ended)
    if ended.state == "hung" or (ended.state == "silent" and ended.diagnosis is None):
        return HUNG
    return FINISHED if ended.state == "finished" else FAILED


class _Reporter:
    """Prints each alert and the run's ending once, and passes them to the `--on-alert` command."""

    def __init__(self, command: str | None) -> None:
        self._command = on_alert.AlertCommand(command, _warn) if command else None
        self._printed: set[object] = set()
        self._has_told_of_disk = False
        self._stacks: StackReport | None = None

    def report_alerts(self, run: Snapshot) -> None:
        if run.concern == "disk_full" and not self._has_told_of_disk:
            warning = on_alert.of_full_disk(run)
            _print(warning["text"], sys.stdout)
            if self._command:
                self._command.run(_as_plain_text(warning))
        self._has_told_of_disk = run.concern == "disk_full"
        # The wait may be about to end, and the ending goes first.
        if run.diagnosis is None and run.state not in ("failed", "stopped", "silent"):
            self._deliver(run, self._print_new_alerts(run))

    def report_stacks(self, stacks: StackReport) -> None:
        self._stacks = stacks
        for _, text in report_lines(stacks):
            _print(f"{STACKS_PREFIX} {text}".rstrip(), sys.stdout)

    def report_ending(self, run: Snapshot) -> None:
        new, ending = self._print_new_alerts(run), on_alert.of_ending(run)
        if ending and self._stacks:
            ending = on_alert.with_stacks(ending, self._stacks)
        _print(ending["text"] if ending else f"{run.name}: {verdict_of(run)[1]}", sys.stdout)
        if ending:
            self.deliver_now(ending)
        self._deliver(run, new)

    def deliver_now(self, failure: Notification) -> None:
        if self._command:
            self._command.run_now(_as_plain_text(failure))

    def close(self) -> None:
        if self._command:
            self._command.close()

    def _print_new_alerts(self, run: Snapshot) -> list[Alert]:
        # The diagnosis of a run that has diverged repeats its alert.
        diverged = run.diagnosis is not None and run.diagnosis.cause == "nan_loss"
        new = [alert for alert in run.alerts if (run.path, alert.key) not in self._printed]
        new = [
            alert for alert in new if not (diverged and alert.kind == "nan_loss" and alert.end_step is None)
        ]
        self._printed.update((run.path, alert.key) for alert in new)
        for alert in new:
            _print(f"{run.name}: {alert.message}", sys.stdout)
        return new

    def _deliver(self, run: Snapshot, alerts: list[Alert]) -> None:
        if self._command:
            for alert in on_alert.worth_delivering(alerts):
                self._command.run(_as_plain_text(on_alert.of_alert(run, alert)))


def _as_plain_text(notification: Notification) -> Notification:
    return {name: plain(value) if isinstance(value, str) else value for name, value in notification.items()}


def _warn(text: str) -> None:
    _print(f"dmon: {text}", sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    """Unbuffered, so that a full disk or a closed pipe neither ends the watch nor changes the exit code."""
    with contextlib.suppress(OSError):
        os.write(stream.fileno(), (plain(text) + "\n").encode(stream.encoding, "replace"))
