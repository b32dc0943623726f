"""Lines that tie a rank to a host, a process or an address. Most come as a job starts."""

import re

from parsers.clues.clue import Place

_NAME = r"[A-Za-z][\w.-]{0,80}"
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}"
_PATTERNS = tuple(
    map(
        re.compile,
        (
            rf"(?P<host>{_NAME}):(?P<pid>\d{{1,9}}):\d+ \[\d+\] NCCL INFO (?:\w+ )?comm \S+ rank (?P<rank>\d{{1,7}}) n[rR]anks (?P<world>\d{{1,7}})",
            rf"(?P<host>{_NAME}):\d+:\d+ \[\d+\] NCCL INFO Bootstrap ?: Using \S{{1,30}}:(?P<address>{_ADDRESS})",
            rf"^(?P<host>{_NAME}) .{{0,80}} (?P<address>{_ADDRESS})(?: |$)(?!.*:)",
            rf"(?<![\w_])(?<!local )(?:global[ _])?(?i:rank)[ :=]+(?P<rank>\d{{1,7}})\b.{{0,60}}\b(?i:host(?:name)?)[ :=]+(?P<host>{_NAME})",
            r"\brank(?P<rank>\d{1,7})\[(?P<pid>\d{1,9})\]",
        ),
    )
)
_WORTH_A_LOOK = re.compile(rf"NCCL INFO .{{0,20}}(?:comm|Bootstrap)|\d\[\d|[Hh]ost| {_ADDRESS}")
_HOST_AND_ADDRESS = re.compile(
    rf"\b(?:host|node)(?:name)?[ :=]+(?P<host>{_NAME}),? +(?:ip[ :=]+)?\(?(?P<address>{_ADDRESS})"
)


def find_places(text: str) -> list[Place]:
    places = []
    for line in filter(_WORTH_A_LOOK.search, (line[:400] for line in text.split("\n"))):
        if found := next(
            filter(None, (pattern.search(line) for pattern in (_HOST_AND_ADDRESS, *_PATTERNS))), None
        ):
            said = found.groupdict()
            rank, pid, world = (
                int(said[name]) if name in said else None for name in ("rank", "pid", "world")
            )
            places.append(Place(rank, said.get("host"), pid, said.get("address"), world))
    return places
