"""Matches one line against the signatures, and makes a `Finding` of it."""

import re
import signal
from functools import cache, lru_cache, partial

from parsers.failures.finding import Finding
from parsers.failures.origins import LineOrigin
from parsers.failures.signatures import SIGNATURES, TRIGGERS, Signature
from parsers.lines.timestamps import first_time

# A signature, and its named groups.
SignatureMatch = tuple[Signature, dict[str, str]]

_compiled = cache(partial(re.compile, flags=re.MULTILINE))
_NCCL_LINE = re.compile(r"(?P<host>[A-Za-z0-9][\w.-]{0,80}):(?P<pid>\d{1,9}):\d+ \[\d+\] ")
# Only the default group's numbers are global ranks.
_OWN_RANK = re.compile(r"\[(?:PG (?:ID )?0 [^\]]{0,40}?)?Rank (\d{1,7})\]")
# An error that names its own rank and node, as Megatron's do, and syslog's name for the host of a kernel.
_OWN_HOST = re.compile(
    r"(?:: Rank \d{1,7}\b.{0,200}?[,.] node:? |^.{0,40}\d\d:\d\d\S{0,20} (?=\S{1,80} kernel: ))"
    r"([A-Za-z][\w.-]{0,80}\w)"
)
_SIGNAL_WORDS = {
    "Killed": "SIGKILL", "Terminated": "SIGTERM", "Aborted": "SIGABRT", "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS", "Illegal instruction": "SIGILL", "Floating point": "SIGFPE", "Interrupt": "SIGINT",
    "Hangup": "SIGHUP", "User defined signal": "SIGUSR1",
}  # fmt: skip


def signal_number(name: str | int) -> int | None:
    name = _SIGNAL_WORDS.get(str(name), str(name))
    return int(name) if name.isdecimal() else signal.Signals.__members__.get(name)


def has_trigger(text: str) -> bool:
    return any(map(text.lower().__contains__, TRIGGERS))


@lru_cache(maxsize=256)
def match(text: str, in_exception: bool) -> SignatureMatch | None:
    """The first signature that matches. Outside an exception, only a line with a trigger word is tried.

    Ranks that die together print the same lines, so results are cached, and must not be changed.
    """
    if in_exception or has_trigger(text):
        for signature in SIGNATURES:
            if (in_exception or signature.alone) and (found := _compiled(signature.pattern).search(text)):
                return signature, {name: value for name, value in found.groupdict().items() if value}
    return None


def make_finding(found: SignatureMatch, origin: LineOrigin, summary: str, line: int, text: str) -> Finding:
    signature, facts = found[0], dict(found[1])

    def number(name: str, default: int | None = None) -> int | None:
        return int(facts.pop(name)[:12]) if name in facts else default

    if signature.role == "exit":
        # A launcher reports on another process, so the prefix of its own line says nothing of that one.
        origin = origin._replace(rank=None, local_rank=None, pid=None)
    nccl, own = _NCCL_LINE.match(summary), _OWN_RANK.search(summary[:200])
    rank = number("rank", int(own[1]) if own else None)
    sent = signal_number(facts.pop("signal")) if "signal" in facts else None
    finding = Finding(signature.role, signature.cause, line, summary.strip(), text, facts=facts)
    finding.rank = rank if origin.rank is None else origin.rank
    finding.task, finding.local_rank = number("task", origin.task), number("local", origin.local_rank)
    named = facts.pop("host", None) or (own_host[1] if (own_host := _OWN_HOST.search(summary)) else None)
    finding.host = named or (nccl["host"] if nccl else origin.host)
    finding.pid = number("pid") or (int(nccl["pid"]) if nccl else origin.pid)
    finding.code = -sent if sent else number("code")
    finding.fatal, finding.time = signature.alone and signature.role != "hint", first_time(summary[:200])
    return finding
