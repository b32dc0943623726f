"""Decides whether a file's last line, which has no newline, is whole or was cut off."""

import re
from collections.abc import Sequence

from parsers.text.line.plans import TO_SHAPE

# The lines that a last one is compared with: enough to hold one of each kind in a log's cycle.
RECENT_LINES = 32

_PADDING, _DIGITS = re.compile(rb"[ \t]+"), re.compile(rb"0+")
_LAST_WHOLE_NUMBER = re.compile(rb"(?<![\d.,])\d+$")
_ENDS_IN_A_COUNTER = re.compile(
    rb"(?:step|iter|batch|epoch|update)\w*\W{0,12}\d+$|\d ?/ *\d+$", re.IGNORECASE
)


def is_torn(last: bytes, recent: Sequence[bytes]) -> bool:
    """True if it is the start of a kind of line that the file has just printed."""
    form = _form(last)
    if b"0" not in form:
        return False
    forms = [_form(line) for line in recent]
    if same := next((line for line, its in zip(recent[::-1], forms[::-1], strict=True) if its == form), None):
        # Only the digits of its last number can be missing, as in `step=12` after `step=1200`.
        own, earlier = _LAST_WHOLE_NUMBER.search(last), _LAST_WHOLE_NUMBER.search(same)
        is_a_count = _ENDS_IN_A_COUNTER.search(last[-60:]) or not re.search(rb"[A-Za-z]", last)
        return bool(own and earlier and is_a_count and len(own[0]) < len(earlier[0]))
    # A row may end in empty cells.
    return not last.endswith((b",", b";", b"\t")) and any(each.startswith(form) for each in forms)


def _form(line: bytes) -> bytes:
    """The line without padding, and with one digit for each run of them."""
    return _DIGITS.sub(b"0", _PADDING.sub(b"", line.translate(TO_SHAPE))).replace(b"-0", b"0")
