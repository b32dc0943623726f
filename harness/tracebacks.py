"""Describes and prints the script's exceptions, without the harness's frames."""

import sys
import traceback
from types import TracebackType

from harness import frames
from harness.jsonl.secrets import scrub, secrets_in

# An exception's text can hold a whole tensor or data set.
MAX_ERROR_CHARS = 20_000


def describe(error: BaseException, argv: list[str]) -> dict[str, str]:
    """Without the secrets of this command line."""
    summary = traceback.TracebackException(type(error), error, _from_script(error.__traceback__))
    secrets = secrets_in(argv)
    return {
        "type": type(error).__name__,
        "message": scrub(str(summary), secrets)[:MAX_ERROR_CHARS],
        "traceback": scrub("".join(summary.format()), secrets)[-MAX_ERROR_CHARS:],
    }


def show(error: BaseException) -> None:
    """As Python prints one that ends it."""
    error.__traceback__ = _from_script(error.__traceback__)
    sys.excepthook(type(error), error, error.__traceback__)


def _from_script(whole: TracebackType | None) -> TracebackType | None:
    """The traceback from the script's first frame on. A fault of the harness's own keeps all of it."""
    rest = whole
    while rest is not None and frames.is_harness(rest.tb_frame.f_code.co_filename):
        rest = rest.tb_next
    return rest or whole
