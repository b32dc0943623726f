"""Matches one line against the signatures, and makes a clue of what it says."""

import math
import re
import signal
from dataclasses import dataclass, replace
from functools import cache

from parsers.clues.clue import Clue
from parsers.clues.signatures import SIGNATURES, TRIGGERS, Signature
from parsers.timestamps import find_stamps, unix_time

_NCCL_LINE = re.compile(r"(?P<host>[A-Za-z0-9][\w.-]{0,80}):(?P<pid>\d{1,9}):\d+ \[\d+\] ")
# Only the default group's numbers are global ranks.
_OWN_RANK = re.compile(r"\[(?:PG (?:ID )?0 [^\]]{0,40}?)?Rank (\d{1,7})\]")
_SIGNAL_WORDS = {
    "Killed": "SIGKILL", "Terminated": "SIGTERM", "Aborted": "SIGABRT", "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS", "Illegal instruction": "SIGILL", "Floating point": "SIGFPE", "Interrupt": "SIGINT",
    "Hangup": "SIGHUP", "User defined signal": "SIGUSR1",
}  # fmt: skip


@dataclass(frozen=True)
class Who:
    rank: int | None = None
    task: int | None = None
    local_rank: int | None = None
    host: str | None = None


def signal_number(name: str | int) -> int | None:
    name = _SIGNAL_WORDS.get(str(name), str(name))
    return int(name) if name.isdecimal() else signal.Signals.__members__.get(name)


@cache
def _compiled() -> tuple[re.Pattern[str], list[tuple[Signature, re.Pattern[str]]]]:
    return re.compile("|".join(map(re.escape, TRIGGERS))), [
        (each, re.compile(each.pattern, re.M)) for each in SIGNATURES
    ]


def match(text: str, in_exception: bool) -> tuple[Signature, dict[str, str]] | None:
    for signature, pattern in _compiled()[1]:
        if (in_exception or signature.alone) and (found := pattern.search(text)):
            return signature, {name: value for name, value in found.groupdict().items() if value}
    return None


def make_clue(
    found: tuple[Signature, dict[str, str]] | None, who: Who, summary: str, line: int, text: str
) -> Clue:
    facts = dict(found[1]) if found else {}

    def number(name: str) -> int | None:
        return int(facts.pop(name)[:12]) if name in facts else None

    clue = Clue(
        found[0].role if found else "own",
        found[0].cause if found else "exception",
        line,
        summary.strip(),
        text,
    )
    rank, task, local = number("rank"), number("task"), number("local")
    nccl, own = _NCCL_LINE.match(summary), _OWN_RANK.search(summary[:200])
    if clue.role == "exit":
        # A launcher speaks of another process, so its own line's marks say nothing of that one.
        who = replace(who, rank=None, local_rank=None)
    clue.rank = next(
        (each for each in (who.rank, rank, int(own[1]) if own else None) if each is not None), None
    )
    clue.task, clue.local_rank = (
        who.task if task is None else task,
        who.local_rank if local is None else local,
    )
    clue.host = facts.pop("host", None) or (nccl["host"] if nccl else who.host)
    clue.pid = number("pid") or (int(nccl["pid"]) if nccl else None)
    sent = signal_number(facts.pop("signal")) if "signal" in facts else None
    clue.code = -sent if sent else number("code")
    clue.fatal = bool(found and found[0].alone and clue.role != "hint")
    clue.facts, clue.time = facts, _time_of(summary)
    return clue


def _time_of(text: str) -> float | None:
    for stamp in find_stamps(text[:200]):
        if stamp.dated:
            time = unix_time(
                *(text[slice(*span)].encode() for span in (stamp.minute, stamp.second, stamp.zone))
            )
            return time if math.isfinite(time) else None
    return None


def has_trigger(text: str) -> bool:
    return bool(_compiled()[0].search(text.lower()))
