"""Tells the script's stack frames from those of packages and of the harness."""

import ast
import linecache
import os
import runpy
import sys
import sysconfig
import threading
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

# This file must stay in the package's top folder.
_HARNESS = str(Path(__file__).parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# The innermost frames say where a rank is, and deep recursion must not swell every record.
MAX_FRAMES = 60
Call = tuple[CodeType, int, int]  # A frame's code, line and instruction.


def is_harness(filename: str) -> bool:
    return filename.startswith(_HARNESS) or filename in ("<frozen runpy>", runpy.__file__)


def is_package(filename: str) -> bool:
    """Whether the file is an installed package's, or torch's in a build from source."""
    return "-packages" + os.sep in filename or filename.startswith(sys.modules["torch"].__path__[0] + os.sep)


@cache
def is_script(filename: str) -> bool:
    """Whether the user wrote this file, as opposed to installing it."""
    if filename == getattr(sys.modules["__main__"], "__file__", None):
        return True
    return not (is_package(filename) or filename.startswith(("<", _STANDARD_LIBRARY, _HARNESS)))


def callers() -> Iterator[FrameType]:
    """The calling frames that are not the harness's, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_HARNESS):
            yield frame
        # Above these stand only the code that runs the script, or the parent of a forked process.
        name = frame.f_code.co_name
        if name == "_bootstrap" or (name == "<module>" and frame.f_globals.get("__name__") == "__main__"):
            return
        frame = frame.f_back


def frames_of(thread: int | None) -> Iterator[FrameType]:
    """Innermost first, as they stand when the first is taken. A background thread uses `stack_of`."""
    top = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
    return takewhile(bool, accumulate(chain[Any](top, repeat("f_back")), getattr))


def stack_of(thread: int | None) -> Iterator[Call]:
    """Innermost first. Taking the first reads all in one native call, during which the thread cannot run.

    A held frame keeps its variables alive: a loader's iterator would end late, and on this rank alone.
    """
    # One flat list, since a tuple for each frame could start a garbage collection, which can release the GIL.
    flat = chain.from_iterable(map(attrgetter("f_code", "f_lineno", "f_lasti"), frames_of(thread)))
    return zip(*[chain[Any].from_iterable(map(list, [flat]))] * 3, strict=True)


def all_calls() -> Iterator[Call]:
    """Of every thread. They are listed in one native call too, since that call holds their frames."""
    return chain.from_iterable(map(stack_of, list(chain.from_iterable(starmap(sys._current_frames, [()])))))


def main_stack_text() -> str:
    stack = list(stack_of(threading.main_thread().ident))[:MAX_FRAMES]
    return format_stack((code.co_filename, line, code.co_name) for code, line, _ in stack)


def callers_in(module: str) -> Iterator[FrameType]:
    return (frame for frame in callers() if frame.f_globals.get("__name__") == module)


def call_site() -> int:
    """Equal on ranks that are at the same line of the script. Any edit changes it, so it is never a seed."""
    return zlib.crc32(repr([(frame.f_code.co_name, frame.f_lineno) for frame in callers()]).encode())


@cache
def syntax_tree(filename: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # The file was edited while the job ran.
        return ast.Module([], [])


def format_stack(frames: Iterable[tuple[str, object, str]]) -> str:
    """Files, lines and functions, innermost first, as a traceback prints them and without the harness's."""
    lines, is_hidden = [], False  # No source file is read, since its disk may be the very thing that hangs.
    for file, line, name in frames:
        # The harness's decorators put a frame of the standard library's above each of their calls.
        is_hidden = is_harness(file) or (is_hidden and file.endswith(("/contextlib.py", "/functools.py")))
        if not is_hidden:
            lines.append(f'  File "{file}", line {line}, in {name}\n')
    return "".join(reversed(lines))
