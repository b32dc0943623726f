"""Made-up TensorBoard event files."""

import random
import struct
from collections.abc import Callable
from functools import cache

from parsers.tensorboard.tfrecords import masked_crc

_random = random.Random(0)


@cache
def _header(length: int) -> bytes:
    return struct.pack("<QI", length, masked_crc(struct.pack("<Q", length)))


def event_file(steps: int, scalars: int, loss: Callable[[int], float] = float) -> bytes:
    """Scalars as torch's SummaryWriter lays them out, less the checksum of the data."""
    tags = [b"train/loss", *(b"train/metric_%d" % index for index in range(1, scalars))]
    frames = [b"\x2a%c\x0a%c\x0a%c%b\x15" % (len(tag) + 9, len(tag) + 7, len(tag), tag) for tag in tags]
    records = []
    for step in range(1, steps + 1):
        groups = [(step >> shift) & 0x7F for shift in range(0, step.bit_length(), 7)]
        opening = struct.pack("<BdB", 0x09, 1.75e9 + step, 0x10) + bytes(
            [*(g | 0x80 for g in groups[:-1]), groups[-1]]
        )
        for frame in frames:
            event = (
                opening + frame + struct.pack("<f", loss(step) if frame is frames[0] else _random.random())
            )
            records.append(_header(len(event)) + event + bytes(4))
    return b"".join(records)
