"""The harness's step records, which are nearly all of its log, turned into rows."""

import sys
from collections import defaultdict
from functools import cache
from itertools import compress, count
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from parsers.events import FIRST_VALUE, LINE, STEP, TIME, Floats, Readings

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


def as_readings(records: list[Any], is_step: bytearray, first_line: int) -> list[Readings]:
    """The steps among consecutive records, as one table for each set of fields, less those out of range.

    Each step's `metrics` must be None.
    """
    steps = list(map(astuple, compress(records, is_step)))
    if len(steps) >= MANY_STEPS:
        # Packing is the quickest way from many structs to an array. A null is shorter than a number.
        packed = _pack(steps)
        if (opening := len(packed) - len(steps) * _PACKED.itemsize) > 0:
            numbers = np.frombuffer(packed, _PACKED, offset=opening)["numbers"]["value"]
            return _all_at_once(numbers, np.frombuffer(is_step, np.bool_).nonzero()[0] + first_line)
    tables: defaultdict[tuple[bool, ...], list[tuple[float, ...]]] = defaultdict(list)
    for line, (step, time, *values) in zip(compress(count(first_line), is_step), steps, strict=False):
        if in_range(step, time):
            given = tuple([value is not None and value != _ABSENT for value in values])
            tables[given].append((step, time, line, *compress(values, given)))
    return [Readings(None, _names(given), np.array(rows)) for given, rows in tables.items()]


@cache
def _names(given: tuple[bool, ...]) -> tuple[str, ...]:
    return tuple(compress(_READINGS, given))


def _all_at_once(numbers: np.ndarray, lines: np.ndarray) -> list[Readings]:
    columns = np.empty((numbers.shape[1] + 1, len(lines)))
    columns[:LINE], columns[LINE], columns[FIRST_VALUE:] = numbers.T[:LINE], lines, numbers.T[LINE:]
    if not (
        in_range(*columns[:LINE].min(axis=1).tolist()) and in_range(*columns[:LINE].max(axis=1).tolist())
    ):
        columns = columns[:, in_range(columns[STEP], columns[TIME])]
    given = columns != _ABSENT
    if (given == given[:, :1]).all():
        return [_table(columns, given[:, 0])] if given.size else []
    patterns = _BITS @ given[FIRST_VALUE:]
    kinds = (patterns == pattern for pattern in dict.fromkeys(patterns.tolist()))
    return [_table(columns[:, rows], given[:, rows.argmax()]) for rows in kinds]


def _table(columns: Floats, given: np.ndarray) -> Readings:
    return Readings(None, _names(tuple(given[FIRST_VALUE:].tolist())), columns[given].T)
