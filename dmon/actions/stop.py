"""`dmon stop`: ends the job behind a run. Anyone can write a log, so what one names is verified first."""

import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from dmon.actions.writers import writes
from dmon.catalog import Query
from dmon.errors import InputError
from dmon.health.results import ENDED
from dmon.model.reading.parsed_log import ParsedLog
from dmon.model.run import Run
from dmon.slurm.commands import run_slurm
from dmon.slurm.jobs import SlurmJob
from dmon.slurm.log_paths import announced_folders, readable_outputs
from dmon.slurm.steps import host_names
from dmon.snapshot import Snapshot
from dmon.words import short_host
from parsers.events import Launch, Start

# psutil works a start time out from the boot time, which drifts as the clock is adjusted.
START_TOLERANCE_S = 1.0
# A compute node's clock and the controller's may differ by this much.
CLOCK_TOLERANCE_S = 30.0
# A launcher holds this file in its run's folder open for as long as it lives.
LOCK_NAME = ".lock"
# Every process under the command of `dmon run` has this.
COMMAND_VARIABLE = "DMON_COMMAND_PID"
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "tcsh")


@dataclass(frozen=True)
class StopTarget:
    """A Slurm job or a launcher process that has been verified as the run's, and how to end it."""

    # What will be done, as the rest of "About to ...".
    action: str
    end: Callable[[], None]


def find_target(run: Run, snapshot: Snapshot, query: Query) -> StopTarget:
    """Refuses unless the job or process is this user's, and is the one that wrote the log."""
    for file in (file.path for file in run.files.files if file.role != "evidence"):
        with contextlib.suppress(FileNotFoundError):
            if file.stat().st_uid != os.getuid():
                raise InputError(f"{file} belongs to another user, so dmon will not act on it.")
    launchers = [parsed for parsed in run.parsed_logs if parsed.launches]
    launchers.sort(key=lambda parsed: parsed.launches[-1].time)
    this_host = short_host(socket.gethostname())
    here = [each for each in launchers if short_host(each.launches[-1].host) == this_host]
    job_id = query.job or snapshot.job_id
    # The accounting knows every old id, also that of a run which has since gone on outside Slurm.
    if (job := query.slurm.wait_for(job_id)) and job.source != "sacct":
        return _slurm_target(job, run, here)
    if followed := _followed_launchers(run, this_host):
        return _process_target(followed, snapshot.name)
    if here:
        return _process_target([_launcher(here[-1], snapshot.name)], snapshot.name)
    if snapshot.state in ENDED:
        raise InputError(f"{snapshot.name} has already ended ({snapshot.state}).")
    if job_id:
        raise InputError(f"{snapshot.name} names job {job_id}, for which Slurm on this host does not answer.")
    if launchers:
        host = launchers[-1].launches[-1].host
        raise InputError(f"{snapshot.name} was launched on {host}. Run dmon stop there.")
    raise InputError(f"{snapshot.name} names no Slurm job and no launcher, so dmon cannot tell what to end.")


def _slurm_target(job: SlurmJob, run: Run, here: list[ParsedLog]) -> StopTarget:
    if job.user_id != os.getuid():
        raise InputError(f"Job {job.id} belongs to another user.")
    if not job.active:
        raise InputError(f"Job {job.id} has already ended: Slurm says {job.state}.")
    if job.is_array:
        raise InputError(
            f"Job {job.array} is a whole array. Name one of its tasks, as in --job {job.array}_0."
        )
    if not (job.checked_against(run.last_write) and _wrote(job, run, here)):
        raise InputError(
            f"Nothing shows that job {job.id} wrote {run.files.path}, so dmon will not cancel it. "
            f"If you are sure, run scancel {job.id}."
        )

    def cancel() -> None:
        done = run_slurm("scancel", job.id)
        if done is None or done.returncode:
            raise InputError(f"scancel {job.id} failed: {done.stderr.strip() if done else 'no answer'}")

    return StopTarget(f"cancel Slurm job {job.id}", cancel)


