"""Follows a pid, a log or a Slurm job to the nodes that run its ranks, and has each of them looked at."""

import os
from dataclasses import replace
from pathlib import Path

import psutil

from dmon.errors import InputError
from dmon.slurm import steps
from dmon.slurm.jobs import SlurmJob
from dmon.stacks.asking import ask_nodes, ask_this_host
from dmon.stacks.values import Answers, Look, NodeAnswer, Selector

# The batch hosts of this many jobs are asked whether they write a log.
MOST_BATCH_HOSTS = 8
NO_RANK_BELOW = "Neither process {} nor any below it is a Python process that could be a rank."


def look_at_pid(pid: int, look: Look) -> Answers:
    try:
        if psutil.Process(pid).uids().real != os.getuid():
            raise InputError(f"Process {pid} belongs to another user.")
    except (psutil.Error, OverflowError):
        raise InputError(f"This host has no process {pid}.") from None
    here = ask_this_host(Selector(pid=pid), look)
    return (here.nodes and _behind_srun(here.nodes[0], look)) or here


def look_at_job(job: SlurmJob, look: Look, only: list[steps.Step] | None = None) -> Answers:
    if job.user_id != os.getuid():
        raise InputError(f"Job {job.id} belongs to another user.")
    if job.queued or not job.active:
        raise InputError(f"{job.summary} Only a running job has stacks.")
    listed = [step.nodes for step in only] if only else [job.nodes]
    if not (nodes := dict.fromkeys(node for each in listed for node in steps.host_names(each))):
        raise InputError(f"Slurm does not say on which nodes job {job.id} runs.")
    selector = Selector(job=job.number, steps=tuple(step.number for step in only or ()))
    return replace(ask_nodes([(job.number, node) for node in nodes], selector, look), is_whole_job=True)


def look_at_writers(files: tuple[Path, ...], job_id: str | None, last_write: float, look: Look) -> Answers:
    """On this host first. `job_id` is the Slurm job that the log names, which anyone may have written."""
    selector = Selector(files=tuple(str(file.resolve()) for file in files))
    here = ask_this_host(selector, look)
    if found := _with_other_nodes(here, look):
        return found
    named = steps.ask_job(job_id) if job_id else None
    if named and named.active and named.checked_against(last_write):
        return look_at_job(named, look)
    jobs = [
        job for job in map(steps.ask_job, steps.running_jobs()) if job and job.checked_against(last_write)
    ]
    for job in jobs:
        if any(str(output.resolve()) in selector.files for output in job.outputs):
            return look_at_job(job, look)
    # A batch script may send its output elsewhere, as in `srun python train.py > train.log`.
    near = [job for job in jobs if job.work_dir and files[0].resolve().is_relative_to(job.work_dir.resolve())]
    hosts = {node: job.number for job in near[:MOST_BATCH_HOSTS] for node in steps.host_names(job.nodes)[:1]}
    asked = ask_nodes([(job, node) for node, job in hosts.items()], selector, look).nodes if hosts else ()
    each_found = (_with_other_nodes(Answers((node,), limit_s=look.limit_s), look) for node in asked)
    return next(filter(None, each_found), here)


def _with_other_nodes(here: Answers, look: Look) -> Answers | None:
    """The whole job of which one node has shown a part, or None if that node has nothing of it."""
    if not here.nodes:
        return None
    (node,) = here.nodes
    if behind := _behind_srun(node, look):
        return behind
    if not node.ranks:
        return None
    is_whole = all(rank.world_size == len(node.ranks) + len(node.vanished) for rank in node.ranks)
    job = steps.ask_job(node.job) if node.job and not is_whole else None
    has_more = job is not None and job.active and len(steps.host_names(job.nodes)) > 1
    return look_at_job(job, look) if job and has_more else here


def _behind_srun(node: NodeAnswer, look: Look) -> Answers | None:
    """srun's tasks are not its descendants. One that has made its own job lacks the job's variables."""
    for number in ([node.job] if node.job else steps.running_jobs()) if node.sruns else ():
        if (started := steps.steps_started_by(number, node.host, node.sruns)) and (
            job := steps.ask_job(number)
        ):
            # With ranks beside it, srun runs only a launcher's daemons, as it does for mpirun.
            return look_at_job(job, look, None if node.ranks else started)
    return None
