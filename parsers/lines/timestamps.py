"""Dates and times in a line. One without a zone is taken as UTC; one without a year gives no time."""

import math
import re
from datetime import datetime, timezone
from functools import lru_cache

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = "|".join(_MONTHS)
_STAMP = re.compile(
    rf"""
    (?<![\d.])
    (?P<minute>
      (?:(?P<dated>\d{{4}}[-/.]\d\d[-/.]\d\d|\d\d/\d\d/\d{{4}}|\d\d[-\ /](?:{_MONTH})[-\ /]\d{{4}}|\d{{8}})
        |\d\d[-/.]\d\d[-/.]\d\d(?:\d\d)?|\d\d[-/]\d\d|\b[IWEF]\d{{3,4}}|(?:{_MONTH})\ [\ \d]?\d)
      (?:[T_-]|,?\ {{1,2}})\d\d:\d\d)
    (?::(?P<second>\d\d(?:[.,]\d{{1,9}})?))?
    (?P<zone>Z\b|\ ?[+-]\d\d:?\d\d\b|\ [AP]M\b)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Far quicker than that pattern.
_CLOCK = re.compile(r":(?<=\d\d:)\d\d")
# The groups of a stamp that `unix_time` takes.
STAMP_PARTS = ("minute", "second", "zone")


def find_stamps(line: str) -> list[re.Match[str]]:
    """Every timestamp of a line, in order. Only one with the group `dated` gives a time."""
    return list(_STAMP.finditer(line)) if _CLOCK.search(line) else []


def first_time(line: str) -> float | None:
    """The time of a line's first dated stamp."""
    stamp = next((each for each in find_stamps(line) if each["dated"]), None)
    time = unix_time(*((stamp[part] or "").encode() for part in STAMP_PARTS)) if stamp else math.nan
    return time if math.isfinite(time) else None


def unix_time(minute: bytes, second: bytes, zone: bytes) -> float:
    """The time that a dated stamp's parts give, or NaN for a date that does not exist."""
    return _start_of_minute(minute, zone) + float(second.replace(b",", b".") or 0)


@lru_cache(maxsize=256)
def _start_of_minute(minute: bytes, zone: bytes) -> float:
    *date, hour, minutes = re.findall(rf"\d+|{_MONTH}", minute.decode("latin-1").lower())
    if len(date) == 1:
        date = [date[0][:4], date[0][4:6], date[0][6:]]
    elif date[1] in _MONTHS:
        date = [date[2], _MONTHS.index(date[1]) + 1, date[0]]
    elif len(date[2]) == 4:
        # Month first, as Hugging Face's scripts and Nanotron print it, unless that cannot be.
        date = [date[2], *(date[:2] if int(date[0]) <= 12 else date[1::-1])]
    zone = zone.strip().upper().replace(b":", b"")
    hours = int(hour) % 12 + 12 * (zone == b"PM") if zone.endswith(b"M") else int(hour)
    east = int(zone[:3]) * 3600 + int(zone[:1] + zone[3:]) * 60 if len(zone) == 5 else 0
    try:
        year, month, day = map(int, date)
        return datetime(year, month, day, hours, int(minutes), tzinfo=timezone.utc).timestamp() - east
    except ValueError:
        return math.nan
