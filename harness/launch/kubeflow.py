"""The variables of Kubeflow's pods, which number the pods and not the ranks.

A PyTorchJob gives RANK, the pod's number, and WORLD_SIZE, which is the pods times a whole `nprocPerNode`.
Newer operators also give torchrun's defaults, as PET_*. Kubeflow Trainer's TrainJob gives only those.
"""

import os

from harness.errors import Refusal
from harness.launch.options import Options
from harness.rank_env import Variables


def pod(options: Options, env: Variables) -> tuple[int, int] | None:
    """This pod's number, and the number of pods. Raises KeyError or ValueError for malformed variables."""
    # An elastic job's PET_NNODES is a range, or leaves out the master.
    is_elastic = "PET_RDZV_ENDPOINT" in env
    if "PET_NODE_RANK" in env and "PET_NNODES" in env and not is_elastic:
        return int(env["PET_NODE_RANK"]), int(env["PET_NNODES"])
    if "RANK" in env and "WORLD_SIZE" in env:
        index, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        if options.nnodes and size == options.nnodes * (options.nproc or nproc(env) or 1):
            return index, options.nnodes
        # Its WORLD_SIZE counts pods or ranks, depending on where the job has set the ranks of a pod.
        if is_elastic and "PET_NODE_RANK" in env and not options.nnodes and _whole_nproc(env) > 1:
            raise Refusal("an elastic PyTorchJob does not say how many pods it has. Give --nnodes.")
        return index, size
    if env.get("PET_NNODES", "1").rpartition(":")[2] != "1" and options.node_rank is None:
        raise Refusal(
            f"PET_NNODES is {env['PET_NNODES']}, but nothing numbers the pods, so each would train alone. "
            "Give the PyTorchJob a Master and no elasticPolicy, or run: torchrun -m harness ..."
        )
    return None


def nproc(env: Variables) -> int | None:
    """The job's `nprocPerNode`. None where it is not given, or stands for the GPUs."""
    given = env.get("PET_NPROC_PER_NODE", "auto")
    if whole := _whole_nproc(env):
        return whole
    if given not in ("auto", "gpu", "cpu"):
        raise Refusal(f"PET_NPROC_PER_NODE is {given!r}, and not a number, auto, gpu or cpu. Give --nproc.")
    return os.cpu_count() if given == "cpu" else None


def _whole_nproc(env: Variables) -> int:
    return int(given) if (given := env.get("PET_NPROC_PER_NODE", "")).isdecimal() else 0
