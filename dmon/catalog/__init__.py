"""Which runs a command line means: finds them, picks among them and opens them."""

from dmon.catalog.dmon_toml import read_metric, read_options
from dmon.catalog.job_run import StillReading
from dmon.catalog.progress import Progress
from dmon.catalog.query import DEFAULT_PATH, Query
from dmon.catalog.runs import (
    find,
    has_run,
    nothing_found,
    open_run,
    read_in_order,
    read_one_run,
    read_runs,
    require_paths,
    search,
)
from dmon.catalog.tasks import job_of, names_array, runs_by_task
from dmon.discovery.files import RunFiles
