"""What a command inherits from whoever started it: its streams, its terminal, its locale and signals."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

# What `timeout`, `scancel`, `sbatch --signal`, a closed terminal and a limit on CPU time send.
_ENDING_SIGNALS = (
    *(signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGXCPU),
)


def replace_closed_streams() -> None:
    """A daemon may start a command with its output closed. What it prints is then discarded."""
    # Otherwise the next file to be opened would become one of the three standard descriptors.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", errors="replace", closefd=False)


def flush_or_discard_output() -> None:
    """Python's own flush at exit would report a closed pipe or a full disk, and change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def can_draw_screen() -> bool:
    return moves_cursor(sys.stdout)


def moves_cursor(stream: TextIO) -> bool:
    """Whether it is a terminal, and not a dumb one."""
    return stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def asks_for_c_locale() -> bool:
    """Python writes UTF-8 in that locale, and sets LC_CTYPE to match, so the encoding does not tell."""
    variables = ("LC_ALL", "LANG") if sys.flags.utf8_mode else ("LC_ALL", "LC_CTYPE", "LANG")
    return next(filter(None, map(os.environ.get, variables)), None) in ("C", "POSIX")


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Turns a fatal signal into an exit with the shell's code for it, so that temporary files are removed."""
    fatal = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def leave(number: int, _: object) -> None:
        # `timeout` signals twice, and the second must not cut the exit short.
        received.append(number)
        if len(received) == 1:
            sys.exit(128 + number)

    for number in fatal:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in () if received else fatal:
            signal.signal(number, signal.SIG_DFL)
