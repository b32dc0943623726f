"""Collects the evidence of a failure from plain logs."""

from dataclasses import replace

from dmon.health.failure.evidence import ERRORS, FailureEvidence, ranks_of, with_role
from dmon.health.failure.nodes import is_pod
from dmon.health.failure.rank_map import RankMap
from dmon.health.failure.recovery import (
    fails_at_the_end,
    last_line,
    standing_among_steps,
    standing_beside_steps,
)
from dmon.model.reading.log_file import LogFile
from dmon.model.run_at import RunAt
from parsers.failures.finding import Finding
from parsers.failures.locations import ProcessLocation


def evidence_from_text(at: RunAt, finished: bool) -> FailureEvidence | None:
    logs = at.run.logs
    if not any(log.tail.findings for log in logs):
        return None
    stepping = [log for log in logs if log.parsed.last_step_lines[1]]
    findings = [each for log in logs for each in _current_findings(log, stepping, at, finished)]
    pods = [pod for log in logs if (pod := _pod_of(log))]
    findings = [each for each in findings if not _is_another_jobs(each, pods)]
    if not any(each.role != "hint" or "scale" in each.facts for each in findings):
        return None
    places = [each for log in logs for each in log.tail.locations]
    places += [ProcessLocation(_rank_of(log), pod) for log in logs if (pod := _pod_of(log))]
    rank_map = RankMap(findings, places, dict(at.run.hosts), at.world_size)
    printed = [each for each in findings if each.role != "exit" and not each.relayed]
    is_one_ranks_file = len(logs) == 1 and _rank_of(logs[0]) is not None
    is_filtered = is_one_ranks_file or any(each.local_rank is not None for each in printed)
    single_rank_log = is_filtered and len(ranks_of(printed)) == 1
    return FailureEvidence(findings, rank_map, began=bool(stepping), single_rank_log=single_rank_log)


def since_last_restart(log: LogFile) -> list[Finding]:
    """Copies, which the caller may change."""
    start = last_line(with_role(log.tail.findings, "restart"))
    return [replace(each, file=str(log.spec.path)) for each in log.tail.findings if each.line > start]


def _current_findings(log: LogFile, stepping: list[LogFile], at: RunAt, finished: bool) -> list[Finding]:
    """A file's findings, without those from which the job has recovered."""
    if log.spec.role == "log" and log.parsed.attempt < max(each.spec.attempt for each in at.run.logs):
        return []
    findings = [] if at.run.trains_on_after(log) else since_last_restart(log)
    if log.parsed.last_step_lines[1]:
        findings = standing_among_steps(log, findings, at, finished)
    elif stepping:
        findings = standing_beside_steps(log, findings, stepping)
    if finished and not fails_at_the_end(log, findings, at):
        return []
    rank, pod = _rank_of(log), _pod_of(log)
    for each in findings:
        if each.host is None and not each.relayed:
            each.rank = rank if each.rank is None and each.role in ERRORS else each.rank
            each.host = pod
    return findings


def _pod_of(log: LogFile) -> str | None:
    """Under Kubernetes a pod's log is saved under its name, which is also its host name.

    A launcher's pod prints the output of all the others.
    """
    stem = log.spec.path.stem
    return stem if is_pod(stem) and "-launcher-" not in stem else None


def _is_another_jobs(finding: Finding, pods: list[str]) -> bool:
    """A listing of pods holds those of every job in the namespace."""
    if not pods or not finding.host or not is_pod(finding.host):
        return False
    return (
        finding.host.rsplit("-", 2)[0] not in {pod.rsplit("-", 2)[0] for pod in pods} and finding.rank is None
    )


def _rank_of(log: LogFile) -> int | None:
    """The one rank whose output a file holds, by the file's name, or as the only rank in a pod's log."""
    if log.spec.rank is not None:
        return log.spec.rank
    ranks = list(log.parsed.hosts)
    return ranks[0] if len(ranks) == 1 and _pod_of(log) else None
