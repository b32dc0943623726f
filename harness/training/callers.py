"""Which of the script's lines led to a call."""

import os
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from harness import script

_HARNESS = str(Path(__file__).parents[1]) + os.sep
_TORCH = str(Path(torch.__file__).parent) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def frames() -> Iterator[FrameType]:
    """The calling frames that are not the harness's, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not script.run.__code__:
        if not frame.f_code.co_filename.startswith(_HARNESS):
            yield frame
        frame = frame.f_back


def script_frames() -> Iterator[FrameType]:
    return (frame for frame in frames() if is_script(frame.f_code.co_filename))


def is_package(filename: str) -> bool:
    return "-packages" + os.sep in filename or filename.startswith(_TORCH)


@cache
def is_script(filename: str) -> bool:
    """Whether the user wrote this file, as opposed to installing it."""
    if filename == getattr(sys.modules["__main__"], "__file__", None):
        return True
    return not (is_package(filename) or filename.startswith(("<", _STANDARD, _HARNESS)))


def site() -> int:
    """A number for the whole chain of calls, equal on ranks that are at the same place in the script."""
    return zlib.crc32(repr([(frame.f_code.co_name, frame.f_lineno) for frame in frames()]).encode())


def line() -> str:
    """The script's line, for a message."""
    frame = next(script_frames(), None) or next(frames())
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
