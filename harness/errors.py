"""The harness's error, and its messages."""

import os
from contextlib import suppress


class Refusal(BaseException):
    """The harness cannot go on without a wrong result. The message names the cause and the way out.

    Like SystemExit it is no Exception, so that a script's `except Exception` does not train on past it.
    Logs store this class's name as the error's type, and dmon reads it back.
    """


def notify(message: str, ends_bar: bool = False) -> None:
    """One line on standard error, safe in a signal handler. `ends_bar` first ends a progress bar's line."""
    with suppress(OSError):
        os.write(2, b"\n" * ends_bar + f"harness: {message}\n".encode(errors="backslashreplace"))
