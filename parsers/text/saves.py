"""Finds the lines of a text log that give both the path and the step of a checkpoint."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from parsers.checkpoint_step import step_named
from parsers.events import PrintedSave

# Longer lines are dumps of settings.
MAX_LINE_BYTES = 600
_VERB = re.compile(r"\bsav(?:(?P<done>ed)|ing)\b", re.IGNORECASE)
_SUBJECT = re.compile(r"checkpoint|ckpt|model|weights|snapshot", re.IGNORECASE)
_NOT_A_SAVE = re.compile(
    r"\b(?:not|no|fail\w*|error|unable|cannot|skip\w*|load\w*|resum\w*|restor\w*|delet\w*|remov\w*|will|be"
    r"|predictions?|samples?|images?|plots?|results?|metrics|config\w*|tokeniz\w*|optimizer)\b(?![\w./-]*[/\d])",
    re.IGNORECASE,
)
_PATH = re.compile(
    r"(?<![^\s'\"=(])(?=\S*[a-zA-Z]{2})[\w.~+@=:/-]*(?:/[\w+@=.-]*\w|\.(?:pth?|ckpt|bin))(?![\w/])"
)
# It names the folder that holds all of its checkpoints.
_MEGATRON = re.compile(r"checkpoint (?:at|from) iteration {1,8}(\d{1,12}) to (\S+)")


def printed_saves(lines: list[bytes], numbers: Sequence[int]) -> Iterator[PrintedSave]:
    """All lines are searched at once, since next to none of them speak of a save."""
    text = b"\n".join(lines)
    if not (places := [found.start() for found in re.finditer(rb"av(?:ed|ing)", text)]):
        return
    ends = list(accumulate(len(line) + 1 for line in lines))
    for index in dict.fromkeys(bisect_right(ends, place) for place in places):
        if len(lines[index]) <= MAX_LINE_BYTES:
            yield from _in_line(lines[index].decode(errors="replace"), numbers[index])


def _in_line(line: str, number: int) -> Iterator[PrintedSave]:
    if not ((verb := _VERB.search(line)) and _SUBJECT.search(line)) or _NOT_A_SAVE.search(line):
        return
    if megatron := _MEGATRON.search(line):
        step = int(megatron[1])
        yield PrintedSave(step, f"{megatron[2].rstrip('/')}/iter_{step:07}", bool(verb["done"]), number)
    elif (path := _PATH.search(line, verb.end())) and (named := step_named(line)) is not None:
        yield PrintedSave(named, path[0], bool(verb["done"]), number)
