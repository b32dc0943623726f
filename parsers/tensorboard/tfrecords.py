"""The framing of TensorBoard's event files, and the few protobuf fields that hold a scalar."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Indices = NDArray[np.int64]

# A record is its length, the length's checksum, the data, and the data's checksum.
HEADER_BYTES, FOOTER_BYTES = 12, 4
# Longer records are images, graphs or histograms, and are passed over without being held.
_MAX_SCALAR_RECORD_BYTES = 1 << 20
# An event begins with its time.
TIME_KEY = 0x09
_MAYBE_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4}.{4}\x09)", re.DOTALL)

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_EVENT_SUMMARY, _SUMMARY_VALUE = 5, 1
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1, 2, 8
_TENSOR_TYPE, _TENSOR_CONTENT, _TENSOR_FLOATS, _TENSOR_DOUBLES = 1, 4, 5, 6
_TENSOR_STRINGS = 8
# A script writes its settings before it trains.
_FIRST_RECORDS = 8
_TYPE_BYTES = {1: 4, 2: 8}
# What follows the step in the event `session_log { status: START }`.
SESSION_START = b"\x3a\x02\x08\x01"


class Scalar(NamedTuple):
    """Where the value of a tag lies in a record."""

    tag: str
    offset: int
    size: int


# A file has records of few lengths, so nearly no checksum has to be computed.
@lru_cache(maxsize=4096)
def masked_crc(data: bytes) -> int:
    """The CRC-32C of `data`, masked as TFRecord stores it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def record_length(header: bytes) -> int | None:
    """The length that a record's header gives, if its checksum holds."""
    if len(header) < HEADER_BYTES:
        return None
    length, crc = struct.unpack_from("<QI", header)
    return int(length) if crc == masked_crc(header[:8]) else None


def gather(data: Bytes, starts: Indices, dtype: str) -> NDArray[np.generic]:
    """The value of this type that begins at each of these bytes."""
    count = max(len(data) - np.dtype(dtype).itemsize + 1, 0)
    return np.ndarray(count, dtype, data, strides=(1,))[starts]


class RecordSplitter:
    """Finds whole records, and the next valid one after damage."""

    def __init__(self) -> None:
        self.damaged = 0
        self._pending = b""
        self._to_skip = 0
        self._resyncing = False

    def feed(self, data: bytes) -> tuple[bytes, Indices]:
        """A buffer, and where each record that is now whole starts in it."""
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        buffer = self._pending + data[skipped:]
        known_starts, known_ends = _whole_records(np.frombuffer(buffer, np.uint8))
        # Records that follow each other without a gap are taken at once, up to one of these.
        last_before_gap = np.flatnonzero(known_ends != np.append(known_starts[1:], -1))
        starts = [known_starts[:0]]
        position, end = 0, len(buffer)
        while (body := position + HEADER_BYTES) < end:
            length = record_length(buffer[position:body])
            self.damaged += length is None and not self._resyncing
            self._resyncing = length is None
            if length is None:
                found = _MAYBE_HEADER.search(buffer, position + 1)
                position = found.start() if found else end - HEADER_BYTES
                continue
            following = body + length + FOOTER_BYTES
            if length > _MAX_SCALAR_RECORD_BYTES:
                self._to_skip = max(following - end, 0)
            elif following > end:
                break
            elif buffer[body] == TIME_KEY:
                first = known_starts.searchsorted(position)
                last = last_before_gap[last_before_gap.searchsorted(first)]
                starts.append(known_starts[first : last + 1])
                following = int(known_ends[last])
            else:
                starts.append(np.array([position]))
            position = min(following, end)
        self._pending = buffer[position:]
        return buffer, np.concatenate(starts)


def _whole_records(data: Bytes) -> tuple[Indices, Indices]:
    """The start and end of all that looks like a whole event with a time, even within another record."""
    starts = np.flatnonzero(data[HEADER_BYTES:] == TIME_KEY)
    lengths = gather(data, starts, "<u8").astype(np.uint64)
    is_short = lengths <= _MAX_SCALAR_RECORD_BYTES
    starts, sizes = starts[is_short], lengths[is_short].astype(np.int64)
    checksums = np.zeros(sizes.max(initial=0) + 1, np.uint32)
    for size in np.flatnonzero(np.bincount(sizes)).tolist():
        checksums[size] = masked_crc(size.to_bytes(8, "little"))
    ends = starts + sizes + (HEADER_BYTES + FOOTER_BYTES)
    is_whole = (gather(data, starts + 8, "<u4") == checksums[sizes]) & (ends <= len(data))
    return starts[is_whole], ends[is_whole]


def find_scalars(event: bytes) -> list[Scalar]:
    """Where the scalars lie in an Event message, or in any run of its fields. Raises ValueError on damage."""
    return [scalar for each in _summary_values(event) if (scalar := _scalar(event, *each))]


def first_texts(head: bytes) -> dict[str, bytes]:
    """What `add_text` wrote into a file's first records, by tag."""
    buffer, starts = RecordSplitter().feed(head)
    texts = {}
    for start in starts[:_FIRST_RECORDS].tolist():
        body = start + HEADER_BYTES
        event = buffer[body : body + (record_length(buffer[start:body]) or 0)]
        with suppress(ValueError, KeyError):
            for value in (dict(_fields(event, *span)) for span in _summary_values(event)):
                text = dict(_fields(event, *value[_VALUE_TENSOR]))[_TENSOR_STRINGS]
                texts[event[slice(*value[_VALUE_TAG])].decode()] = event[slice(*text)]
    return texts


def _summary_values(event: bytes) -> list[tuple[int, int]]:
    summaries = [span for number, span in _fields(event, 0, len(event)) if number == _EVENT_SUMMARY]
    return [span for at in summaries for number, span in _fields(event, *at) if number == _SUMMARY_VALUE]


def _scalar(event: bytes, start: int, end: int) -> Scalar | None:
    value = dict(_fields(event, start, end))
    place, size = value.get(_VALUE_SIMPLE), 4
    if _VALUE_TENSOR in value:
        tensor = dict(_fields(event, *value[_VALUE_TENSOR]))
        size = _TYPE_BYTES.get(event[tensor[_TENSOR_TYPE][0]], 0) if _TENSOR_TYPE in tensor else 0
        place = tensor.get(_TENSOR_CONTENT) or tensor.get(_TENSOR_FLOATS) or tensor.get(_TENSOR_DOUBLES)
    if _VALUE_TAG not in value or not place or not size or place[1] - place[0] != size:
        return None
    return Scalar(event[slice(*value[_VALUE_TAG])].decode(errors="replace"), place[0], size)


def _fields(message: bytes, position: int, end: int) -> Iterator[tuple[int, tuple[int, int]]]:
    """The number of each field, and the start and end of its value."""
    while position < end:
        key, start = _varint(message, position, end)
        if key & 7 == _VARINT:
            position = _varint(message, start, end)[1]
        elif key & 7 == _BYTES:
            length, start = _varint(message, start, end)
            position = start + length
        elif key & 7 in (_FIXED32, _FIXED64):
            position = start + (4 if key & 7 == _FIXED32 else 8)
        else:
            raise ValueError("unknown wire type")
        if position > end:
            raise ValueError("a field runs past its message")
        if position > start:
            yield key >> 3, (start, position)


def _varint(message: bytes, position: int, end: int) -> tuple[int, int]:
    value = 0
    for index in range(position, min(end, position + 10)):
        value |= (message[index] & 0x7F) << (7 * (index - position))
        if message[index] < 0x80:
            return value, index + 1
    raise ValueError("a number runs past its message")
