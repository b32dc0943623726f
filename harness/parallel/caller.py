"""Reads the lines and the variables of the script's calling frames."""

import inspect
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from harness import frames

# Of one object's attributes or one dict's entries, so that a large table costs no more than a small one.
MAX_ENTRIES = 64


def script_frames() -> Iterator[FrameType]:
    return (frame for frame in frames.callers() if frames.is_script(frame.f_code.co_filename))


def lines() -> list[str]:
    """Such as `train.py:12`, innermost first."""
    found = list(script_frames()) or [next(frames.callers())]
    return [f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in found]


def line() -> str:
    return lines()[0]


def variables_of(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    scope = frame.f_globals | dict(own)
    # Before Python 3.13 the frame keeps this copy, and its tensors. The script may hold it as `locals()`.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict and sys.getrefcount(own) <= 3:
        own.clear()
    return scope


def variables(depth: int = 0) -> list[tuple[str, Any]]:
    """Names and values, with the attributes and entries of those down to `depth`."""
    pairs = (pair for frame in script_frames() for pair in variables_of(frame).items())
    return members(list({(name, id(value)): (name, value) for name, value in pairs}.values()), depth)


def members(pairs: list[tuple[str, Any]], depth: int) -> list[tuple[str, Any]]:
    if not depth:
        return pairs
    owners = {id(value): value for _, value in pairs if not issubclass(type(value), ModuleType)}.values()
    tables = (o if type(o) is dict else vars(o) if type(o).__dictoffset__ else {} for o in owners)
    inner = [(str(key), value) for table in tables for key, value in islice(table.items(), MAX_ENTRIES)]
    return pairs + members([pair for pair in inner if not pair[0].startswith("__")], depth - 1)
