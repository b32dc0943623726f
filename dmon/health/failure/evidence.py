"""The input and the result of the search for a root cause, and queries on findings."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from dmon.health.failure.rank_map import RankMap
from parsers.failures.finding import Finding
from parsers.failures.signatures import FindingRole

ERRORS: tuple[FindingRole, ...] = ("own", "victim", "waiting")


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
    # True where several processes did the same, or may have.
    widespread: bool = False
    # In place of the cause's usual advice.
    advice: str | None = None
    # The host at fault, where the ranks and the findings do not give it.
    host: str | None = None


def with_role(findings: Iterable[Finding], *roles: FindingRole) -> list[Finding]:
    return [each for each in findings if each.role in roles]


def ranks_of(findings: Iterable[Finding]) -> list[int]:
    return sorted({each.rank for each in findings if each.rank is not None})


def are_on_several_hosts(findings: Iterable[Finding]) -> bool:
    return len({each.host for each in findings} - {None}) > 1


def follows(finding: Finding, other: Finding) -> bool:
    if finding.file == other.file:
        return finding.line > other.line
    return finding.time is not None and other.time is not None and finding.time > other.time


def is_reported_late(error: Finding) -> bool:
    """A scheduler reports an OOM kill or an eviction only when the job is over, however early it happened."""
    is_from_scheduler = re.search(
        "srun|oom.kill|OOMKilled|memory limit|^Message: | Evicted |OUT_OF_MEMORY", error.summary
    )
    return error.cause in ("host_oom", "disk_full") and bool(is_from_scheduler)


def signal_of(finding: Finding) -> int | None:
    """Shells add 128 to a signal, and Python's `exit(-9)` comes out as 247."""
    code = finding.code or 0
    return -code if code < 0 else code - 128 if 128 < code < 160 else 256 - code if 240 < code < 255 else None
