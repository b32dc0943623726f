"""Joins many jobs with their logs, and looks into each folder only once for all of them."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from dmon import catalog
from dmon.catalog import Query, RunFiles
from dmon.discovery.find import discover, discover_all
from dmon.discovery.joining.join import join
from dmon.errors import InputError
from dmon.jobs.values import JobLogs
from dmon.slurm.jobs import SlurmJob
from dmon.slurm.log_paths import Folders, announced_in, by_start, log_dirs, own_outputs


class LogMatcher:
    """The logs of these jobs, as the folders are now. A later look takes a new one of these."""

    def __init__(self, jobs: Iterable[SlurmJob], query: Query) -> None:
        self._query, folders = query, Folders()
        jobs = by_start(jobs)
        self._outputs = {job.id: own_outputs(job, folders) for job in jobs}
        self._last_writer = {path: job for job in jobs for path in self._outputs[job.id]}
        self._observed: dict[Path, dict[str, list[RunFiles]]] = {}
        # By folder and kind: for the log of each job that another has continued, that other's.
        self._successors: dict[tuple[Path, str], dict[Path, RunFiles]] = {}
        self._settings: dict[Path, Query] = {}

    def logs_of(self, job: SlurmJob) -> JobLogs:
        found = self._outputs.get(job.id, [])
        outputs = [path for path in found if self._last_writer[path].id == job.id]
        runs = self._observed_runs(job, outputs) or [r for each in discover_all(outputs) for r in each.runs]
        if not runs:
            return JobLogs(replace(self._query, job=job.id), missing=self._why_missing(job, found))
        query = replace(with_settings(self._query, runs[0].path, self._settings), job=job.id)
        own, later = runs[0], None if job.active else self._later_job(job, runs[0])
        if own.kind == "observer" and own.job_id != job.number:
            query = query_for(own, query)
        is_below = job.work_dir is not None and own.path.is_relative_to(job.work_dir)
        query = replace(query, experiment_in=job.work_dir if is_below else own.path.parent)
        return JobLogs(query, tuple(runs), tuple(outputs), continued_by=later)

    def _observed_runs(self, job: SlurmJob, outputs: list[Path]) -> list[RunFiles]:
        """The folders in which the harness or `dmon run` has logged it."""
        if not job.has_started:
            return []
        usual = (run for folder in log_dirs(job) for run in self._observed_in(folder).get(job.number, ()))
        runs = {run.path.resolve(): run for run in usual}
        for folder in announced_in(outputs):
            if folder.resolve() not in runs:
                found = (run for each in self._observed_in(folder).values() for run in each)
                runs |= {folder.resolve(): run for run in found if run.path == folder}
        own = (run for run in runs.values() if job.checked_against(run.modified))
        return sorted(own, key=lambda run: -run.modified)

    def _observed_in(self, folder: Path) -> dict[str, list[RunFiles]]:
        """By job number."""
        if folder not in self._observed:
            by_job = self._observed[folder] = defaultdict(list)
            for run in discover(folder).runs:
                for number in (run.job_ids or [""]) if run.kind == "observer" else ():
                    by_job[number].append(run)
        return self._observed[folder]

    def _later_job(self, job: SlurmJob, own: RunFiles) -> str | None:
        if own.kind == "observer" and own.job_id != job.number:
            return own.job_id
        if (key := (own.path.parent, own.kind)) not in self._successors:
            folder = own.path.parent
            if own.kind == "observer":
                runs = {run.path: run for each in self._observed.get(folder, {}).values() for run in each}
            else:
                beside = [path for path in self._last_writer if path.parent == folder]
                runs = {run.path: run for each in discover_all(beside) for run in each.runs}
            chains = (run.jobs for run in join(tuple(runs.values()), self._query.options))
            self._successors[key] = {part.path: then for jobs in chains for part, then in pairwise(jobs)}
        if (then := self._successors[key].get(own.path)) is None:
            return None
        return writer.id if (writer := self._last_writer.get(then.path)) else then.job_id

    def _why_missing(self, job: SlurmJob, taken: list[Path]) -> str | None:
        if taken:
            return f"Job {self._last_writer[taken[0]].id} has since written to its log, {taken[0]}."
        if not job.has_started or not job.is_batch or job.outputs[:1] == (Path("/dev/null"),):
            return None
        if not job.outputs:
            return f"No log of it was found in {job.work_dir}." if job.work_dir else "No log of it was found."
        path = job.outputs[0]
        # Unlike Path.exists, this raises nothing in a folder that may not be read.
        has_folder, has_file = map(os.path.exists, (path.parent, path))
        if not has_folder:
            return f"The folder of its log, {path.parent}, does not exist here."
        return f"Its log, {path}, {'is unreadable or of another job' if has_file else 'does not exist'}."


def with_settings(query: Query, log: Path, known: dict[Path, Query]) -> Query:
    """With the dmon.toml that lies nearest to this log. One that is damaged must not hide the other jobs."""
    if (folder := log if log.is_dir() else log.parent) not in known:
        try:
            options = catalog.read_options([folder], query.options.patterns)
            known[folder] = replace(
                query, options=options, metric=query.metric or catalog.read_metric([folder])
            )
        except InputError:
            known[folder] = query
    return known[folder]


def query_for(run: RunFiles, query: Query) -> Query:
    """One that opens the run by its own files."""
    paths = [run.path] if run.path.is_dir() else [file.path for file in run.files if file.role != "evidence"]
    return replace(query, paths=tuple(paths), job=None)
