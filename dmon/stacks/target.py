"""Takes the stacks of a run: from its log if they are all there, and otherwise from its processes."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from dmon.discovery.files import RunFiles
from dmon.errors import InputError
from dmon.health.results import ENDED
from dmon.model.run import Run
from dmon.model.run_at import RunAt
from dmon.model.timeline import LATEST
from dmon.slurm.jobs import SlurmJob
from dmon.snapshot import Snapshot
from dmon.stacks import search
from dmon.stacks.folding import report_of
from dmon.stacks.logged import logged_report
from dmon.stacks.values import ANSWER_S, Answers, Look, StackReport
from dmon.words import short_host


@dataclass(frozen=True)
class Target:
    """All that is needed of a run. It is made on the thread that reads the run, and can be used on any."""

    name: str
    files: tuple[Path, ...] = ()
    last_write: float = 0.0
    # The job that the log names, and the one that the user has named.
    job_id: str | None = None
    job: SlurmJob | None = None
    # What the observer knows: its stacks, whether the run has ended, and each host's and pid's rank.
    logged: StackReport | None = None
    has_ended: bool = False
    ranks: dict[tuple[str, int], int] = field(default_factory=dict)

    @staticmethod
    def of_files(files: RunFiles, job: SlurmJob | None = None) -> "Target":
        return Target(files.name, tuple(file.path for file in files.files), files.modified, files.job_id, job)

    @staticmethod
    def of_run(run: Run, snapshot: Snapshot, job: SlurmJob | None = None) -> "Target":
        target = replace(Target.of_files(run.files, job), job_id=snapshot.job_id, last_write=run.last_write)
        at = RunAt(run, LATEST, time.time())
        if not at.procs:
            return target
        ranks = {(short_host(proc.host), proc.start.pid): proc.rank for proc in at.alive}
        has_ended = snapshot.state in ENDED and not at.alive
        return replace(target, logged=logged_report(at, snapshot.diagnosis), has_ended=has_ended, ranks=ranks)


def take_stacks(target: Target, limit_s: float = ANSWER_S) -> StackReport:
    logged = target.logged
    if logged and (target.has_ended or not logged.findings):
        return logged
    if target.has_ended:
        raise InputError(f"{target.name} has ended, and its log holds no stacks.")
    try:
        report = report_or_refuse(look_at(target, Look(limit_s)), nothing_found(target, "stacks"))
    except InputError:
        if logged is None:
            raise
        return logged
    return logged if logged and not any(group[0].stack for group in report.groups) else report


def look_at(target: Target, look: Look) -> Answers:
    if target.job:
        answers = search.look_at_job(target.job, look)
    else:
        answers = search.look_at_writers(target.files, target.job_id, target.last_write, look)
    return _with_logged_ranks(answers, target)


def report_or_refuse(answers: Answers, if_nothing: str) -> StackReport:
    report = report_of(answers)
    if not (report.groups or answers.silent):
        raise InputError(" ".join(report.findings) or if_nothing)
    return report


def _with_logged_ranks(answers: Answers, target: Target) -> Answers:
    nodes = []
    for node in answers.nodes:
        ranks = (
            replace(each, rank=target.ranks.get((each.host, each.pid), each.rank)) for each in node.ranks
        )
        nodes.append(replace(node, ranks=tuple(ranks)))
    return replace(answers, nodes=tuple(nodes))


def nothing_found(target: Target, command: str) -> str:
    if target.job:
        return f"Job {target.job.id} runs no Python process of yours that could be a rank."
    return (
        f"No Python process of yours writes {target.name}, here or in a Slurm job. If the job still runs, "
        f"try dmon {command} --job ID, or dmon {command} --pid PID on its host."
    )
