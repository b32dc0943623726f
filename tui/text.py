"""Makes text from a log safe to show: it can neither restyle, retitle nor move anything in a terminal."""

import re

_ESCAPES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b[\]P^_X][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][0-~]"
)
# Controls, marks that turn the direction of text, and the stand-ins for a file name's undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FRAME = re.compile(r' *File "(?P<path>[^"]*)", line (?P<line>\d+),? in (?P<function>.+)')


def plain(text: str) -> str:
    """One line, without escape sequences. Any other control character shows as a replacement mark."""
    if text.isprintable():
        return text
    return _CONTROLS.sub("\ufffd", _ESCAPES.sub("", text).expandtabs(4).replace("\n", " "))


def plain_lines(text: str) -> list[str]:
    return [plain(line.rstrip("\r")) for line in text.rstrip().split("\n")]


def frame_within(line: str, width: int) -> str:
    """A stack's line says most at its end, so one that is too long loses its folders first."""
    if len(line) <= width or not (frame := _FRAME.fullmatch(line)):
        return line
    indent = line[: len(line) - len(line.lstrip(" "))]
    parts = frame["path"].split("/")
    shorter = [
        f"{indent}{'/'.join(parts[-kept:])}:{frame['line']} in {frame['function']}" for kept in (3, 2, 1)
    ]
    return next((each for each in shorter if len(each) <= width), shorter[-1].lstrip())
