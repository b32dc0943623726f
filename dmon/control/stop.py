"""Ends the job behind a run. Anyone can write a log, so nothing in one is acted on unchecked."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from dmon.control import slurm
from dmon.errors import Refusal
from dmon.health.findings import ENDED
from dmon.model.run import Run
from dmon.snapshot import Snapshot
from parsers.events import Launch, Start

# psutil works a start time out from the boot time, which drifts as the clock is adjusted.
START_TOLERANCE_S = 1.0
# A compute node's clock and the controller's may differ by this much.
CLOCK_TOLERANCE_S = 30.0


@dataclass(frozen=True)
class Target:
    # What will be done, as the rest of "About to ...".
    action: str
    end: Callable[[], None]


def find_target(run: Run, snapshot: Snapshot) -> Target:
    """Refuses unless the job or process is this user's, and is the one that wrote the log."""
    for file in (file.path for file in run.files.files if file.role != "evidence"):
        if file.stat().st_uid != os.getuid():
            raise Refusal(f"{file} belongs to another user, so dmon will not act on it.")
    launches = [history.launches[-1] for history in run.histories if history.launches]
    if snapshot.job_id and (job := slurm.ask(snapshot.job_id)):
        return _slurm_target(job, run, launches)
    here = [launch for launch in launches if launch.host.split(".")[0] == socket.gethostname().split(".")[0]]
    if here:
        return _process_target(max(here, key=lambda launch: launch.time), run.files.path, snapshot)
    if snapshot.state in ENDED:
        raise Refusal(f"{snapshot.name} has already ended ({snapshot.state}).")
    if snapshot.job_id:
        raise Refusal(f"{snapshot.name} names job {snapshot.job_id}, which Slurm on this host does not know.")
    if launches:
        raise Refusal(f"{snapshot.name} was launched on {launches[0].host}. Run dmon stop there.")
    raise Refusal(
        f"{snapshot.name} names neither a Slurm job nor a launcher, so dmon cannot tell what to end."
    )


def _slurm_target(job: slurm.Job, run: Run, launches: list[Launch]) -> Target:
    if job.user_id != os.getuid():
        raise Refusal(f"Job {job.id} belongs to another user.")
    if not job.active:
        raise Refusal(f"Job {job.id} has already ended: Slurm says {job.state}.")
    files = {file.path.resolve() for file in run.files.files if file.role != "evidence"}
    if not files & {path.resolve() for path in job.outputs} and not _began_within(job, run, launches):
        raise Refusal(
            f"Job {job.id} is not the one that wrote {run.files.path}. Its id may have been reused."
        )

    def cancel() -> None:
        done = slurm.run_slurm("scancel", job.id)
        if done is None or done.returncode:
            raise Refusal(f"scancel {job.id} failed: {done.stderr.strip() if done else 'no answer'}")

    return Target(f"cancel Slurm job {job.id}", cancel)


def _began_within(job: slurm.Job, run: Run, launches: list[Launch]) -> bool:
    """Whether a harness run was begun by this job: after its start, and on one of its nodes."""
    starts: list[Launch | Start] = [*launches, *(life.start for life in run.attempts[-1].lives.values())]
    if not starts:
        return False
    last = max(starts, key=lambda start: start.time)
    if job.queued:
        return job.restarts > 0
    listed = slurm.run_slurm("scontrol", "show", "hostnames", job.nodes or "")
    hosts = {host.split(".")[0] for host in listed.stdout.split()} if listed else set()
    return last.time >= (job.started or 0) - CLOCK_TOLERANCE_S and last.host.split(".")[0] in hosts


def _process_target(launch: Launch, path: Path, snapshot: Snapshot) -> Target:
    folder = (path if path.is_dir() else path.parent).resolve()
    try:
        process = psutil.Process(launch.pid)
        if process.uids().real != os.getuid():
            raise Refusal(f"Process {launch.pid} belongs to another user.")
        if launch.pid_started is None or abs(process.create_time() - launch.pid_started) > START_TOLERANCE_S:
            raise Refusal(
                f"Process {launch.pid} is not the launcher of {snapshot.name}: its pid has been reused."
            )
        if not any(Path(file.path).parent == folder and _writes(file) for file in process.open_files()):
            raise Refusal(
                f"Process {launch.pid} does not write to {folder}, so it is not this run's launcher."
            )
    except (psutil.Error, ValueError, OverflowError):
        raise Refusal(
            f"{snapshot.name} has already ended: its launcher, process {launch.pid}, is gone."
        ) from None

    def terminate() -> None:
        # psutil checks again that the pid still is this process.
        try:
            process.terminate()
        except psutil.NoSuchProcess:
            raise Refusal(f"{snapshot.name} has ended in the meantime.") from None

    return Target(f"send SIGTERM to the launcher, process {launch.pid}", terminate)


def _writes(file: object) -> bool:
    """Only Linux tells the mode."""
    return getattr(file, "mode", "w") != "r"
