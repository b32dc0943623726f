"""Starts a step beside a running job's own, and asks Slurm for a user's jobs, their steps and nodes."""

import math
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dmon.slurm.commands import release, run_slurm
from dmon.slurm.jobs import JOB_ID, SlurmJob
from dmon.slurm.scontrol import parse_job
from dmon.words import short_host

# Each costs the controller a query, so only a user's latest jobs are searched.
MOST_JOBS = 50
# srun takes these as options, so the job's own would give the new step its tasks, CPUs, memory and GPUs.
_JOB_VARIABLES = re.compile(r"SRUN_|SLURM_(?!CONF|JWT|CLUSTERS$)|SLURMD_")
# From this release, --overlap shares memory and GPUs too. Before it, only CPUs.
_SHARES_GPUS = (22, 5)
_STEP = re.compile(r"StepId=\S+\.(\d+) .*?\sNodeList=(\S+).*?\sSrunHost:Pid=(\S+):(\d+)", re.DOTALL)
_NO_ANSWER = re.compile(r"Task launch for .* failed on node .*(?:timed out|connection failure|Zero Bytes)")


class Step(NamedTuple):
    """A job step, with its nodes in Slurm's short form."""

    number: str
    nodes: str


def overlap(job: str, nodes: Sequence[str], limit_s: float) -> list[str]:
    """The start of a command that runs once on each of these nodes, and takes nothing from the job."""
    return [
        "srun",
        f"--jobid={job}",
        "--overlap",
        f"--nodelist={','.join(nodes)}",
        f"--nodes={len(nodes)}",
        f"--ntasks={len(nodes)}",
        "--ntasks-per-node=1",
        "--mem=0",
        # A step without GPUs may not see them, so they are shared where that takes them from nobody.
        *(["--gres=none"] if release() < _SHARES_GPUS else []),
        # Slurm ends the step even if dmon is killed.
        f"--time={math.ceil(limit_s / 60) + 1}",
        "--job-name=dmon-stacks",
        "--export=ALL",
        "--mpi=none",
        "--cpu-bind=none",
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--label",
    ]


def outside_job(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _JOB_VARIABLES.match(name)}


def timed_out(errors: str) -> bool:
    """Whether srun's messages say that a node's slurmd did not answer."""
    return bool(_NO_ANSWER.search(errors))


def was_held_back(errors: str) -> bool:
    """Whether they say that the controller did not start the step, which is no fault of the node's."""
    return "step creation" in errors and "Step created" not in errors


def cause_in(errors: str) -> str:
    """The last line of a task's own, or else srun's first."""
    lines = errors.strip().splitlines()
    own = [re.sub(r"^ *\d+: ", "", line) for line in lines if not line.startswith("srun: ")]
    return next(iter(own[-1:] or lines), "it gave no answer")


def host_names(nodes: str | None) -> list[str]:
    listed = run_slurm("scontrol", "show", "hostnames", nodes) if nodes else None
    return listed.stdout.split() if listed else []


def ask_job(job_id: str) -> SlurmJob | None:
    done = run_slurm("scontrol", "show", "job", job_id) if JOB_ID.fullmatch(job_id) else None
    return parse_job(done.stdout, job_id, time.time()) if done and done.returncode == 0 else None


def running_jobs() -> list[str]:
    """The numbers of this user's, the latest first."""
    done = run_slurm("squeue", "--noheader", f"--user={os.getuid()}", "--states=RUNNING", "--format=%A")
    numbers = filter(str.isdecimal, done.stdout.split() if done else ())
    return sorted(numbers, key=int, reverse=True)[:MOST_JOBS]


def steps_started_by(job: str, host: str, pids: Collection[int]) -> list[Step]:
    """The job's steps whose srun is one of these processes."""
    done = run_slurm("scontrol", "show", "step", job)
    records = filter(None, map(_STEP.search, done.stdout.split("\n\n") if done else ()))
    own = (each for each in records if int(each[4]) in pids and short_host(each[3]) == short_host(host))
    return [Step(each[1], each[2]) for each in own]
