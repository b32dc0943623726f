"""Tells which job, and which task of an array, a run belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable

from dmon.catalog.query import Query
from dmon.discovery.files import RunFiles
from dmon.slurm.log_paths import SURE_ID_DIGITS, ids_in


class JobMatcher:
    """Compares runs with the job that `--job` names, by Slurm's answer and by the names of their files."""

    def __init__(self, query: Query) -> None:
        self._query, self._wanted = query, query.job or ""
        self._array = self._wanted.partition("_")[0]
        jobs = query.jobs
        self._by_number = {job.number: job.id for job in jobs if not job.is_array}
        self._by_output = {path: job.id for path, job in query.outputs.items()}
        self._is_single = "_" not in self._wanted and bool(jobs) and not query.tasks
        self._task_name = re.compile(rf"(?<![^._-])0*{re.escape(self._array)}[_.-](\d{{1,7}})(?![^._-])")

    def job_of(self, run: RunFiles) -> str | None:
        """The wanted job's id, or that of one of its tasks. None for another job's run."""
        job_id = self._by_id_or_name(run)
        job = None if self._query.paths else self._query.slurm.last(job_id)
        # Ids are used again, so a job that waits in the queue may have the name of an old log.
        return None if job and not job.has_started and run.modified <= job.asked else job_id

    def _by_id_or_name(self, run: RunFiles) -> str | None:
        of_slurm = (self._by_output.get(file.path.absolute()) for file in run.files if file.role == "log")
        if found := self._by_number.get(run.job_id or "") or next(filter(None, of_slurm), None):
            # The last task's number is also the array's, which the names of all the tasks' files may hold.
            return (self._named_task(run) or found) if run.job_id == self._array else found
        if task := self._named_task(run):
            return task if self._wanted in (task, self._array) else None
        is_named = run.job_id is None and len(self._wanted) >= SURE_ID_DIGITS
        is_own = self._wanted in (ids_in(run.path.name) if is_named else [run.job_id])
        # As in `%x-%j.out`, where the id is too short to be told from a seed unless the user names it.
        is_own |= (
            run.job_id is None and not self._by_number and run.path.name.endswith(f"-{self._wanted}.out")
        )
        return self._wanted if is_own else None

    def _named_task(self, run: RunFiles) -> str | None:
        """The harness logs a task by its own number, and names its folder as squeue names the task."""
        if self._is_single:
            return None
        in_name = run.path.name if run.job_id in (None, self._array) or run.kind == "observer" else ""
        # submitit's 48211_0_log.out is rank 0 of a job outside any array.
        found = self._task_name.search(run.job_id or "") or self._task_name.search(
            re.sub(r"_\d+_log\.", ".", in_name)
        )
        return f"{self._array}_{int(found[1])}" if found else None


def job_of(query: Query, run: RunFiles) -> str | None:
    """The id to ask Slurm about, for a run that `--job` has picked."""
    return JobMatcher(query).job_of(run.current) if query.job and (query.tasks or run.parts) else query.job


def runs_by_task(query: Query, runs: Iterable[RunFiles]) -> dict[str, list[RunFiles]]:
    """The runs of `--job`, under its id or under those of its tasks."""
    matcher, found = JobMatcher(query), defaultdict(list)
    for run in runs:
        if job_id := matcher.job_of(run):
            found[job_id].append(run)
    return found


def names_array(query: Query, runs: Iterable[RunFiles]) -> bool:
    """Whether `--job` means several tasks. `--run` picks one of them."""
    if query.job is None or query.run or "_" in query.job:
        return False
    runs = list(runs)
    return sum(job.count for job in query.tasks_for(runs)) > 1 or len(runs_by_task(query, runs)) > 1
