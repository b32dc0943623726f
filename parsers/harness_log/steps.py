"""The harness's step records, which are nearly all of its log, turned into rows."""

import sys
from collections import defaultdict
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from parsers.events import Readings

# Past this, float64 no longer holds every whole number.
MAX_STEP = 1 << 53
# The year 9999, after which a time cannot be shown as a date.
MAX_TIME = 253_400_000_000
# With fewer steps than this, as in one read of a live log, NumPy costs more than it saves.
MANY_STEPS = 8

# Stands for a field that is left out, since NaN is a value that jobs really log.
_ABSENT = -sys.float_info.max


class StepRecord(msgspec.Struct, tag_field="event", tag="step", gc=False):
    """The schema of a `step` record. Each field between `time` and `metrics` is a reading of that name."""

    step: float
    time: float
    loss: float | None = _ABSENT
    lr: float | None = _ABSENT
    grad_norm: float | None = _ABSENT
    tokens: float | None = _ABSENT
    samples: float | None = _ABSENT
    step_s: float | None = _ABSENT
    data_s: float | None = _ABSENT
    wait_s: float | None = _ABSENT
    vram_bytes: float | None = _ABSENT
    ram_bytes: float | None = _ABSENT
    metrics: dict[str, float | None] | None = None


_READINGS = StepRecord.__struct_fields__[2:-1]
_BITS = 1 << np.arange(len(_READINGS))
_pack = msgspec.msgpack.Encoder().encode
# A step's tuple in MessagePack: a byte, each number after a byte of its own, and a byte for no metrics.
_PACKED = np.dtype(
    [("opening", "u1"), ("numbers", [("kind", "u1"), ("value", ">f8")], (2 + len(_READINGS),)), ("nil", "u1")]
)


def in_range(step: Any, time: Any) -> Any:
    """Takes numbers or arrays."""
    return (step >= 0) & (step < MAX_STEP) & (time >= 0) & (time < MAX_TIME)


def as_readings(steps: list[StepRecord], lines: list[int]) -> list[Readings]:
    """One table for each set of fields, less the steps out of range. Each `metrics` must be None."""
    if len(steps) >= MANY_STEPS:
        # Packing is the quickest way from many structs to an array. A null is shorter than a number.
        packed = _pack(list(map(astuple, steps)))
        if (opening := len(packed) - len(steps) * _PACKED.itemsize) > 0:
            return _all_at_once(np.frombuffer(packed, _PACKED, offset=opening)["numbers"]["value"], lines)
    tables: defaultdict[tuple[str, ...], list[tuple[float, ...]]] = defaultdict(list)
    for line, (step, time, *values) in zip(lines, map(astuple, steps), strict=True):
        if in_range(step, time):
            pairs = zip(_READINGS, values, strict=False)
            given = {name: value for name, value in pairs if value is not None and value != _ABSENT}
            tables[tuple(given)].append((step, time, line, *given.values()))
    return [Readings(None, names, np.array(rows)) for names, rows in tables.items()]


def _all_at_once(numbers: np.ndarray, lines: list[int]) -> list[Readings]:
    columns = np.empty((numbers.shape[1] + 1, len(lines)))
    columns[:2], columns[2], columns[3:] = numbers.T[:2], lines, numbers.T[2:]
    if not (valid := in_range(columns[0], columns[1])).all():
        columns = columns[:, valid]
    patterns = _BITS @ (columns[3:] != _ABSENT)
    kinds = dict.fromkeys(patterns.tolist())
    readings = []
    for pattern in kinds:
        given = np.flatnonzero(pattern & _BITS)
        block = (columns if len(kinds) == 1 else columns[:, patterns == pattern])[[0, 1, 2, *given + 3]]
        readings.append(Readings(None, tuple(_READINGS[each] for each in given), block.T))
    return readings
