"""The harness's error, and its messages."""

import os
from contextlib import suppress


class Refusal(BaseException):
    """The harness cannot go on without a wrong result. The message names the cause and the way out.

    Like SystemExit it is no Exception, so that a script's `except Exception` does not train on past it.
    Logs store this class's name as the error's type, and dmon reads it back.
    """


def notify(message: str, lead: str = "") -> None:
    """One line on standard error, in one write, which is safe in a signal handler and on any thread."""
    with suppress(OSError):
        os.write(2, f"{lead}harness: {message}\n".encode(errors="backslashreplace"))


def interject(message: str) -> None:
    """In the middle of training, when a progress bar may have left its line open."""
    notify(message, "\n")
