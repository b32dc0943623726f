"""A line of a job's output, and the rank that printed it."""

import re
from typing import NamedTuple

from parsers.lines.prefixes import launcher_prefix, rank_tag

# torch puts a space between this and each line of a traceback.
_TORCH_PREFIX = re.compile(r"\[rank\d+\]:$")


class OutputLine(NamedTuple):
    """One line of a pane, with the positions in that pane at which it begins and ends."""

    start: int
    end: int
    text: str
    # In a folded pane: the ranks that printed it.
    ranks: tuple[int, ...] = ()


def as_shown(raw: bytes) -> str:
    """What a terminal would leave of the line: a progress bar's last redraw, behind its launcher's prefix."""
    text = raw.decode("utf-8-sig", "replace").replace("\0", "").rstrip("\r\n")
    if "\r" not in text:
        return text
    first, *later = text.split("\r")
    last = next((draw for draw in reversed(later) if draw.strip()), None)
    return first if last is None else first[: launcher_prefix(first[:200]).end] + last


def split_rank(text: str) -> tuple[int | None, str]:
    """The rank that a line's marks give, and the line without its launcher's prefix."""
    prefix = launcher_prefix(text[:200])
    body = text[prefix.end :]
    if _TORCH_PREFIX.search(text, 0, prefix.end):
        body = body.removeprefix(" ")
    if prefix.rank:
        return int(text[slice(*prefix.rank)]), body
    # Where a task stands for a node, neither its number nor the local rank is the rank.
    if span := None if prefix.task and prefix.local_rank else prefix.task or prefix.local_rank:
        return int(text[slice(*span)]), body
    tag = rank_tag(body)
    return (int(tag["number"]), text) if tag else (None, text)
