"""The list of `dmon jobs`: each job joined with its log, kept up to date."""

from dmon.jobs.job_list import JobList, ListUpdate
from dmon.jobs.sources import RECENT_DAYS, ArraySource, SlurmSource, Source
from dmon.jobs.values import JobReading
from dmon.slurm.jobs import SlurmJob
