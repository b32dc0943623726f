"""Takes each tag's steps, times and values from the records of an event file.

The records of one tag differ only in time, step and value. So one record of each kind is decoded, and
NumPy takes the numbers of all the others from the same places.
"""

import math
from collections.abc import Iterator

import numpy as np

from parsers.events import LINE, Floats
from parsers.tensorboard.tfrecords import (
    HEADER_BYTES,
    SESSION_START,
    TIME_KEY,
    Bytes,
    Indices,
    RecordSplitter,
    find_scalars,
    gather,
)

# The offset and size of each value in a record. None for a damaged record.
_Places = tuple[tuple[int, int], ...] | None

_STEP_KEY = 0x10
# Seven bytes of a varint hold any step below 2^49; a longer one is negative or nonsense.
_MAX_STEP_BYTES = 7


class ScalarReader:
    """Reads a file in any chunks."""

    def __init__(self) -> None:
        self.splitter = RecordSplitter()
        # The time of the first record.
        self.opened = math.nan
        # From `SummaryWriter(purge_step=…)`: what earlier writers logged from this step on is void.
        self.purge_step: float | None = None

    def feed(self, data: bytes) -> dict[str, Floats]:
        """The rows of each tag, in the order of the file. LINE holds a row's place among these records."""
        buffer, starts = self.splitter.feed(data)
        return self._read(buffer, starts) if len(starts) else {}

    def _read(self, buffer: bytes, starts: Indices) -> dict[str, Floats]:
        data = np.frombuffer(buffer + bytes(32), np.uint8)
        begins = starts + HEADER_BYTES
        ends = begins + gather(data, starts, "<u4").astype(np.int64)
        timed = data[begins] == TIME_KEY
        times = np.where(timed, gather(data, begins + 1, "<f8"), np.nan)
        if math.isnan(self.opened):
            self.opened = float(times[0])
        steps, rests = _read_steps(data, begins + 9 * timed)
        lengths = np.where(np.isnan(steps), 0, np.maximum(ends - rests, 0))
        opening = (lengths == len(SESSION_START)).nonzero()[0]
        opening = opening[gather(data, rests[opening], f"S{len(SESSION_START)}") == SESSION_START]
        if self.purge_step is None and len(opening):
            self.purge_step = float(steps[opening[0]])
        tag_numbers: dict[str, int] = {}
        # For each scalar: its tag's number, its record, its place among all scalars, and its value.
        found = []
        for members in _groups(lengths):
            if not (length := int(lengths[members[0]])):
                continue
            for places, alike, tags in _by_layout(data, rests[members], length, tag_numbers):
                records = members[alike]
                self.splitter.damaged += len(records) * (places is None)
                for order, (offset, size) in enumerate(places or ()):
                    with np.errstate(invalid="ignore"):
                        values = gather(data, rests[records] + offset, f"<f{size}").astype(np.float64)
                    found.append((tags[:, order], records, records + order / tags.shape[1], values))
        if not found:
            return {}
        numbers, records, positions, values = map(np.concatenate, zip(*found, strict=True))
        by_tag = np.argsort(numbers * len(starts) + positions, kind="stable")
        numbers, records = numbers[by_tag], records[by_tag]
        rows = np.array([steps[records], times[records], positions[by_tag], values[by_tag]]).T
        firsts, names = np.flatnonzero(np.diff(numbers, prepend=-1)), list(tag_numbers)
        spans = np.column_stack((numbers[firsts], firsts, np.append(firsts[1:], len(rows))))
        in_order = spans[rows[firsts, LINE].argsort()].tolist()
        return {names[number]: rows[first:end] for number, first, end in in_order}


def _by_layout(
    data: Bytes, starts: Indices, length: int, tag_numbers: dict[str, int]
) -> Iterator[tuple[_Places, Indices, Indices]]:
    """Sorts records of one length by where their values lie.

    Gives those places, the records, and for each record the numbers of its tags, which it adds to the dict.
    """
    bodies = gather(data, starts, f"V{length}").view(np.uint8).reshape(-1, length)
    waiting = [np.arange(len(bodies))]
    while waiting:
        members = waiting.pop()
        places = _decode(bodies[members[0]])[0]
        firsts, kind_of = _kinds(bodies[members], places)
        tags = np.zeros((len(firsts), len(places or ())), np.int64)
        # The first record of a kind shows whether the places that were left out are those of its values.
        layouts, layout_of = {places: 0}, np.zeros(len(firsts), np.int64)
        for kind, first in enumerate(members[firsts].tolist()):
            its_places, its_tags = _decode(bodies[first])
            layout_of[kind] = layouts.setdefault(its_places, len(layouts))
            if its_places == places:
                tags[kind] = [tag_numbers.setdefault(tag, len(tag_numbers)) for tag in its_tags]
        alike, *others = _groups(layout_of[kind_of])
        yield places, members[alike], tags[kind_of[alike]]
        waiting += [members[group] for group in others]


def _decode(body: Bytes) -> tuple[_Places, list[str]]:
    try:
        scalars = find_scalars(body.tobytes())
    except ValueError:
        return None, []
    return tuple((offset, size) for _, offset, size in scalars), [tag for tag, _, _ in scalars]


def _kinds(bodies: Bytes, places: _Places) -> tuple[Indices, Indices]:
    """Each kind's first record, and each record's kind. Those of a kind are equal outside these places."""
    masked = np.zeros((len(bodies), -(-bodies.shape[1] // 8) * 8), np.uint8)
    masked[:, : bodies.shape[1]] = bodies
    for offset, size in places or ():
        masked[:, offset : offset + size] = 0
    words = masked.view(np.uint64)
    # Only the words in which records differ are sorted, and mostly that is one.
    words = words[:, (words != words[0]).any(axis=0)]
    order = np.lexsort(words.T) if words.size else np.arange(len(words))
    ordered = words[order]
    is_first = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
    kind_of = np.empty(len(words), np.int64)
    kind_of[order] = is_first.cumsum() - 1
    return order[is_first], kind_of


def _groups(keys: Indices) -> list[Indices]:
    """The positions of each distinct key, rising."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _read_steps(data: Bytes, positions: Indices) -> tuple[Floats, Indices]:
    """Each record's step, which protobuf leaves out when it is 0, and where the rest of the record begins."""
    going = data[positions] == _STEP_KEY
    positions = positions + going
    steps = np.zeros(len(positions))
    for place in range(_MAX_STEP_BYTES):
        if not going.any():
            break
        byte = data[positions]
        steps += (byte & 0x7F) * going * 128.0**place
        positions += going
        going &= byte >= 0x80
    steps[going] = np.nan
    return steps, positions
