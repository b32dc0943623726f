"""Lines that tie a rank to a host, a process or an address. Most come as a job starts."""
# ruff: noqa: E501

import re
from dataclasses import dataclass

_NAME = r"[A-Za-z][\w.-]{0,80}"
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}"
_FORMS = (
    rf"\b(?:host|node)(?:name)?[ :=]+(?P<host>{_NAME}),? +(?:ip[ :=]+)?\(?(?P<address>{_ADDRESS})",
    rf"(?P<host>{_NAME}):(?P<pid>\d{{1,9}}):\d+ \[\d+\] NCCL INFO (?:\w+ )?comm \S+ rank (?P<rank>\d{{1,7}}) n[rR]anks (?P<world>\d{{1,7}})",
    rf"(?P<host>{_NAME}):\d+:\d+ \[\d+\] NCCL INFO Bootstrap ?: Using \S{{1,30}}:(?P<address>{_ADDRESS})",
    rf"^(?P<host>{_NAME}) .{{0,80}} (?P<address>{_ADDRESS})(?: |$)(?!.*:)",
    rf"(?<![\w_])(?<!local )(?:global[ _])?(?i:rank)[ :=]+(?P<rank>\d{{1,7}})\b.{{0,60}}\b(?i:host(?:name)?)[ :=]+(?P<host>{_NAME})",
    r"\brank(?P<rank>\d{1,7})\[(?P<pid>\d{1,9})\]",
)
_MAY_MATCH = re.compile(rf"NCCL INFO .{{0,20}}(?:comm|Bootstrap)|\d\[\d|[Hh]ost| {_ADDRESS}")


@dataclass(frozen=True)
class ProcessLocation:
    """What one line says of where a process runs."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    address: str | None = None
    world_size: int | None = None


def find_locations(text: str) -> list[ProcessLocation]:
    locations = []
    for line in filter(_MAY_MATCH.search, (line[:400] for line in text.split("\n"))):
        if found := next(filter(None, (re.search(form, line) for form in _FORMS)), None):
            said = found.groupdict()
            rank, pid, world = (int(said[key]) if key in said else None for key in ("rank", "pid", "world"))
            locations.append(ProcessLocation(rank, said.get("host"), pid, said.get("address"), world))
    return locations
