"""Reads Python stacks, as tracebacks and faulthandler print them."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

_FRAME = re.compile(r'File "(?P<file>[^"\n]*)", line (?P<line>\d{1,9}),? in (?P<function>\S+)')
_LIBRARY = re.compile(r"[/\\](?:site-packages|dist-packages|python3\.\d+t?|torchinductor_[^/]*)[/\\]|^<")
# The harness is in a checkout as often as in site-packages.
_HARNESS = re.compile(
    r"/harness/(?:(?:rank|follow|observe|parallel|checkpoint|files|store)/|(?:patching|imports|__main__)\.py)"
)
_TORCH = re.compile(r"(?:^|/)torch/")
_COLLECTIVE_FILE = re.compile(r"torch[/\\]distributed[/\\]|torch[/\\]nn[/\\]parallel[/\\]")
_COLLECTIVE_FUNCTION = re.compile(
    r"(?:(?:_engine_run_)?backward|all_?reduce|all_?gather\w*|reduce_scatter\w*|barrier|broadcast\w*)\b"
)


class Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: int
    function: str


def frames_of(stack: str | None) -> tuple[Frame, ...]:
    """Innermost first."""
    frames = tuple(Frame(file, int(line), function) for file, line, function in _FRAME.findall(stack or ""))
    return frames if "most recent call first" in (stack or "") else frames[::-1]


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file)) or is_harness(file)


def is_harness(file: str) -> bool:
    return bool(_HARNESS.search(file))


def is_torch(file: str) -> bool:
    return bool(_TORCH.search(file))


def is_collective(frame: Frame) -> bool:
    return bool(_COLLECTIVE_FILE.search(frame.file) or _COLLECTIVE_FUNCTION.match(frame.function))


def own_frame(frames: Sequence[Frame]) -> Frame:
    """The innermost frame of the user's own code, or else of any."""
    return next((each for each in frames if not is_library(each.file)), frames[0])


def location(frames: Sequence[Frame]) -> str:
    """`in load_shard (data.py:88)`."""
    frame = own_frame(frames)
    where = f"{PurePath(frame.file).name}:{frame.line}"
    return f"at {where}" if frame.function == "<module>" else f"in {frame.function} ({where})"


def code_location(stack: str | None) -> str | None:
    return location(frames) if (frames := frames_of(stack)) else None


def is_in_users_code(stack: str | None) -> bool:
    return any(not is_library(frame.file) for frame in frames_of(stack))


def waits_in_collective(stack: str | None) -> bool:
    return any(map(is_collective, frames_of(stack)[:1]))


def is_in_torch(stack: str | None) -> bool:
    return any(is_torch(frame.file) for frame in frames_of(stack)[:1])


def is_in_barrier(stack: str | None) -> bool:
    return any(frame.function.endswith("barrier") for frame in frames_of(stack)[:1])


def is_in_synchronize(stack: str | None) -> bool:
    return any(frame.function == "synchronize" for frame in frames_of(stack)[:1])
