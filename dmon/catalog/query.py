"""The options by which a command line names its runs."""

import threading
from dataclasses import dataclass, field
from pathlib import Path

from dmon.model.headline import MetricChoice
from dmon.slurm.jobs import JobWatch, SlurmJob
from dmon.slurm.log_paths import log_paths, readable
from parsers.detect import ReadOptions

DEFAULT_PATH = "logs"


@dataclass(frozen=True)
class Query:
    """The paths and options that pick runs and say how to read them."""

    paths: tuple[Path, ...]
    run: str | None = None
    job: str | None = None
    hang_after: float | None = None
    options: ReadOptions = field(default_factory=ReadOptions)
    metric: MetricChoice | None = None
    slurm: JobWatch = field(default_factory=JobWatch, compare=False)
    # Set once standard input, where that is a path, has nothing more to give.
    input_ended: threading.Event = field(default_factory=threading.Event, compare=False)

    @property
    def slurm_job(self) -> SlurmJob | None:
        """What Slurm last said of `job`. It is asked where no path was given."""
        return None if self.paths else self.slurm.job(self.job) or self.slurm.last

    @property
    def where(self) -> str:
        return ", ".join(map(str, self.paths)) or f"job {self.job}"

    @property
    def all_paths(self) -> tuple[Path, ...]:
        if self.paths:
            return self.paths
        if job := self.slurm_job:
            return log_paths(job)
        # Slurm forgets a job minutes after its end.
        return readable([Path(f"slurm-{self.job}.out"), Path(DEFAULT_PATH)])
