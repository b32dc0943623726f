"""Finds a run's label in a part of a rank's log, without decoding the other records."""

import re
from contextlib import suppress

import msgspec

_STEP = re.compile(rb'"event"\s*:\s*"step"')


class _Labelled(msgspec.Struct):
    """The fields that tell an `info` record with a label."""

    event: str
    label: str


def has_step(data: bytes) -> bool:
    return bool(_STEP.search(data))


def last_label(data: bytes) -> str | None:
    for line in reversed(data.splitlines()) if b'"label"' in data else ():
        if b'"label"' in line:
            with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
                record = msgspec.json.decode(line, type=_Labelled)
                if record.event == "info" and record.label.strip():
                    return record.label
    return None
