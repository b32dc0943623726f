"""Formats ranks, hosts, durations and sizes for messages."""

import math
from collections.abc import Iterable
from itertools import groupby

# A list of ranks is cut after this many ranges, since nobody reads further.
MAX_RANGES = 6
# A century. Only a damaged number gives a longer time.
LONGEST_S = 3.2e9


def rank_ranges(ranks: Iterable[int]) -> str:
    """`0-4, 6, 7`."""
    ordered = sorted(ranks)
    parts: list[tuple[str, int]] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [(f"{run[0]}-{run[-1]}", len(run))] if len(run) > 2 else [(str(rank), 1) for rank in run]
    more = sum(count for _, count in parts[MAX_RANGES:])
    return ", ".join(text for text, _ in parts[:MAX_RANGES]) + (f" and {more:,} more" if more else "")


def ranks_phrase(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2`."""
    ranks = list(ranks)
    return f"rank{'' if len(ranks) == 1 else 's'} {rank_ranges(ranks)}"


def hosts_phrase(hosts: Iterable[str]) -> str:
    """`node01 and node02`."""
    names = sorted(hosts)
    more = [f"{len(names) - MAX_RANGES:,} more"] if len(names) > MAX_RANGES else []
    return listed(names[:MAX_RANGES] + more, "and")


def short_host(host: str) -> str:
    """Slurm gives a host's short name where torchrun gives its full one."""
    return host.split(".")[0]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: list[str], conjunction: str) -> str:
    """`a, b and c`."""
    return f" {conjunction} ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def cut(text: str, width: int) -> str:
    """Without its middle, since names and paths differ at either end."""
    if len(text) <= width:
        return text
    return f"{text[: (width - 1) // 2]}…{text[len(text) - width // 2 :]}"


def duration(seconds: float) -> str:
    if not abs(seconds) < LONGEST_S:
        return "an unknown time"
    whole = round(seconds)
    if whole < 120:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min"
    if whole < 172_800:
        return f"{whole // 3600}h {whole % 3600 // 60:02}m"
    return f"{whole // 86_400:,}d {whole % 86_400 // 3600}h"


def seconds(value: float) -> str:
    """A step's time or a part of it."""
    if round(value, 3) < 1:
        return f"{value * 1000:.{int(value < 0.01)}f} ms"
    return f"{value:,.0f} s" if 100 <= value < 1e9 else f"{value:.3g} s"


def size(count: float) -> str:
    if math.isfinite(count) and round(count / 2**20) < 2**10:
        return f"{count / 2**20:.0f} MiB"
    return f"{count / 2**30:,.1f} GiB"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
