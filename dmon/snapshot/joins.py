"""What a snapshot says of a joined run: its parts, why they were joined, and how its earlier jobs ended."""

from collections.abc import Iterator

from dmon import words
from dmon.discovery.files import RunFiles
from dmon.health.results import ENDED, Verdict
from dmon.health.verdict import judge
from dmon.model.attempt import Attempt
from dmon.model.run import Run
from dmon.model.run_at import RunAt
from dmon.model.timeline import LATEST
from dmon.snapshot.values import RunEvent, RunPart

# An earlier job is judged as it looks this long after its last write, when nothing more can come.
LONG_AFTER_S = 86400.0


def run_parts(files: RunFiles) -> tuple[RunPart, ...]:
    """The jobs, oldest first, and then their other sources."""
    return tuple(
        RunPart(part.name, part.path, part.kind, part.job_id, _why(files, part)) for part in files.parts
    )


def _why(files: RunFiles, part: RunFiles) -> str | None:
    if not part.evidence:
        return None
    reasons = words.listed(list(part.evidence), "and")
    if part in files.jobs:
        return f"Joined {part.name} after {files.jobs[files.jobs.index(part) - 1].name}: it {reasons}."
    owner = "these jobs" if part.of_job is None else files.jobs[part.of_job].name
    return f"Joined {part.name} with {owner}: {reasons}."


class JobEvents:
    """The events at the start and the end of each job of a joined run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._verdicts: dict[Run, tuple[int, Verdict]] = {}

    def notes(self, attempt: Attempt, step: int | None, position: float) -> Iterator[RunEvent]:
        files, job = self._run.files, self._run.job_of(attempt)
        if files.jobs and [attempt.own_number] == [each.number for each in job.own_attempts[:1]]:
            number = [*self._run.earlier_jobs, self._run].index(job)
            own = [
                each
                for each in files.companions
                if each.of_job == number or (each.of_job is None and not number)
            ]
            for text in filter(None, (_why(files, part) for part in [*own, files.jobs[number]])):
                yield RunEvent("note", step or 0, position, text)

    def ending(self, attempt: Attempt, step: int | None, position: float) -> Iterator[RunEvent]:
        """Nothing unless this is the last attempt of an earlier job."""
        if not self.ends_a_job(attempt):
            return
        job = self._run.job_of(attempt)
        if self._verdicts.get(job, (None,))[0] != job.version:
            long_after = RunAt(job, LATEST, job.last_write + LONG_AFTER_S)
            self._verdicts[job] = job.version, judge(long_after, [], None)
        verdict = self._verdicts[job][1]
        who = f"Job {job.files.job_id}" if job.files.job_id else job.files.name
        if found := verdict.diagnosis:
            yield RunEvent(
                "planned" if found.planned else "failure", step, position, f"{who}: {found.message}"
            )
        elif verdict.state in ENDED:
            yield RunEvent("end", step, position, f"{who} {verdict.state}.")
        else:
            yield RunEvent("end", step, position, f"{who} ended. Its log gives no reason.")

    def ends_a_job(self, attempt: Attempt) -> bool:
        job = self._run.job_of(attempt)
        return job is not self._run and attempt.own_number == job.own_attempts[-1].number
