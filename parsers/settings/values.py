"""Turns what a file says of a Python value into a plain one."""

import posixpath
import re
from typing import Any

# Stands for a value that is no setting, such as a function or a tensor.
LEFT_OUT: Any = object()
_WORDS = {"true": True, "false": False, "none": None, "null": None}
# A number with a leading zero, such as 007, is a name.
_WHOLE = re.compile(r"[+-]?(?:0|[1-9]\d{0,18})")
_FRACTION = re.compile(r"[+-]?(?:(?:\d+\.\d*|\.\d+)(?:e[+-]?\d+)?|\d{1,3}e[+-]?\d{1,2})", re.IGNORECASE)


def scalar(text: str) -> Any:
    """A value that is written without quotes."""
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _FRACTION.fullmatch(text) else _WORDS.get(text.lower(), text)


def from_call(name: str, arguments: list[Any]) -> Any:
    """The object that a class makes of its arguments: a path, or an enum or a device by its one value."""
    if name.endswith("Path") and arguments and all(isinstance(each, str) for each in arguments):
        return posixpath.join(*arguments)
    if name.endswith("device") and arguments and all(isinstance(each, str | int) for each in arguments):
        return ":".join(map(str, arguments))
    return arguments[0] if len(arguments) == 1 else LEFT_OUT
