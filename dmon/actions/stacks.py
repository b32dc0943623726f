"""`dmon stacks`: where every rank of a job stands now, and the JSON that says so."""

import time
from typing import Any

from dmon import catalog
from dmon.catalog import Query
from dmon.catalog.runs import holds_training, nothing_found
from dmon.errors import InputError
from dmon.model.run import Run
from dmon.stacks import search
from dmon.stacks.target import Target, report_or_refuse, take_stacks
from dmon.stacks.values import Look, RankStack, Stack, StackReport

# With less time than this, a healthy node would count as one that does not answer.
SHORTEST_S = 10.0


def of_pid(pid: int, limit_s: float) -> StackReport:
    return report_or_refuse(search.look_at_pid(pid, Look(limit_s)), search.NO_RANK_BELOW.format(pid))


def of_query(query: Query, limit_s: float, notices: list[str]) -> StackReport:
    return take_stacks(find_target(query, notices)[0], limit_s)


def find_target(query: Query, notices: list[str]) -> tuple[Target, Run | None]:
    """With its run, if it has training lines. Of several it takes the latest, and says so in `notices`."""
    catalog.require_paths(query)
    job, target, run = query.slurm.wait_for(query.job), None, None
    with query.progress.looking_in(query.where):
        found = catalog.find(query)
        for files in found.runs:
            job = query.slurm.job(catalog.job_of(query, files))
            opened = catalog.open_run(files, query, "once")
            # A plain log is not read any further: only who writes it matters.
            has_training = holds_training(opened.run, query)
            if opened.run.facts.format == "harness":
                opened.run.refresh(time.time())
                target = Target.of_run(opened.run, opened.snapshot(time.time()), job)
            elif has_training or target is None:
                target = Target.of_files(files, job)
            if has_training:
                run = opened.run
                break
    if target and len(found.runs) > 1 and not job:
        notices.append(f"Looking at {target.name}, the latest in {query.where}. --run NAME picks another.")
    if target is None and job:
        target = Target(f"job {job.id}", job=job)
    # A job that hangs as it starts may have printed nothing at all.
    if target is None and (path := next((path for path in query.paths if path.is_file()), None)):
        target = Target(path.name, (path,), path.stat().st_mtime)
    if target is None:
        raise InputError(nothing_found(query, found))
    return target, run


def stacks_json(report: StackReport) -> dict[str, Any]:
    suspect = report.suspect
    return {
        "v": 1,
        "groups": list(map(_group, report.groups)),
        "suspect": suspect and {"rank": suspect.rank, "host": suspect.host},
        "message": report.headline,
        "origin": report.origin,
        "findings": list(report.findings),
    }


def _group(ranks: tuple[RankStack, ...]) -> dict[str, Any]:
    first = ranks[0]
    fields = ("rank", "host", "pid", "state", "wchan", "gpu_util_pct")
    return {
        "ranks": [rank.rank for rank in ranks],
        "hosts": sorted({rank.host for rank in ranks}),
        "stack": _frames(first.stack),
        "motion": None if first.motion == "unknown" else first.motion,
        "problem": first.problem,
        "processes": [{name: getattr(rank, name) for name in fields} for rank in ranks],
        "workers": [{"pid": w.pid, "state": w.state, "stack": _frames(w.stack)} for w in first.workers],
    }


def _frames(stack: Stack) -> list[dict[str, Any]]:
    return [frame._asdict() for frame in stack]
