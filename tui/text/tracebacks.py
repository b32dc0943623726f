"""Shortens tracebacks and stacks to the space that they are shown in."""

import re

from dmon.snapshot import Evidence
from tui.text.escapes import plain, plain_lines

_FRAME = re.compile(r'(?P<indent> *)File "(?P<path>[^"]*)", line (?P<line>\d+),? in (?P<function>.+)')
_MARKS = re.compile(r" *~*\^[~^]*")


def evidence_lines(evidence: Evidence, limit: int) -> list[str]:
    """The evidence's place, then its text. A long traceback keeps its first line and its end."""
    text = plain_lines(evidence.text)
    if len(text) > limit:
        # The marks under a line of code are the first to go.
        text = [line for line in text if not _MARKS.fullmatch(line)]
    if limit <= 2:
        text = text[-limit:]
    elif len(text) > limit:
        text[1 : 2 - limit] = [f"... {len(text) - limit + 1:,} lines left out"]
    where = evidence.file if evidence.line is None else f"{evidence.file}:{evidence.line}"
    return [plain(where), *(f"  {line}" for line in text)]


def shorten_frame(line: str, width: int) -> str:
    """A frame that is too long loses its folders first, since its file and function matter most."""
    if len(line) <= width or not (frame := _FRAME.fullmatch(line)):
        return line
    parts, place = frame["path"].split("/"), f"{frame['line']} in {frame['function']}"
    shorter = [f"{frame['indent']}{'/'.join(parts[-kept:])}:{place}" for kept in (3, 2, 1)]
    return next((each for each in shorter if len(each) <= width), shorter[-1].lstrip())
