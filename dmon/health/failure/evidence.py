"""The input and the result of the search for a root cause, and queries on findings."""

from collections.abc import Iterable
from dataclasses import dataclass

from dmon.health.failure.rank_map import RankMap
from parsers.failures.finding import Finding
from parsers.failures.signatures import FindingRole


@dataclass(frozen=True)
class FailureEvidence:
    """The errors and exits at the end of a job's logs, and what is known of its ranks."""

    findings: list[Finding]
    rank_map: RankMap
    # Whether training had begun, and whether the log holds only one rank's output.
    began: bool
    single_rank_log: bool = False


@dataclass(frozen=True)
class RootCause:
    """A cause, the ranks at fault and the findings that show it, from which a diagnosis is written."""

    cause: str
    ranks: list[int]
    # What those ranks did, or with `of_job` a whole clause about the job, in which no rank is blamed.
    what: str
    findings: list[Finding]
    of_job: bool = False
    # True where several processes of unknown rank did the same.
    widespread: bool = False
    # In place of the cause's usual advice.
    advice: str | None = None


def with_role(findings: Iterable[Finding], *roles: FindingRole) -> list[Finding]:
    return [each for each in findings if each.role in roles]


def ranks_of(findings: Iterable[Finding]) -> list[int]:
    return sorted({each.rank for each in findings if each.rank is not None})


def signal_of(finding: Finding) -> int | None:
    """Shells add 128 to a signal, and Python's `exit(-9)` comes out as 247."""
    code = finding.code or 0
    return -code if code < 0 else code - 128 if 128 < code < 160 else 256 - code if 240 < code < 255 else None
