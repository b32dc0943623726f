"""Opens the screen on the user's terminal, and closes it when that terminal goes away."""

import gc
import io
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

from dmon.catalog import Query
from dmon.errors import InputError
from dmon.masking import masked

if TYPE_CHECKING:
    from dmon.jobs import Source
    from dmon.live import ReplayOptions

# How often to check that the terminal is still there, for when no SIGHUP comes, as under nohup.
HANG_UP_CHECK_S = 2.0
# A key takes many system calls, and after each the screen may wait this long for the GIL.
SWITCH_S = 0.0002
# A large job's update makes nearly this many objects, which reference counting frees.
GC_EVERY_OBJECTS = 150_000


class _TerminalOutput(io.FileIO):
    """Discards what cannot be written because the terminal has hung up.

    An error would end Textual's writer thread, and the app would then block on that thread's full queue.
    """

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def open_screen(
    query: Query, replay: "ReplayOptions | None" = None, label: str = "", jobs: "Source | None" = None
) -> int:
    """With `jobs`, it opens on their list."""
    _take_keys_from_terminal()
    output = io.BufferedWriter(_TerminalOutput(2, "w", closefd=False))
    sys.__stderr__ = io.TextIOWrapper(output, sys.stderr.encoding, sys.stderr.errors)  # type: ignore[misc]
    # Imported here: a report that is piped somewhere never needs Textual. Imports leave no garbage,
    # and collecting during them would take a fifth of the time to the first frame.
    gc.disable()
    from dmon.live import Monitor
    from tui.screen.app import DmonApp

    gc.freeze()
    gc.set_threshold(GC_EVERY_OBJECTS)
    gc.enable()
    sys.setswitchinterval(SWITCH_S)
    # Under --ascii too, which has set the encoding.
    ascii_only = not sys.stdout.encoding.lower().startswith("utf")
    if jobs or (query.job and not replay):
        from tui.screen.jobs_app import JobsApp

        app: DmonApp = JobsApp(query, jobs, ascii_only)
    else:
        app = DmonApp(Monitor(query, replay), ascii_only, label)

    def exit_if_hung_up() -> None:
        if not os.isatty(0):
            app.exit()

    for signal_number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: app.call_later(app.exit))
    app.call_later(app.set_interval, HANG_UP_CHECK_S, exit_if_hung_up)
    app.run()
    # The screen goes with the app. A terminal that has hung up takes nothing more.
    if not app.return_code and os.isatty(1):
        sys.stdout.writelines(f"{masked(line)}\n" for line in app.verdict())
    return app.return_code or 0


def _take_keys_from_terminal() -> None:
    """Textual reads keys from descriptor 0 and draws on descriptor 2, either of which may be redirected."""
    if not os.isatty(2):
        os.dup2(1, 2)
    if not os.isatty(0):
        try:
            os.dup2(os.open(os.ttyname(1), os.O_RDONLY | os.O_NOCTTY), 0)
        except OSError:
            raise InputError("There is no terminal to read keys from. Try `dmon status`.") from None
