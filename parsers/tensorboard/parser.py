"""The parser of event files.

The records of one tag differ only in time, step and value. So one record of each kind is decoded, and
NumPy takes the numbers of all the others from the same places.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from parsers import names
from parsers.events import FIRST_VALUE, LINE, Damaged, Event, Facts, Floats, Notice, Readings, Reparse
from parsers.formats import FORMATS, meaning_in_any_log
from parsers.tensorboard.tfrecords import HEADER_BYTES, RecordSplitter, Scalar, find_scalars
from parsers.vocabulary import MAX_METRICS, TOO_MANY_METRICS, Meaning, key_of, plain_name

_Bytes = NDArray[np.uint8]
_Indices = NDArray[np.int64]

_TIME_KEY, _STEP_KEY = 0x09, 0x10
# Seven bytes of a varint hold any step below 2^49; a longer one is negative or nonsense.
_MAX_STEP_BYTES = 7
_SKIPPED_TAGS = re.compile("|".join(tag for each in FORMATS for tag in each.skipped_tags))


class TensorBoardParser:
    """Gives a series for each tag. Where tags have the same meaning, the highest priority takes it."""

    def __init__(self) -> None:
        # For each name in `names`, the priority and the tag that has it. It survives a rewind.
        self._holders: dict[str, tuple[int, str]] = {}
        self.rewind()

    def rewind(self) -> None:
        self._splitter = RecordSplitter()
        self._meanings: dict[str, Meaning | None] = {}

    def finish(self) -> list[Event]:
        return []

    def feed(self, data: bytes) -> list[Event]:
        buffer, starts = self._splitter.feed(data)
        found = self._read(buffer, np.array(starts, dtype=np.int64)) if starts else {}
        new = [tag for tag in found if tag not in self._meanings]
        if self._name(new):
            return [Reparse()]
        events: list[Event] = []
        for tag, rows in found.items():
            if meaning := self._meanings.get(tag):
                meaning.convert(rows[:, FIRST_VALUE])
                events.append(Readings(None, (meaning.name,), rows))
        if events:
            events.append(Facts(format="tensorboard", step_unit="step"))
        if len(self._meanings) > MAX_METRICS:
            events.append(Notice(TOO_MANY_METRICS))
        if self._splitter.damaged:
            events.append(Damaged(self._splitter.damaged))
            self._splitter.damaged = 0
        return events

    def _name(self, tags: list[str]) -> bool:
        """Give new tags their names. True if one takes the meaning of a tag that has given readings."""
        meanings = {tag: _meaning(tag) for tag in tags}
        for tag, meaning in meanings.items():
            if meaning and meaning.name in names.ALL:
                priority, holder = self._holders.setdefault(meaning.name, (meaning.priority, tag))
                if meaning.priority > priority:
                    self._holders[meaning.name] = meaning.priority, tag
                    if holder in self._meanings:
                        return True
        for tag, meaning in meanings.items():
            holds = meaning and self._holders.get(meaning.name, (0, ""))[1] == tag
            if holds or not meaning:
                self._meanings[tag] = meaning
            elif len(self._meanings) <= MAX_METRICS:
                self._meanings[tag] = Meaning(plain_name(tag)) if len(self._meanings) < MAX_METRICS else None
        return False

    def _read(self, buffer: bytes, starts: _Indices) -> dict[str, Floats]:
        """The rows of each tag, tags and rows in the order of the file."""
        data = np.frombuffer(buffer + bytes(32), np.uint8)
        begins = starts + HEADER_BYTES
        ends = begins + _gather(data, starts, 4).view("<u4")[:, 0]
        timed = data[begins] == _TIME_KEY
        times = np.where(timed, _gather(data, begins + 1, 8).view("<f8")[:, 0], np.nan)
        steps, rests = _read_steps(data, begins + 9 * timed)
        lengths = np.where(np.isnan(steps), 0, ends - rests)
        parts: dict[str, list[Floats]] = defaultdict(list)
        for members in _groups(lengths):
            if lengths[members[0]] <= 0:
                continue
            bodies = _gather(data, rests[members], int(lengths[members[0]]))
            for scalars, alike in self._same_tags(bodies):
                records = members[alike]
                for order, (tag, offset, size) in enumerate(scalars):
                    stored = bodies[alike, offset : offset + size].view(f"<f{size}")[:, 0]
                    with np.errstate(invalid="ignore"):
                        values = stored.astype(np.float64)
                    position = records + order / len(scalars)
                    parts[tag].append(np.column_stack((steps[records], times[records], position, values)))
        found = {tag: np.concatenate(pieces) for tag, pieces in parts.items()}
        found = {tag: rows[np.argsort(rows[:, LINE], kind="stable")] for tag, rows in found.items()}
        found = dict(sorted(found.items(), key=lambda item: item[1][0, LINE]))
        for rows in found.values():
            rows[:, LINE] = np.nan
        return found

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
            self._splitter.damaged += int(same.sum()) * damaged
            yield scalars, members[same]
            if not same.all():
                # Only a shortcut: records that share a hash are still compared in full.
                factors = np.arange(1, 2 * words.shape[1], 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
                rest, hashes = members[~same], words[~same] @ factors
                waiting += [rest[group] for group in _groups(hashes.view(np.int64))]


def _meaning(tag: str) -> Meaning | None:
    key = key_of(tag)
    return None if _SKIPPED_TAGS.fullmatch(key) else meaning_in_any_log(key)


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
