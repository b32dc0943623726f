"""Joins the runs of one folder, and names the result."""

import math
import os
from dataclasses import replace

from dmon.discovery.files import JOINED_MARK, RunFile, RunFiles
from dmon.discovery.joining.chains import join_chains
from dmon.discovery.joining.companions import join_companions, join_event_files
from dmon.discovery.joining.sources import ExcerptReader, Experiment, Job, Source, slurm_outputs
from parsers.detect import ReadOptions

# The readings that each end of a file should hold: in a folder of few runs, where one file may be logged
# far more seldom than another, and in a sweep.
_FEW_RUNS, _READINGS_OF_FEW, _READINGS_OF_MANY = 12, 300, 24
# Of the sources that have a metric, the first in this order gives it.
_MOST_EXACT_FIRST = ("tensorboard", "table", "trainer_state", "printed")


def join(runs: tuple[RunFiles, ...], options: ReadOptions, limit_s: float = math.inf) -> list[RunFiles]:
    """Those that nothing joins are returned as they are. Raises `OutOfTime` if parsing takes too long."""
    return list(map(_as_run, _experiments(runs, options, limit_s)))


def join_each_job(
    runs: tuple[RunFiles, ...], options: ReadOptions, limit_s: float = math.inf
) -> list[RunFiles]:
    """As `join`, but each job of a chain is a run, without the sources that span several jobs."""
    alone = []
    for experiment in _experiments(runs, options, limit_s):
        for job in experiment.jobs if experiment.jobs[1:] else ():
            offset, job.lead.evidence, job.lead.resumed_from = job.lead.step_offset, (), None
            for source in job.sources:
                source.step_offset -= offset
        alone += [Experiment([job]) for job in experiment.jobs] if experiment.jobs[1:] else [experiment]
    return list(map(_as_run, alone))


def _experiments(runs: tuple[RunFiles, ...], options: ReadOptions, limit_s: float) -> list[Experiment]:
    reader = ExcerptReader(
        options, _READINGS_OF_FEW if len(runs) <= _FEW_RUNS else _READINGS_OF_MANY, limit_s
    )
    experiments = [Experiment([Job(Source(run, reader))]) for run in runs]
    printed = [Experiment([Job(Source(each, reader))]) for each in filter(None, map(_slurm_output, runs))]
    return join_companions(join_chains(join_event_files(experiments)), printed)


def _slurm_output(run: RunFiles) -> RunFiles | None:
    """`harness.attach` keeps no copy of the output, so only Slurm's file has what the script has printed."""
    if run.kind != "observer" or any(file.role == "output" for file in run.files):
        return None
    entries = slurm_outputs(run)
    files = tuple(RunFile(entry.path) for entry in entries)
    return (
        RunFiles(files[0].path, entries[0].name, files, entries[0].modified, entries=entries)
        if files
        else None
    )


def _note_trainers_checkpoints(experiment: Experiment) -> None:
    """The Trainer does not print where it resumes, but the checkpoint's folder may still be there."""
    folders = [each.files.path for each in experiment.sources if each.files.kind == "trainer_state"]
    for job in (
        job for job in experiment.jobs[1:] if job.lead.resumed_from is None and job.numbered.has_steps
    ):
        step = int(job.numbered.excerpt.main.first - job.numbered.excerpt.main.stride)
        if any(os.path.isdir(folder / f"checkpoint-{step}") for folder in folders):  # noqa: PTH112
            job.lead.resumed_from = step


def _as_run(experiment: Experiment) -> RunFiles:
    first, last = experiment.jobs[0].lead.files, experiment.jobs[-1].lead.files
    if len(experiment.sources) == 1:
        return first
    _note_trainers_checkpoints(experiment)
    jobs = tuple(job.lead.as_part(None) for job in experiment.jobs)
    own = [source.as_part(number) for number, job in enumerate(experiment.jobs) for source in job.companions]
    shared = [source.as_part(None if jobs[1:] else 0) for source in experiment.shared]
    companions = tuple(sorted(own + shared, key=lambda part: _MOST_EXACT_FIRST.index(part.kind)))
    # The current job comes first, so its output is the first to be shown.
    parts = (*reversed(jobs), *companions)
    job_ids = tuple(dict.fromkeys(job_id for part in jobs + companions for job_id in part.job_ids))
    of_last = (part.job_id for part in own if part.of_job == len(jobs) - 1 and part.job_id)
    return replace(
        last,
        path=first.path,
        name=first.name + JOINED_MARK,
        label=first.label,
        files=tuple(file for part in parts for file in part.files),
        entries=tuple(entry for part in parts for entry in part.entries),
        modified=max(part.modified for part in parts),
        job_id=last.job_id or next(of_last, None),
        job_ids=job_ids,
        notices=tuple(dict.fromkeys(notice for part in jobs for notice in part.notices)),
        jobs=jobs,
        companions=companions,
    )
