"""The end of all ranks' output as one list, in which a line that several ranks printed appears once."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dmon.output.file_pane import FilePane
from dmon.output.files import OutputFile
from dmon.output.lines import OutputLine, split_rank

# The lines that are folded, shared out among the files. Each file gets at least a traceback's worth.
FOLDED_LINES, MIN_LINES_PER_FILE = 20_000, 60


@dataclass
class _FoldedLine:
    """A line or a traceback, the ranks that printed it, and its sort key."""

    order: tuple[float, int, int]
    text: str
    ranks: list[int] = field(default_factory=list)


class FoldedPane:
    """A pager's source for the folded output of several files. Its positions are line numbers, from 0."""

    def __init__(self, files: Sequence[OutputFile], most_lines: int = FOLDED_LINES) -> None:
        tails = []
        # Whether any file has earlier lines than those here.
        self.truncated = False
        for file in files:
            with contextlib.suppress(OSError):  # The run's notices name a file that cannot be read.
                pane = FilePane(file)
                lines = pane.before(pane.end, max(most_lines // len(files), MIN_LINES_PER_FILE))
                self.truncated |= bool(lines) and lines[0].start > 0
                tails.append((file.rank, [line.text for line in lines]))
        self.lines = fold(tails)
        self.end = len(self.lines)

    def after(self, position: int, count: int) -> list[OutputLine]:
        return self.lines[position : position + count]

    def before(self, position: int, count: int) -> list[OutputLine]:
        return self.lines[max(position - count, 0) : position]

    def find(self, pattern: re.Pattern[bytes], position: int, backwards: bool = False) -> int | None:
        lines = reversed(self.lines[:position]) if backwards else self.lines[position:]
        return next((line.start for line in lines if pattern.search(line.text.encode().lower())), None)


def fold(files: Iterable[tuple[int | None, list[str]]]) -> list[OutputLine]:
    """Takes each file's rank, if it has one, and its lines.

    The nth time that one rank printed a text is the same line as the nth time that another did. A file's
    other lines go where it printed them: after the last line that it shares, level with the others' own.
    """
    entries: dict[tuple[str, int, int | None], _FoldedLine] = {}
    for number, (file_rank, texts) in enumerate(files):
        times: Counter[tuple[int | None, str]] = Counter()
        keyed = []
        for rank, body in _blocks(file_rank, texts):
            times[rank, body] += 1
            keyed.append(((body, times[rank, body], number if rank is None else None), rank))
        shared = [entries[key].order[0] if key in entries else None for key, _ in keyed]
        # A job's .err is no rank's counterpart of its .out, so it follows it.
        follows = file_rank is None and all(place is None for place in shared)
        places = _places(shared, len(entries) if follows else 0)
        for index, ((key, rank), place) in enumerate(zip(keyed, places, strict=True)):
            entry = entries.setdefault(key, _FoldedLine((place, number, index), key[0]))
            if rank is not None:
                entry.ranks.append(rank)
    lines: list[OutputLine] = []
    for entry in sorted(entries.values(), key=lambda entry: entry.order):
        ranks = tuple(sorted(set(entry.ranks)))
        for text in entry.text.split("\n"):
            lines.append(OutputLine(len(lines), len(lines) + 1, text, ranks))
    return lines


def _blocks(file_rank: int | None, texts: list[str]) -> list[tuple[int | None, str]]:
    """Each line with its rank. A traceback is one piece, so that different ones are not shuffled together."""
    blocks: list[tuple[int | None, list[str]]] = []
    unfinished: dict[int | None, list[str]] = {}
    seen_ranks: set[int | None] = set()
    for text in texts:
        marked, body = split_rank(text)
        rank = marked if file_rank is None else file_rank
        if block := unfinished.get(rank):
            block.append(body)
            if not body.startswith(" "):
                del unfinished[rank]
        else:
            blocks.append((rank, [body]))
            # The end of a file may begin in the middle of a traceback.
            is_cut = rank not in seen_ranks and body.startswith("  ")
            seen_ranks.add(rank)
            if rank is not None and (is_cut or body.startswith("Traceback (most recent call last)")):
                unfinished[rank] = blocks[-1][1]
    return [(rank, "\n".join(block)) for rank, block in blocks]


def _places(shared: list[float | None], first: int) -> list[float]:
    """A place for each line, given the places of those that earlier files have too."""
    places, place = [], first - 1.0
    for known in shared:
        place = place + 1 if known is None else known
        places.append(place)
    limit = float("inf")
    for index in reversed(range(len(shared))):
        known = shared[index]
        limit = limit if known is None else known - 0.5
        places[index] = min(places[index], limit) if known is None else known
    return places
