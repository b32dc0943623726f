"""A launcher's place in its job, from the options and from the variables of whatever started it."""

import ctypes
import os
import re
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from harness import rank_env
from harness.errors import Refusal
from harness.launch import kubeflow, own_ranks, torch_check
from harness.launch.options import Options
from harness.rank_env import Variables
from harness.store import LOOPBACK

# Where an outer launcher gives the number of hosts.
NODES_VARIABLES = {
    "torchrun": "GROUP_WORLD_SIZE",
    "deepspeed": "CROSS_SIZE",
    "mpirun": "OMPI_MCA_orte_num_nodes",
    "srun": "SLURM_STEP_NUM_NODES",
}


@dataclass(frozen=True)
class LauncherEnv:
    """Which of the job's launchers this is, how it finds the first, and how many ranks it starts."""

    # This launcher's number among the job's launchers, and among those of this host.
    index: int = 0
    size: int = 1
    local_index: int = 0
    local_size: int = 1
    # What started it, as `RankInfo.launcher` names it.
    outer: str | None = None
    # The number of hosts, where what started it tells.
    nodes: int | None = None
    # What started it numbers hosts, and leaves their ranks to the launchers.
    is_pod: bool = False
    # Where launcher 0 is. Without a port, one is derived from the key.
    host: str | None = None
    port: int | None = None
    # The same for all launchers of this job, and for no other job.
    key: str | None = None
    # Names the run where the outer launcher may start this same job again.
    job_name: str | None = None
    nproc: int = 1

    @property
    def is_lone(self) -> bool:
        """The whole job has one rank."""
        return self.size * self.nproc == 1


def find(options: Options, env: Variables) -> LauncherEnv:
    try:
        own = _from_outer(options, env)
    except (KeyError, ValueError) as error:
        raise Refusal(f"the launcher's variables are incomplete or malformed: {error}") from None
    if own is None or (own.size == 1 and (options.nnodes or 1) > 1):
        own = _from_options(options, env)
    if not 0 <= own.index < own.size:
        raise Refusal(f"this process is number {own.index} of {own.size}, but they count from 0")
    own = replace(own, nproc=_ranks_here(options, own, env), job_name=rank_env.slurm_job(env) or own.job_name)
    return _with_address(own, options, env)


def _from_outer(options: Options, env: Variables) -> LauncherEnv | None:
    rank = rank_env.detect(env)
    if rank is None or (rank.launcher == "env" and "LOCAL_RANK" not in env and rank.local_world_size == 1):
        pod = kubeflow.pod(options, env)
        return pod and LauncherEnv(*pod, outer="env", nodes=pod[1], is_pod=True)
    own = LauncherEnv(rank.rank, rank.world_size, rank.local_rank, rank.local_world_size, rank.launcher)
    nodes = env.get(NODES_VARIABLES.get(own.outer or "", ""), "")
    own = replace(own, nodes=1 if own.local_size == own.size else int(nodes) if nodes.isdecimal() else None)
    identify = {"torchrun": _under_torchrun, "mpirun": _under_mpi, "srun": _under_srun}.get(own.outer or "")
    return identify(own, env) if identify else own


def _under_torchrun(own: LauncherEnv, env: Variables) -> LauncherEnv:
    # MASTER_PORT may be torchrun's own store, so it only tells jobs apart.
    key = f"torchrun {env['TORCHELASTIC_RUN_ID']} {env['MASTER_ADDR']}:{env['MASTER_PORT']}"
    return replace(own, key=key, job_name=rank_env.torchrun_agent(env))


def _under_srun(own: LauncherEnv, env: Variables) -> LauncherEnv:
    key = f"srun {env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']} {env.get('SLURM_RESTART_COUNT', 0)}"
    return replace(own, host=first_host(env["SLURM_STEP_NODELIST"]), key=key)


def _under_mpi(own: LauncherEnv, env: Variables) -> LauncherEnv:
    key = env.get("PMIX_NAMESPACE")
    if key is None and own.local_size == own.size:
        key = str(_mpich_proxy(env))
    elif key is None and "SLURM_STEP_ID" in env:
        key = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    host = first_host(env["SLURM_JOB_NODELIST"]) if "SLURM_JOB_NODELIST" in env else None
    return replace(own, host=host, key=key and f"mpirun {key}")


