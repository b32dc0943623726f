"""Collects the evidence of a failure from plain logs: the errors that no later step has shown to be over."""

import re
from dataclasses import replace

from dmon.health.failure.evidence import FailureEvidence, ranks_of, with_role
from dmon.health.failure.rank_map import RankMap
from dmon.model.reading.log_file import LogFile
from dmon.model.run_at import RunAt
from parsers.failures.finding import Finding

# An error in one file is over when another logs a step this much later, by its own time or the file's.
OUTDATED_S = 30.0
# A progress bar is drawn once more after a traceback. A log that ends so has failed once it is this quiet.
LAST_REDRAW_QUIET_S = 60.0
_POD = re.compile(r"[a-z0-9-]+-(?:master|worker|launcher)-\d+")


def evidence_from_text(at: RunAt, finished: bool) -> FailureEvidence | None:
    logs = at.run.logs
    if not any(log.tail.findings for log in logs):
        return None
    stepping = [log for log in logs if log.parsed.last_step_lines[1]]
    findings = [each for log in logs for each in _current_findings(log, stepping, at, finished)]
    if not any(each.role != "hint" or "scale" in each.facts for each in findings):
        return None
    hosts = dict(at.run.hosts)
    for log in logs:
        # Under Kubernetes a pod's log is saved under its name, which is also its host name.
        if (rank := _rank_of(log)) is not None and _POD.fullmatch(stem := log.spec.path.stem):
            hosts[rank] = hosts.get(rank) or stem
    rank_map = RankMap(findings, [each for log in logs for each in log.tail.locations], hosts, at.world_size)
    printed = [each for each in findings if each.role != "exit"]
    is_one_ranks_file = len(logs) == 1 and _rank_of(logs[0]) is not None
    is_filtered = is_one_ranks_file or any(each.local_rank is not None for each in printed)
    single_rank_log = is_filtered and len(ranks_of(printed)) == 1
    return FailureEvidence(findings, rank_map, began=bool(stepping), single_rank_log=single_rank_log)


def since_last_restart(log: LogFile) -> list[Finding]:
    """Copies, which the caller may change."""
    start = _last_line(with_role(log.tail.findings, "restart"))
    return [replace(each, file=str(log.spec.path)) for each in log.tail.findings if each.line > start]


def _last_line(findings: list[Finding]) -> int:
    return max((each.line for each in findings), default=0)


def _current_findings(log: LogFile, stepping: list[LogFile], at: RunAt, finished: bool) -> list[Finding]:
    """A file's findings, without those from which the job has recovered."""
    if log.spec.role == "log" and log.parsed.attempt < max(each.spec.attempt for each in at.run.logs):
        return []
    findings = [] if at.run.trains_on_after(log) else since_last_restart(log)
    before_last, last = log.parsed.last_step_lines
    if last:
        after = [each for each in findings if each.line >= last]
        earlier = findings[: len(findings) - len(after)]
        # Steps that overflow are logged like any others, so the overflows among the last ones all count.
        overflows = [each for each in findings if "scale" in each.facts and each.line < last]
        lasting = overflows if _last_line(overflows) >= max(before_last, last - 2) else []
        findings = lasting + _before_buffered_steps(earlier, after, before_last, at.quiet_s) + after
    elif stepping:
        findings = _not_outdated_by_other_files(log, findings, stepping)
    if finished and not _fails_at_the_end(findings, is_ordered=last > 0, says_so=bool(at.run.facts.outcome)):
        return []
    for error in with_role(findings, "own", "victim", "waiting"):
        if error.rank is None and error.host is None:
            error.rank = _rank_of(log)
    return findings


def _fails_at_the_end(findings: list[Finding], is_ordered: bool, says_so: bool) -> bool:
    """For a job that has done all its steps, or `says_so`. As ranks exit, the rest harmlessly lose peers."""
    faults = [each for each in with_role(findings, "own", "waiting") if each.cause != "rendezvous"]
    exits = with_role(findings, "exit")
    fatal = bool(exits) or any(each.fatal for each in faults)
    return bool(faults) and (any(each.host for each in exits) or (is_ordered and (fatal or not says_so)))


def _before_buffered_steps(
    earlier: list[Finding], after: list[Finding], before_last: int, quiet_s: float
) -> list[Finding]:
    """Errors before the last step that still count: the job died, and then buffered steps were flushed."""
    if with_role(after, "own"):
        return []
    if with_role(after, "exit", "victim", "waiting"):
        # A launcher that reported an exit before those steps has restarted the job since.
        restart = _last_line(with_role(earlier, "exit", "outside"))
        return [each for each in earlier if each.line > restart and (each.fatal or each.line > before_last)]
    recent = [each for each in earlier if each.line > before_last > 0 and each.role != "hint"]
    return recent if quiet_s > LAST_REDRAW_QUIET_S else with_role(recent, "outside")


def _not_outdated_by_other_files(
    log: LogFile, findings: list[Finding], others: list[LogFile]
) -> list[Finding]:
    """For a file without steps, such as a job's .err, beside `others` that have them."""
    is_log = log.spec.role == "log"
    went_on = all(each.role == "hint" for other in others for each in other.findings_after_last_step)
    if is_log and went_on and max(other.last_write for other in others) > log.last_write + OUTDATED_S:
        return []
    since = max(other.parsed.last_time for other in others) - OUTDATED_S
    past = _last_line([each for each in findings if each.time is not None and each.time < since])
    # Slurm's message at the end of an attempt is followed by a few of its effects.
    findings = [each for each in findings if each.line > past] if is_log else findings
    if past and not with_role(findings, "own", "outside", "waiting"):
        return []
    # A bare traceback may be of an error that was caught hours before the job was ended from outside.
    outside = with_role(findings, "outside")
    if outside and not any(each.line < outside[0].line for each in with_role(findings, "exit")):
        return [each for each in findings if each.fatal or each.role != "own"]
    return findings


def _rank_of(log: LogFile) -> int | None:
    """The one rank whose output a file holds, by the file's name, or as the only rank in a pod's log."""
    if log.spec.rank is not None:
        return log.spec.rank
    ranks = list(log.parsed.hosts)
    return ranks[0] if len(ranks) == 1 and _POD.fullmatch(log.spec.path.stem) else None
