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
from tui import arguments
from tui.headline import headline
from tui.text import plain

EXAMPLES = """
  dmon wait logs/ || scancel $SLURM_JOB_ID
  dmon wait logs/ --run gpt --timeout 3600
  dmon wait logs/ --on-alert 'echo "$DMON_ALERT_TEXT" | mail -s dmon "$USER"'
"""
FINISHED, FAILED, HUNG, TIMED_OUT = 0, 1, 3, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_query(parser, several=False)
    parser.add_argument(
        "--timeout", metavar="S", type=arguments.positive, help="give up after this many seconds"
    )
    parser.add_argument(
        "--on-alert",
        metavar="CMD",
        help="a shell command to run for each alert, hang or failure, which gets it in DMON_ALERT_* "
        "variables and as JSON on standard input",
    )


def run(options: argparse.Namespace) -> int:
    query = arguments.query_of(options, live=True)
    hook = AlertCommand(options.on_alert, _remark) if options.on_alert else None
    told: set[object] = set()

    def tell(snapshot: Snapshot) -> None:
        for key, alert in notifications(snapshot).items():
            if key not in told:
                told.add(key)
                _print(alert["text"], sys.stdout)
                if hook:
                    hook.run({name: plain(v) if isinstance(v, str) else v for name, v in alert.items()})

    def tell_alerts(snapshot: Snapshot) -> None:
        # A failure's first sign may be a victim's, and a silence may pass, so they are told once they stand.
        if snapshot.state not in ("failed", "stopped", "silent"):
            tell(snapshot)

    try:
        ended = wait(query, options.timeout, tell_alerts, _remark)
        if ended is None:
            _remark(f"Gave up after {options.timeout:g} s.")
            return TIMED_OUT
        tell(ended)
        if ended.state == "finished":
            _print(f"{ended.name}: {headline(ended)[1]}", sys.stdout)
        return {"finished": FINISHED, "hung": HUNG, "silent": HUNG}.get(ended.state, FAILED)
    except EndedWithoutRun as ending:
        _remark(str(ending))
        return FINISHED if ending.job.state == "COMPLETED" else FAILED
    finally:
        if hook:
            hook.close()


def _remark(text: str) -> None:
    _print(f"dmon: {text}", sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    """Unbuffered, so that a full disk or a closed pipe neither ends the watch nor changes the exit code."""
    with contextlib.suppress(OSError):
        os.write(stream.fileno(), (plain(text) + "\n").encode(stream.encoding, "replace"))
