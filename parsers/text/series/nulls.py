"""Tells a loss of `null` that stands for NaN, as many JSON writers spell it, from one that was not logged."""

import re

from parsers.text.series.state import LogLine

_VALUE = re.compile(rb'(?<=":) ?(null|NaN|-?Infinity|-?\d[\d.eE+-]*)')
_DIGITS = b"0123456789"
# A program that logs its loss only now and then prints a null before it has this many losses.
_MIN_LOSSES = 2


class NullLosses:
    """A null is NaN in a line that is otherwise like the last line with a loss."""

    def __init__(self) -> None:
        self._is_sparse = False

    def with_nan(self, line: LogLine, last: LogLine | None, readings: int) -> bytes | None:
        """The line's text with NaN for its null loss, or None. `last` is the last of `readings` losses."""
        if self._is_sparse or not last or not last.plan.loss:
            return None
        if _without_values(line.text) != _without_values(last.text):
            return None
        start = last.plan.place(last.plan.loss.span).start
        pairs = list(zip(_VALUE.finditer(line.text), _VALUE.finditer(last.text), strict=False))
        null = next((new for new, old in pairs if old.start(1) == start and new[1] == b"null"), None)
        # An evaluation's line fills other fields, or repeats the step.
        if not null or any(old[1] == b"null" != new[1] for new, old in pairs):
            return None
        if line.plan.count and line.count() == last.count():
            return None
        self._is_sparse = readings < _MIN_LOSSES
        return None if self._is_sparse else line.text[: null.start(1)] + b"NaN" + line.text[null.end(1) :]


def _without_values(text: bytes) -> bytes:
    return _VALUE.sub(b"", text).translate(None, _DIGITS).rstrip(b",")
