"""Takes each tag's steps, times and values from the records of an event file.

The records of one tag differ only in time, step and value. So one record of each kind is decoded, and
NumPy takes the numbers of all the others from the same places.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from parsers.events import LINE, Floats
from parsers.tensorboard.tfrecords import HEADER_BYTES, SESSION_START, RecordSplitter, Scalar, find_scalars

_Bytes = NDArray[np.uint8]
_Indices = NDArray[np.int64]

_TIME_KEY, _STEP_KEY = 0x09, 0x10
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
        return self._read(buffer, np.array(starts, dtype=np.int64)) if starts else {}

    def _read(self, buffer: bytes, starts: _Indices) -> dict[str, Floats]:
        data = np.frombuffer(buffer + bytes(32), np.uint8)
        begins = starts + HEADER_BYTES
        ends = begins + _gather(data, starts, 4).view("<u4")[:, 0]
        timed = data[begins] == _TIME_KEY
        times = np.where(timed, _gather(data, begins + 1, 8).view("<f8")[:, 0], np.nan)
        if math.isnan(self.opened):
            self.opened = float(times[0])
        steps, rests = _read_steps(data, begins + 9 * timed)
        lengths = np.where(np.isnan(steps), 0, ends - rests)
        parts: dict[str, list[Floats]] = defaultdict(list)
        for members in _groups(lengths):
            if lengths[members[0]] <= 0:
                continue
            bodies = _gather(data, rests[members], int(lengths[members[0]]))
            for scalars, alike in self._same_tags(bodies):
                records = members[alike]
                if self.purge_step is None and bodies[alike[0]].tobytes() == SESSION_START:
                    self.purge_step = float(steps[records[0]])
                for order, (tag, offset, size) in enumerate(scalars):
                    stored = bodies[alike, offset : offset + size].view(f"<f{size}")[:, 0]
                    with np.errstate(invalid="ignore"):
                        values = stored.astype(np.float64)
                    position = records + order / len(scalars)
                    parts[tag].append(np.column_stack((steps[records], times[records], position, values)))
        found = {tag: np.concatenate(pieces) for tag, pieces in parts.items()}
        found = {tag: rows[np.argsort(rows[:, LINE], kind="stable")] for tag, rows in found.items()}
        return dict(sorted(found.items(), key=lambda item: item[1][0, LINE]))

    def _same_tags(self, bodies: _Bytes) -> Iterator[tuple[list[Scalar], _Indices]]:
        """Sort records of one length into those that are the same but for their values."""
        waiting = [np.arange(len(bodies))]
        while waiting:
            members = waiting.pop()
            try:
                scalars, damaged = find_scalars(bodies[members[0]].tobytes()), False
            except ValueError:
                scalars, damaged = [], True
            masked = np.zeros((len(members), -(-bodies.shape[1] // 8) * 8), np.uint8)
            masked[:, : bodies.shape[1]] = bodies[members]
            for _, offset, size in scalars:
                masked[:, offset : offset + size] = 0
            words = masked.view(np.uint64)
            same = (words == words[0]).all(axis=1)
            self.splitter.damaged += int(same.sum()) * damaged
            yield scalars, members[same]
            if not same.all():
                # Only a shortcut: records that share a hash are still compared in full.
                factors = np.arange(1, 2 * words.shape[1], 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
                rest, hashes = members[~same], words[~same] @ factors
                waiting += [rest[group] for group in _groups(hashes.view(np.int64))]


def _gather(data: _Bytes, starts: _Indices, length: int) -> _Bytes:
    return sliding_window_view(data, length)[starts]


def _groups(keys: _Indices) -> list[_Indices]:
    """The positions of each distinct key, rising."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _read_steps(data: _Bytes, positions: _Indices) -> tuple[Floats, _Indices]:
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
