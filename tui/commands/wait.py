"""Watch a run without a screen, until it ends or hangs.

Exit codes: 0 it finished, 1 it failed or was stopped, 2 wrong usage, 3 it hangs, 4 the timeout passed.
"""

import argparse
import contextlib
import os
import sys
from typing import TextIO

from dmon.actions.on_alert import AlertCommand, notifications
from dmon.actions.wait import EndedWithoutRun, wait
from dmon.snapshot import Snapshot
from tui.commands._arguments import add_query, positive, query_of
from tui.text.escapes import plain
from tui.text.summary import headline

EXAMPLES = """
  dmon wait logs/ || exit 1    # in a batch script, this ends the job
  dmon wait logs/ --run gpt --timeout 3600
  dmon wait logs/ --on-alert 'echo "$DMON_ALERT_TEXT" | mail -s dmon "$USER"'
"""
FINISHED, FAILED, HUNG, TIMED_OUT = 0, 1, 3, 4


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
    query = query_of(options, live=True)
    command = AlertCommand(options.on_alert, _warn) if options.on_alert else None
    reported: set[object] = set()

    def report(snapshot: Snapshot) -> None:
        for key, alert in notifications(snapshot).items():
            if key not in reported:
                reported.add(key)
                _print(alert["text"], sys.stdout)
                if command:
                    command.run({name: plain(v) if isinstance(v, str) else v for name, v in alert.items()})

    def report_alerts(snapshot: Snapshot) -> None:
        # The first error may not be the root cause, and a silence may end, so these are reported at the end.
        if snapshot.state not in ("failed", "stopped", "silent"):
            report(snapshot)

    try:
        ended = wait(query, options.timeout, report_alerts, _warn)
        if ended is None:
            _warn(f"Gave up after {options.timeout:g} s.")
            return TIMED_OUT
        report(ended)
        if ended.state == "finished" or (ended.diagnosis and ended.diagnosis.planned):
            _print(f"{ended.name}: {headline(ended)[1]}", sys.stdout)
        return {"finished": FINISHED, "hung": HUNG, "silent": HUNG}.get(ended.state, FAILED)
    except EndedWithoutRun as ending:
        _warn(str(ending))
        return FINISHED if ending.job.state == "COMPLETED" else FAILED
    finally:
        if command:
            command.close()


def _warn(text: str) -> None:
    _print(f"dmon: {text}", sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    """Unbuffered, so that a full disk or a closed pipe neither ends the watch nor changes the exit code."""
    with contextlib.suppress(OSError):
        os.write(stream.fileno(), (plain(text) + "\n").encode(stream.encoding, "replace"))
