"""Watch a run without a screen, until it ends or hangs.

Exit codes: 0 it finished, 1 it failed or was stopped, 2 wrong usage, 3 it hangs, 4 the timeout passed.
"""

import argparse
import sys

from dmon.control.hook import Hook, news
from dmon.control.wait import wait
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
    hook = (
        Hook(options.on_alert, lambda text: print(f"dmon: {text}", file=sys.stderr))
        if options.on_alert
        else None
    )
    told: set[object] = set()

    def tell(snapshot: Snapshot) -> None:
        for key, alert in news(snapshot).items():
            if key not in told:
                told.add(key)
                print(plain(alert["text"]), flush=True)
                if hook:
                    hook.tell(alert)

    def tell_alerts(snapshot: Snapshot) -> None:
        # A failure's first sign may be a victim's, so its cause is told only once it stands.
        if snapshot.state not in ("failed", "stopped"):
            tell(snapshot)

    try:
        ended = wait(arguments.query_of(options, live=True), options.timeout, tell_alerts)
        if ended is None:
            print(f"dmon: gave up after {options.timeout:g} s.", file=sys.stderr)
            return TIMED_OUT
        tell(ended)
        if ended.diagnosis is None:
            print(plain(f"{ended.name}: {headline(ended)[1]}"))
        return {"finished": FINISHED, "hung": HUNG, "silent": HUNG}.get(ended.state, FAILED)
    finally:
        if hook:
            hook.close()
