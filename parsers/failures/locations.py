"""Lines that tie a rank to a host, a process, a task or an address. Most come as a job starts."""
# ruff: noqa: E501

import re
from collections.abc import Iterator
from dataclasses import dataclass

from parsers.failures.origins import LineOrigin, OriginReader

_NAME = r"[A-Za-z][\w.-]{0,80}"
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}"
_FORMS = (
    rf"ip=(?P<host>{_ADDRESS}), pid=(?P<pid>\d{{1,9}})\) world_rank=(?P<rank>\d{{1,7}})",
    rf"\b(?:host|node)(?:name)?[ :=]+(?P<host>{_NAME}),? +(?:ip[ :=]+)?\(?(?P<address>{_ADDRESS})",
    rf"(?P<host>{_NAME}):(?P<pid>\d{{1,9}}):\d+ \[\d+\] NCCL INFO (?:\w+ )?comm \S+ rank (?P<rank>\d{{1,7}}) n[rR]anks (?P<world>\d{{1,7}})",
    rf"(?P<host>{_NAME}):\d+:\d+ \[\d+\] NCCL INFO (?:Bootstrap ?: Using|NET/.{{0,200}} OOB) \S{{1,30}}:(?P<address>{_ADDRESS})",
    rf"^(?P<host>{_NAME}) .{{0,80}} (?P<address>{_ADDRESS})(?: |$)(?!.*:)",
    rf"(?<![\w_])(?<!local )(?:global[ _])?(?i:rank)[ :=]+(?P<rank>\d{{1,7}})\b.{{0,60}}\b(?i:host(?:name)?)[ :=]+(?P<host>{_NAME})",
    r"\brank(?P<rank>\d{1,7})\[(?P<pid>\d{1,9})\]",
)
_MAY_MATCH = re.compile(rf"NCCL INFO (?:.{{0,20}}(?:comm|Bootstrap)|NET/)|\d\[\d|[Hh]ost|[ =]{_ADDRESS}")
# DeepSpeed's launcher lists the ranks of each host, whose name may follow a user's.
_RANKS_OF_HOST = re.compile(r"[@'](?P<host>[\w.-]{1,100})': \[(?P<ranks>\d{1,7}(?:, \d{1,7})*)\]")


@dataclass(frozen=True)
class ProcessLocation:
    """What one line says of where a process runs."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    # An address, or another name of the same host.
    address: str | None = None
    world_size: int | None = None
    task: int | None = None


def find_locations(text: str) -> list[ProcessLocation]:
    origins = OriginReader()
    found = (each for line in text.split("\n") for each in _of_line(*origins.split(line[:400]), line))
    return list(dict.fromkeys(found))


def _of_line(origin: LineOrigin, text: str, line: str) -> Iterator[ProcessLocation]:
    if origin.rank is not None or origin.task is not None:
        yield ProcessLocation(origin.rank, origin.host, origin.pid, task=origin.task)
    if "global_rank_mapping=" in text:
        for node in _RANKS_OF_HOST.finditer(line):
            yield from (ProcessLocation(int(rank), node["host"]) for rank in node["ranks"].split(", "))
    elif _MAY_MATCH.search(text) and (
        found := next(filter(None, (re.search(f, text) for f in _FORMS)), None)
    ):
        said = found.groupdict()
        rank, pid, world = (int(said[key]) if key in said else None for key in ("rank", "pid", "world"))
        # NCCL's lines are of the process that prints them. Any other may be about another one.
        is_own = " NCCL INFO " in text
        yield ProcessLocation(
            rank, said.get("host"), pid, said.get("address"), world, origin.task if is_own else None
        )
        if is_own and origin.host not in (None, said["host"]):
            yield ProcessLocation(host=said["host"], address=origin.host)
