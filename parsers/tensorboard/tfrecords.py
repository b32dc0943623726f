"""The framing of TensorBoard's event files, and the few protobuf fields that hold a scalar."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# A record is its length, the length's checksum, the data, and the data's checksum.
HEADER_BYTES, FOOTER_BYTES = 12, 4
# Longer records are images, graphs or histograms, and are passed over without being held.
_MAX_SCALAR_RECORD_BYTES = 1 << 20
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


class RecordSplitter:
    """Finds whole records, and the next valid one after damage."""

    def __init__(self) -> None:
        self.damaged = 0
        self._pending = b""
        self._to_skip = 0
        self._resyncing = False
        # By header. A file has few lengths, so nearly no checksum has to be computed.
        self._sizes: dict[bytes, int] = {}

    def feed(self, data: bytes) -> tuple[bytes, list[int]]:
        """A buffer, and where each record that is now whole starts in it."""
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        buffer = self._pending + data[skipped:]
        starts: list[int] = []
        position, end, sizes, resyncing = 0, len(buffer), self._sizes, self._resyncing
        while (body := position + HEADER_BYTES) < end:
            if size := sizes.get(buffer[position:body]):
                resyncing = False
                if position + size > end:
                    break
                starts.append(position)
                position += size
            elif (length := record_length(buffer[position:body])) is None:
                self.damaged += not resyncing
                found, resyncing = _MAYBE_HEADER.search(buffer, position + 1), True
                position = found.start() if found else end - HEADER_BYTES
            elif length <= _MAX_SCALAR_RECORD_BYTES:
                sizes[buffer[position:body]] = HEADER_BYTES + length + FOOTER_BYTES
            else:
                following, resyncing = body + length + FOOTER_BYTES, False
                self._to_skip, position = max(following - end, 0), min(following, end)
        self._pending, self._resyncing = buffer[position:], resyncing
        return buffer, starts


def find_scalars(event: bytes) -> list[Scalar]:
    """Where the scalars lie in an Event message, or in any run of its fields. Raises ValueError on damage."""
    return [scalar for each in _summary_values(event) if (scalar := _scalar(event, *each))]


def first_texts(head: bytes) -> dict[str, bytes]:
    """What `add_text` wrote into a file's first records, by tag."""
    buffer, starts = RecordSplitter().feed(head)
    texts = {}
    for start in starts[:_FIRST_RECORDS]:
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
