"""Reads Python stacks, as tracebacks and faulthandler print them."""

import re
from pathlib import PurePath

_FRAME = re.compile(r'File "(?P<file>[^"\n]*)", line (?P<line>\d+),? in (?P<function>\S+)')
_LIBRARY = re.compile(r"[/\\](?:site-packages|dist-packages|python3\.\d+)[/\\]|^<")
_COLLECTIVE = re.compile(
    r"torch[/\\]distributed[/\\]|torch[/\\]nn[/\\]parallel[/\\]|in (?:_engine_run_)?backward\b|"
    r"in (?:all_?reduce|all_?gather\w*|reduce_scatter\w*|barrier|broadcast\w*)\b"
)


def code_location(stack: str | None) -> str | None:
    """`in load_shard (data.py:88)`: the innermost frame of the user's own code, or else of any."""
    if not (frames := _innermost_first(stack)):
        return None
    frame = next((each for each in frames if not _LIBRARY.search(each["file"])), frames[0])
    where = f"{PurePath(frame['file']).name}:{frame['line']}"
    return f"at {where}" if frame["function"] == "<module>" else f"in {frame['function']} ({where})"


def waits_in_collective(stack: str | None) -> bool:
    return any(_COLLECTIVE.search(frame[0]) for frame in _innermost_first(stack)[:1])


def is_in_torch(stack: str | None) -> bool:
    return any("torch" in PurePath(frame["file"]).parts for frame in _innermost_first(stack)[:1])


def is_in_barrier(stack: str | None) -> bool:
    return any(frame["function"].endswith("barrier") for frame in _innermost_first(stack)[:1])


def is_in_synchronize(stack: str | None) -> bool:
    return any(frame["function"] == "synchronize" for frame in _innermost_first(stack)[:1])


def _innermost_first(stack: str | None) -> list[re.Match[str]]:
    frames = list(_FRAME.finditer(stack or ""))
    return frames if "most recent call first" in (stack or "") else frames[::-1]
