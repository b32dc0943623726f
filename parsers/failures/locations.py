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
    r"\bprocess (?P<pid>\d{1,9}) spawned with command: .*--local_rank=(?P<local>\d{1,4})",
    r"\brank(?P<rank>\d{1,7})\[(?P<pid>\d{1,9})\]",
)
_MAY_MATCH = re.compile(
    rf"NCCL INFO (?:.{{0,20}}(?:comm|Bootstrap)|NET/)|\d\[\d|[Hh]ost|spawned|[ =]{_ADDRESS}"
)
# What a process says of itself, in any order.
_RANK = re.compile(r"(?i)(?<![\w-])(?<!local )(?<!node )(?:global[ _])?rank[ :=]{1,2}(\d{1,7})\b")
_HOST = re.compile(rf"(?i)(?<![\w-])(?<!master )(?:host(?:name)?[ :=]+|node(?:name)?(?:=|: ))({_NAME}\w)")
_PID = re.compile(r"(?i)\bpid[ :=]{1,2}(\d{1,9})")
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
    local_rank: int | None = None


def find_locations(text: str) -> list[ProcessLocation]:
    origins = OriginReader()
    found = (each for line in text.split("\n") for each in _of_line(*origins.split(line[:400]), line))
    return list(dict.fromkeys(found))


def _of_line(origin: LineOrigin, text: str, line: str) -> Iterator[ProcessLocation]:
    if origin.rank is not None or origin.task is not None:
        yield ProcessLocation(origin.rank, origin.host, origin.pid, task=origin.task)
    if "global_rank_mapping=" in text:
        for node in _RANKS_OF_HOST.finditer(line):
            host = None if node["host"] == "localhost" else node["host"]
            yield from (ProcessLocation(int(rank), host) for rank in node["ranks"].split(", "))
        return
    if _MAY_MATCH.search(text) and (found := next(filter(None, (re.search(f, text) for f in _FORMS)), None)):
        yield from _of_form(found.groupdict(), origin, is_own=" NCCL INFO " in text)
    # vLLM numbers its own workers.
    if (named := _RANK.search(text)) and "Worker rank=" not in line:
        on, pid = _HOST.search(text), _PID.search(text)
        if on or pid:
            yield ProcessLocation(int(named[1]), on[1] if on else origin.host, int(pid[1]) if pid else None)


def _of_form(said: dict[str, str], origin: LineOrigin, is_own: bool) -> Iterator[ProcessLocation]:
    """NCCL's lines are of the process that prints them. Any other may be about another one."""
    rank, pid, world, local = (int(said[k]) if k in said else None for k in ("rank", "pid", "world", "local"))
    host = said.get("host", None if local is None else origin.host)
    yield ProcessLocation(rank, host, pid, said.get("address"), world, origin.task if is_own else None, local)
    if is_own and origin.host not in (None, host):
        yield ProcessLocation(host=host, address=origin.host)
