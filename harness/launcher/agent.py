"""torch's elastic agent, which numbers the ranks and restarts them, fitted with the harness's processes.

`SimpleElasticAgent` is meant to be subclassed so. torchrun's own subclass will not do: it dies of SIGUSR1,
gives ranks a fixed time to end, and does not tell the ranks that it killed from the one that failed.
"""

import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from dmon.probes import host
from harness.errors import Refusal, say
from harness.launcher import folder
from harness.launcher.attempt import Attempt, Ending
from harness.launcher.rank import Rank
from harness.launcher.seat import Seat
from harness.launcher.team import Interrupted, Team
from harness.link import Ticket
from harness.options import Options
from harness.placement import LOOPBACK, Placement
from harness.records import FORMAT_VERSION, Log


def launch(options: Options, seat: Seat, inbox: list[signal.Signals]) -> int:
    """Run the job to its end, and give its exit code."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
    team = None
    try:
        team = Team(seat, options.join_timeout, inbox)
        team.gather("joined")
        run_dir = team.from_first("folder", lambda: str(folder.claim(options, seat.job_name)))
        return Agent(options, team, Path(run_dir), inbox).launch()
    except Interrupted as interrupted:
        if team:
            team.refuse(Refusal(f"the launcher on {socket.gethostname()} got {interrupted.number.name}"))
        return 128 + interrupted.number
    except dist.DistError as error:
        raise Refusal(f"lost the first launcher, on {seat.host}: {str(error).splitlines()[0]}") from None
    except Refusal as refusal:
        if team:
            team.refuse(refusal)
        raise
    finally:
        if team:
            team.leave()


class Rendezvous(RendezvousHandler):
    """A team never changes, so each attempt only needs keys and a MASTER_PORT of its own."""

    def __init__(self, team: Team, run_dir: Path) -> None:
        self._team, self._run_dir = team, run_dir
        self._round = 0
        self._reserved = socket.socket()
        self.attempt, self.last_step = -1, 0

    def next_rendezvous(self) -> RendezvousInfo:
        team, topic = self._team, f"round/{self._round}"
        self._round += 1
        team.gather(topic)
        self.attempt, self.last_step, port = team.from_first(f"{topic}/plan", self._plan)
        store = dist.PrefixStore(topic, team.store)
        return RendezvousInfo(store, team.seat.index, team.seat.size, RendezvousStoreInfo(team.host, port))

    def _plan(self) -> tuple[int, int, int]:
        # Bound but not listening: no other job is given this port, and rank 0 can still take it.
        self._reserved.close()
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind((LOOPBACK if self._team.host == LOOPBACK else "", 0))
        attempt = max(folder.next_attempt(self._run_dir), self.attempt + 1)
        return attempt, folder.last_step(self._run_dir), self._reserved.getsockname()[1]

    def get_backend(self) -> str:
        return "harness"

    def get_run_id(self) -> str:
        return self._run_dir.name

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """Nobody joins a team late."""

    def shutdown(self) -> bool:
        return True


class Agent(SimpleElasticAgent):
    def __init__(self, options: Options, team: Team, run_dir: Path, inbox: list[signal.Signals]) -> None:
        self._options, self._team, self._run_dir, self._inbox = options, team, run_dir, inbox
        self._meeting = Rendezvous(team, run_dir)
        self._attempt: Attempt | None = None
        self._ending = Ending(0)
        self._disk_error: str | None = None
        self._has_warned = False
        spec = WorkerSpec(
            "rank",
            team.seat.nproc,
            self._meeting,
            entrypoint=sys.executable,
            max_restarts=options.max_restarts,
        )
        super().__init__(spec)
        # A file has one writer, and several launchers may share a host.
        name = socket.gethostname()
        suffix = "" if team.is_among_first(f"host/{name}") else f"-{team.seat.index}"
        self._log = Log(run_dir / f"node-{name}{suffix}.jsonl", self._on_disk_error)

    def launch(self) -> int:
        pid = os.getpid()
        self._log.write_ahead(
            "launch",
            v=FORMAT_VERSION,
            host=socket.gethostname(),
            pid=pid,
            pid_started=host.started_at(pid),
            job_id=os.environ.get("SLURM_JOB_ID"),
            max_restarts=self._options.max_restarts,
        )
        if self._team.is_first:
            say(f"logging to {self._run_dir}")
        try:
            self.run()
        finally:
            self._log.close()
            self._warn_of_disk()
        return self._ending.code

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        if self._inbox:
            raise Interrupted(self._inbox[0])
        seat, team, ranks = self._team.seat, self._team, []
        for worker in worker_group.workers:
            place = Placement(
                rank=worker.global_rank,
                world_size=worker.world_size,
                local_rank=seat.local_index + worker.local_rank,
                local_world_size=seat.local_size * seat.nproc,
                launcher=_launcher_name(seat, worker.world_size),
            )
            ticket = Ticket(
                placement=place,
                run_dir=str(self._run_dir),
                attempt=self._meeting.attempt,
                last_step=self._meeting.last_step,
                job_id=os.environ.get("SLURM_JOB_ID"),
                store_host=team.host,
                store_port=team.port,
                launcher_pid=os.getpid(),
            )
            ranks.append(Rank(ticket, self._variables(place, worker_group), self._on_disk_error))
        self._attempt = Attempt(self._meeting.attempt, ranks, team, self._options, self._log, self._inbox)
        return {local: rank.process.pid for local, rank in enumerate(ranks)}

    def _variables(self, place: Placement, group: WorkerGroup) -> dict[str, str]:
        """torchrun's. A lone rank gets none, since scripts take RANK as the sign to go distributed."""
        if place.launcher is None:
            return dict(os.environ)
        defaults: dict[str, object] = {
            "GROUP_RANK": place.rank // place.local_world_size,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        }
        if place.launcher == "harness" or self._team.seat.nproc > 1:
            # Tells Lightning and others that the ranks exist, and that Slurm's task numbers are not theirs.
            defaults["TORCHELASTIC_RUN_ID"] = self._run_dir.name
        if place.world_size > 1 and not self._options.observe:
            # Or a vocabulary from `list(set(text))` would number its words differently on each rank.
            defaults["PYTHONHASHSEED"] = 0
        if place.local_world_size > 1:
            defaults["OMP_NUM_THREADS"] = 1
        if self._team.host == LOOPBACK and sys.platform == "linux":
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        fixed = {
            "RANK": place.rank,
            "WORLD_SIZE": place.world_size,
            "LOCAL_RANK": place.local_rank,
            "LOCAL_WORLD_SIZE": place.local_world_size,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        if self._options.max_restarts or place.launcher != "torchrun":
            fixed["TORCHELASTIC_RESTART_COUNT"] = self._options.max_restarts - self._remaining_restarts
        return {name: str(value) for name, value in {**defaults, **os.environ, **fixed}.items()}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        assert self._attempt is not None
        self._warn_of_disk()
        if (ending := self._attempt.poll()) is None:
            return RunResult(WorkerState.HEALTHY)
        self._ending = ending
        if not ending.may_restart:
            self._remaining_restarts = 0
        if self._remaining_restarts:
            self._log.write_ahead("restart", attempt=self._meeting.attempt + 1)
        is_plain_exit = self._team.seat.size * self._team.seat.nproc == 1 and "exit code" in ending.reason
        if self._team.is_first and ending.reason and (self._remaining_restarts or not is_plain_exit):
            used = self._options.max_restarts - self._remaining_restarts
            restart = f"restart {used + 1} of {self._options.max_restarts}"
            then = restart if self._remaining_restarts else f"see: dmon status {self._run_dir}"
            say(f"{ending.reason}; {then}")
        if ending.code:
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in worker_group.workers})

    def _stop_workers(self, *args: Any, **kwargs: Any) -> None:
        """An attempt reports its ending only when its ranks are gone."""

    def _exit_barrier(self) -> None:
        """The attempt has already waited for the other launchers, and with no limit of five minutes."""

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        if self._attempt:
            self._attempt.kill()

    def _on_disk_error(self, reason: str) -> None:
        self._disk_error = self._disk_error or reason

    def _warn_of_disk(self) -> None:
        if self._disk_error and not self._has_warned:
            self._has_warned = True
            if self._team.is_among_first("disk"):
                say(f"warning: cannot write {self._disk_error}. Training goes on, with gaps in its log.")


def _launcher_name(seat: Seat, world_size: int) -> str | None:
    if world_size == 1 and seat.outer in (None, "srun", "mpirun"):
        return None  # These export no RANK themselves.
    return seat.outer or "harness"
