"""What the reasoning takes, and what it concludes before that is put into words."""

import signal
from dataclasses import dataclass

from dmon.health.failure.rank_map import RankMap
from parsers.failures.finding import Finding

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class FailureEvidence:
    clues: list[Finding]
    rank_map: RankMap
    # The last step, in words, or None for a job that died before its first.
    reached: str | None
    # Whether the ranks had ever met, and whether the log holds only one rank's output.
    began: bool
    single_rank_log: bool = False


@dataclass(frozen=True)
class Blame:
    cause: str
    ranks: list[int]
    # What those ranks did. With no ranks, it may instead be a clause with a subject of its own.
    why: str
    clues: list[Finding]
    # True where processes of unknown rank did the same.
    widespread: bool = False

    @property
    def has_subject(self) -> bool:
        return not self.ranks and self.why.startswith(("the ", "every ", "rank", "a rank"))


def signal_of(clue: Finding) -> int | None:
    """Shells add 128 to a signal, and Python's `exit(-9)` comes out as 247."""
    code = clue.code or 0
    return -code if code < 0 else code - 128 if 128 < code < 160 else 256 - code if 240 < code < 255 else None