def _mpich_proxy(env: Variables) -> int:
    """MPICH shares no id, but one process holds the other end of every local rank's socket."""
    if "PMI_FD" not in env or not hasattr(socket, "SO_PEERCRED"):
        return os.getppid()
    try:
        with socket.socket(fileno=os.dup(int(env["PMI_FD"]))) as link:
            return int(struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    except OSError:
        return os.getppid()


def _from_options(options: Options, env: Variables) -> LauncherEnv:
    if (options.nnodes or 1) == 1:
        if options.node_rank:
            raise Refusal(
                f"--node-rank {options.node_rank} needs --nnodes, of {options.node_rank + 1} or more"
            )
        return LauncherEnv()
    if options.node_rank is None:
        way_out = "put srun in front of the command, or give" if "SLURM_JOB_ID" in env else "give"
        raise Refusal(f"--nnodes needs this command on each host: {way_out} each its --node-rank, from 0")
    return LauncherEnv(index=options.node_rank, size=options.nnodes or 1)


def _ranks_here(options: Options, own: LauncherEnv, env: Variables) -> int:
    if "PET_NPROC_PER_NODE" in env and (own.is_pod or own.outer is None):
        return options.nproc or kubeflow.nproc(env) or _default_nproc(env)
    if own.is_pod:
        return options.nproc or 1
    starts_tasks = own.outer in (None, "srun", "mpirun")
    # With more tasks than nodes each task is a rank, also on a node that has got only one.
    gives_ranks = not starts_tasks or own.local_size > 1 or own.size > (own.nodes or own.size)
    if gives_ranks and (options.nproc or 1) > 1:
        starter = "RANK is set, so a launcher" if own.outer == "env" else own.outer
        other_way = ", or start one task on each node" if starts_tasks else ""
        raise Refusal(f"{starter} already starts a process for each rank. Leave out --nproc{other_way}.")
    return options.nproc or (
        1 if gives_ranks or own_ranks.always_spawns(options.script) else _default_nproc(env)
    )


def _default_nproc(env: Variables) -> int:
    """The visible GPUs. Importing torch takes seconds, so it is asked only where there may be several."""
    visible = env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES", ","))
    if "," not in visible or (_nvidia_gpus() <= 1 and not Path("/dev/kfd").exists()):  # AMD's driver.
        return 1
    return max(int(torch_check.import_torch().cuda.device_count()), 1)


def _nvidia_gpus() -> int:
    count = ctypes.c_uint(0)
    with suppress(OSError):  # No driver is installed.
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            return 2  # CUDA may work where NVML does not.
    return count.value


def hides_gpus(own: LauncherEnv, env: Variables) -> bool:
    """Whether Slurm shows each of this node's tasks only GPUs of its own, as --gpus-per-task does."""
    per_task = env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # `a100:1` names a type too.
    visible = env.get("CUDA_VISIBLE_DEVICES") or env.get("ROCR_VISIBLE_DEVICES")
    is_bound = visible is not None and per_task == str(len(visible.split(",")))
    return own.outer == "srun" and own.local_size > 1 and is_bound


def _with_address(own: LauncherEnv, options: Options, env: Variables) -> LauncherEnv:
    named = options.master_addr or env.get("MASTER_ADDR") or own.host or env.get("PET_MASTER_ADDR")
    if named == "localhost" and own.is_pod and "KUBERNETES_SERVICE_HOST" in env:
        # Older operators give the master that name, and the other pods must reach it.
        named = socket.gethostname()
    host = LOOPBACK if own.local_size == own.size or named == "localhost" else named
    if host is None:
        raise Refusal("ranks on several hosts need the first one's name: give --master-addr or MASTER_ADDR")
    # With a key, an exported MASTER_PORT is passed over: it is often the same for all of a user's jobs.
    exported = env.get("MASTER_PORT") or env.get("PET_MASTER_PORT", "")
    port = options.master_port or (int(exported) if own.key is None and exported.isdecimal() else None)
    if own.size > 1 and port is None and own.key is None:
        raise Refusal(f"ranks on several hosts need a free port on {host}: give --master-port or MASTER_PORT")
    return replace(own, host=host, port=port)


def first_host(nodelist: str) -> str:
    """`gpu[03-07,11],login` gives `gpu03`. A container has no scontrol to ask."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).split(",")[0]
