"""Makes text from a log safe to show: it cannot restyle a terminal, retitle it or move its cursor."""

import contextlib
import re
import sys

_ESCAPES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b[\]P^_X][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][0-~]"
)
# Control characters, text direction marks, and the surrogates for a file name's undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line, without escape sequences. Any other control character shows as a replacement mark."""
    if text.isprintable():
        return text
    return _CONTROLS.sub("\ufffd", _ESCAPES.sub("", text).expandtabs(4).replace("\n", " "))


def plain_lines(text: str) -> list[str]:
    return [plain(line.rstrip("\r")) for line in text.rstrip().split("\n")]


def warn(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"dmon: {plain(text)}", file=sys.stderr)