def _wrote(job: SlurmJob, run: Run, here: list[ParsedLog]) -> bool:
    """Whether Slurm, the job's own output or the process table confirms that this job wrote the run."""
    files = {file.path.resolve() for file in run.files.files if file.role != "evidence"}
    outputs = {path.resolve() for path in readable_outputs(job)}
    if files & outputs or {file.parent for file in files} & {f.resolve() for f in announced_folders(job)}:
        return True
    for parsed in here:
        with contextlib.suppress(InputError, psutil.Error):
            if _launcher(parsed, run.files.name).environ().get("SLURM_JOB_ID") == job.number:
                return True
    # `dmon run` prints nothing that would name its folder.
    is_followed = any(proc.start.waited_s is not None for proc in run.attempts[-1].procs.values())
    return (is_followed or not outputs) and _began_within(job, run)


def _began_within(job: SlurmJob, run: Run) -> bool:
    """Whether the run began after the job did, and on one of its nodes."""
    starts = [proc.start for proc in run.attempts[-1].procs.values()]
    if not starts or job.started is None:
        return False
    last = max(starts, key=lambda start: start.time)
    hosts = set(map(short_host, host_names(job.nodes)))
    return last.time >= job.started - CLOCK_TOLERANCE_S and short_host(last.host) in hosts


def _launcher(parsed: ParsedLog, name: str) -> psutil.Process:
    """The process that this launcher's file names, once it has proved to be its writer."""
    launch, path = parsed.launches[-1], Path(parsed.path)
    own = {path.parent.resolve() / each for each in (path.name, LOCK_NAME)}
    try:
        process = psutil.Process(launch.pid)
        if process.uids().real != os.getuid():
            raise InputError(f"Process {launch.pid} belongs to another user.")
        if launch.pid_started is None or abs(process.create_time() - launch.pid_started) > START_TOLERANCE_S:
            raise InputError(f"Process {launch.pid} is not the launcher of {name}: its pid has been reused.")
        if not writes(process, own):
            raise InputError(f"Process {launch.pid} does not write {path}, so it is not this run's launcher.")
    except (psutil.Error, ValueError, OverflowError):
        raise InputError(f"{name} has already ended: its launcher, process {launch.pid}, is gone.") from None
    return process


def _followed_launchers(run: Run, this_host: str) -> list[psutil.Process]:
    """Under `dmon run`: those above a process of this host that writes the log."""
    for parsed in run.parsed_logs:
        starts: list[Start | Launch] = [*parsed.launches, *(proc.start for proc in parsed.procs)]
        for writer in (each for each in starts[-1:] if short_host(each.host) == this_host):
            with contextlib.suppress(psutil.Error, ValueError, OverflowError):
                process = psutil.Process(writer.pid)
                if writes(process, {Path(parsed.path).resolve()}) and (found := _launchers_above(process)):
                    return found
    return []


def _launchers_above(process: psutil.Process) -> list[psutil.Process]:
    """The command's processes above this one that must get a signal themselves, outermost first.

    A launcher passes a signal on. A shell does not, and would go on to its next line.
    """
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.parents()):
            if each.uids().real != os.getuid() or COMMAND_VARIABLE not in each.environ():
                break
            family.insert(0, each)
    is_shell = [Path(each.exe()).name in SHELLS for each in family]
    return [each for at, each in enumerate(family) if at == 0 or is_shell[at] or is_shell[at - 1]]


def _process_target(processes: list[psutil.Process], name: str) -> StopTarget:
    def terminate() -> None:
        ended = 0
        for process in processes:
            # psutil checks again that the pid still is this process.
            try:
                process.terminate()
            except psutil.NoSuchProcess:
                ended += 1
        if ended == len(processes):
            raise InputError(f"{name} has ended in the meantime.")

    *outer, launcher = processes
    above = "".join(f", and to {each.name()}, process {each.pid}" for each in outer)
    return StopTarget(f"send SIGTERM to the launcher, process {launcher.pid}{above}", terminate)
