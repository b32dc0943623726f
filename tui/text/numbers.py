"""Formats numbers, sizes and times. An unknown value is a dash."""

import math
import time

from dmon import words

UNKNOWN = "-"
_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def number(value: float | None) -> str:
    """Four significant digits, with trailing zeros, so that a column keeps its width."""
    if value is None:
        return UNKNOWN
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value == 0 or 1e-3 <= abs(value) < 1000:
        return f"{value:#.4g}".rstrip(".")
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.2e}"


def short(value: float | None, digits: int = 3) -> str:
    """With a suffix, as in `41.8k`."""
    if value is None or not math.isfinite(value) or abs(value) >= 1e15:
        return number(value)
    value = float(f"{value:.{digits}g}")
    scale, suffix = next(((scale, suffix) for scale, suffix in _SUFFIXES if abs(value) >= scale), (1, ""))
    return f"{value / scale:.{max(digits, 3)}g}{suffix}"


def whole(value: float | None) -> str:
    return UNKNOWN if value is None or not math.isfinite(value) else f"{value:,.0f}"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None or not math.isfinite(share) else f"{share:.0%}"


def size(count: float | None) -> str:
    return UNKNOWN if count is None or not math.isfinite(count) else words.size(count)


def size_of(used: float | None, total: float | None) -> str:
    """As in `61.2/79.6 GiB`, with a question mark for the part that is unknown."""
    part, whole = (size(count).replace(UNKNOWN, "?") for count in (used, total))
    if whole == "?":
        return UNKNOWN if part == "?" else part.replace(" ", "/? ")
    return f"{part.removesuffix(whole[-4:])}/{whole}"


def clock(seconds: float) -> str:
    """A length of time as `1:02:03`."""
    minutes, second = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes}:{second:02}"


def time_of_day(when: float) -> str:
    """With the date, unless it is today."""
    moment = time.localtime(when)
    return time.strftime("%H:%M" if moment[:3] == time.localtime()[:3] else "%b %d %H:%M", moment)
