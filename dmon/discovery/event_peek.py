"""Reads the two ends of an event file, to tell what it logs and when without reading all of it."""

from functools import lru_cache

from dmon.discovery.walk import FileEntry
from dmon.follow import read_at
from parsers.tensorboard.skim import EventSummary, LoggedAt, skim_events

# A few steps of most jobs. The larger sizes are for a loss behind a graph, images or each layer's norms.
_SIZES = (8 << 10, 256 << 10, 8 << 20)


@lru_cache(maxsize=1 << 12)
def peek_events_start(entry: FileEntry) -> EventSummary:
    """The file's start, up to its loss if that is in reach."""
    for size in _SIZES:
        summary = skim_events(_read(entry, 0, size))
        # A tag that has come twice shows that a whole step was read.
        has_a_step = any(first.step != last.step for first, last in summary.spans.values())
        if size >= entry.size or (has_a_step and (summary.loss_tag() or size > _SIZES[0])):
            break
    return summary


@lru_cache(maxsize=1 << 12)
def peek_last(entry: FileEntry, tag: str) -> LoggedAt:
    """The last reading in reach of a tag that the file's start has."""
    for size in (size for size in _SIZES if entry.size > _SIZES[0]):
        if span := skim_events(_read(entry, max(entry.size - size, 0), size)).spans.get(tag):
            return span[1]
    return peek_events_start(entry).spans[tag][1]


def _read(entry: FileEntry, offset: int, size: int) -> bytes:
    try:
        return read_at(entry.path, offset, min(size, entry.size))
    except OSError:
        # The model's reader reports why it cannot be read.
        return b""
