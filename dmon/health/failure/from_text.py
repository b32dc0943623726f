"""Gathers the case of a job that ran without the harness: the clues that nothing has overtaken."""

import re
from dataclasses import replace

from dmon.health.failure.evidence import FailureEvidence
from dmon.health.failure.rank_map import RankMap
from dmon.model.reading.log_file import LogFile
from dmon.model.run_at import RunAt
from parsers.failures.finding import Finding

# An error in one file is overtaken when another logs a step this much later, by its own time or the file's.
OVERTAKEN_S = 30.0
# A progress bar is drawn once more after a traceback. A log that ends so is believed once it is this quiet.
LAST_REDRAW_QUIET_S = 60.0
_POD = re.compile(r"[a-z0-9-]+-(?:master|worker|launcher)-\d+")


def evidence_from_text(at: RunAt, finished: bool, reached: str | None) -> FailureEvidence | None:
    logs = at.run.logs
    if not any(log.tail.clues for log in logs):
        return None
    stepping = [log for log in logs if log.parsed.last_step_lines[1]]
    clues = [clue for log in logs for clue in _standing(log, stepping, at, finished)]
    if not any(clue.role != "hint" or "scale" in clue.facts for clue in clues):
        return None
    hosts = dict(at.run.hosts)
    for log in logs:
        # Under Kubernetes a pod's log is saved under its name, which is also its host name.
        if (rank := _rank_of(log)) is not None and _POD.fullmatch(stem := log.spec.path.stem):
            hosts[rank] = hosts.get(rank) or stem
    rank_map = RankMap(clues, (place for log in logs for place in log.tail.places), hosts, at.world_size)
    voices = {clue.rank for clue in clues if clue.role != "exit"} - {None}
    single_rank_log = len(voices) == 1 and (
        (len(logs) == 1 and _rank_of(logs[0]) is not None)
        or any(c.local_rank is not None and c.role != "exit" for c in clues)
    )
    return FailureEvidence(clues, rank_map, reached, began=bool(stepping), single_rank_log=single_rank_log)


def since_fresh_start(log: LogFile) -> list[Finding]:
    clues = log.tail.clues
    start = max([clue.line for clue in clues if clue.role == "restart"], default=0)
    return [replace(clue, file=str(log.spec.path)) for clue in clues if clue.line > start]


def _standing(log: LogFile, stepping: list[LogFile], at: RunAt, finished: bool) -> list[Finding]:
    if log.spec.role == "log" and log.parsed.attempt < max(each.spec.attempt for each in at.run.logs):
        return []
    clues = since_fresh_start(log)
    before_last, last = log.parsed.last_step_lines
    after = [clue for clue in clues if clue.line >= last]
    if last:
        # Steps that overflow are logged like any others, so the overflows among the last ones all stand.
        overflows = [clue for clue in clues if "scale" in clue.facts and clue.line < last]
        lasting = overflows if overflows and overflows[-1].line >= max(before_last, last - 2) else []
        clues = lasting + _overtaken_by_buffers(clues, after, before_last, at.quiet_s) + after
    elif stepping:
        clues = _not_overtaken_elsewhere(log, clues, stepping)
    if finished and not _fails_in_last_act(clues, is_ordered=last > 0, says_so=bool(at.run.facts.outcome)):
        return []
    rank = _rank_of(log)
    return [
        replace(c, rank=rank)
        if c.rank is None and c.role in ("own", "victim", "waiting") and c.host is None
        else c
        for c in clues
    ]


def _fails_in_last_act(clues: list[Finding], is_ordered: bool, says_so: bool) -> bool:
    """For a job that has done all its steps, or `says_so`.

    As ranks leave, the rest lose their peers, harmlessly.
    """
    faults = [clue for clue in clues if clue.role in ("own", "waiting") and clue.cause != "rendezvous"]
    summarised = any(clue.role == "exit" and clue.host for clue in clues)
    fatal = any(clue.fatal for clue in faults) or any(clue.role == "exit" for clue in clues)
    return bool(faults) and (summarised or (is_ordered and (fatal or not says_so)))


def _overtaken_by_buffers(
    clues: list[Finding], after: list[Finding], before_last: int, quiet_s: float
) -> list[Finding]:
    """Errors from before the last step that still count: the job died, and the steps after them
    were old ones.
    """
    earlier = clues[: len(clues) - len(after)]
    if any(clue.role == "own" for clue in after):
        return []
    if any(clue.role in ("exit", "victim", "waiting") for clue in after):
        # A launcher that reported an exit before those steps has restarted the job since.
        restart = max([clue.line for clue in earlier if clue.role in ("exit", "outside")], default=0)
        return [clue for clue in earlier if clue.line > restart and (clue.fatal or clue.line > before_last)]
    lately = [clue for clue in earlier if clue.line > before_last > 0]
    return [
        clue
        for clue in lately
        if clue.role != "hint" and (quiet_s > LAST_REDRAW_QUIET_S or clue.role == "outside")
    ]


def _not_overtaken_elsewhere(log: LogFile, clues: list[Finding], stepping: list[LogFile]) -> list[Finding]:
    """For a file without steps, such as a job's .err, beside one that has them."""
    went_on = [
        each
        for each in stepping
        if not any(c.role != "hint" and c.line >= each.parsed.last_step_lines[1] for c in each.tail.clues)
    ]
    if (
        log.spec.role == "log"
        and went_on == stepping
        and max(each.last_write for each in stepping) > log.last_write + OVERTAKEN_S
    ):
        return []
    last_time = max(each.parsed.last_time for each in stepping)
    past = max(
        [clue.line for clue in clues if clue.time is not None and clue.time < last_time - OVERTAKEN_S],
        default=0,
    )
    # Slurm's last words on an attempt are followed by a few of its effects.
    clues = [clue for clue in clues if clue.line > past] if log.spec.role == "log" else clues
    if past and not any(clue.role in ("own", "outside", "waiting") for clue in clues):
        return []
    # A bare traceback may be of an error that was caught hours before the job was ended from outside.
    outside = next((clue for clue in clues if clue.role == "outside"), None)
    if outside and not any(clue.role == "exit" and clue.line < outside.line for clue in clues):
        return [clue for clue in clues if clue.fatal or clue.role != "own"]
    return clues


def _rank_of(log: LogFile) -> int | None:
    """The one rank whose output a file holds, by its name or by its only greeting beside other such files."""
    if log.spec.rank is not None:
        return log.spec.rank
    greeted = list(log.parsed.hosts)
    return greeted[0] if len(greeted) == 1 and _POD.fullmatch(log.spec.path.stem) else None
