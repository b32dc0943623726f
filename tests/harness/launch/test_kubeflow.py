"""Pods with the variables that Kubeflow's operators set. No Kubernetes runs here."""

import socket
from contextlib import ExitStack

import pytest

from harness.errors import Refusal
from harness.launch import environment
from harness.launch.options import Options
from tests.harness.jobs import HARNESS, started, write_script
from tests.harness.launch.test_clusters import TRAIN, assert_trained_together
from tests.slurm import slurm  # noqa: F401

MASTER = {"MASTER_ADDR": "node01", "MASTER_PORT": "23456", "PYTHONUNBUFFERED": "1"}
GPUS = 8


def pytorch_job(pod, nproc):
    """Of two pods."""
    numbers = {"RANK": pod, "PET_NODE_RANK": pod, "PET_NNODES": 2, "PET_NPROC_PER_NODE": nproc}
    numbers["WORLD_SIZE"] = 2 * nproc if isinstance(nproc, int) else 2
    return MASTER | {name: str(value) for name, value in numbers.items()}


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    monkeypatch.setattr(environment, "_default_nproc", lambda env: GPUS)


@pytest.mark.slow
def test_two_pods_of_two_ranks_train_one_model(slurm, tmp_path):  # noqa: F811
    write_script(tmp_path, TRAIN)
    with ExitStack() as stack:
        jobs = []
        for pod in (0, 1):
            host = ["unshare", "--uts", "sh", "-c", f'hostname node0{pod + 1} && exec "$@"', "sh"]
            env = pytorch_job(pod, 2) | {"KUBERNETES_SERVICE_HOST": "unused"}
            env |= {"MASTER_ADDR": "localhost"} if pod == 0 else {}
            command = [*slurm.enter, *host, *HARNESS]
            jobs.append(stack.enter_context(started(tmp_path, "train.py", command=command, env=env)))
        assert [job.wait().code for job in jobs] == [0, 0], jobs[0].output
    assert_trained_together(jobs[0], 4, "env")
    places = [(start["host"], start["local_rank"]) for n in range(4) for start in jobs[0].records(n, "start")]
    assert places == [("node01", 0), ("node01", 1), ("node02", 0), ("node02", 1)]


TRAIN_JOB = {"PET_MASTER_ADDR": "node01", "PET_MASTER_PORT": "23456", "PET_NNODES": "2", "PET_NODE_RANK": "1"}
ELASTIC = {"PET_RDZV_ENDPOINT": "node01:23456", "PET_NNODES": "1:4"}


@pytest.mark.parametrize(
    ("env", "options", "nproc"),
    [
        (pytorch_job(1, 2), {}, 2),
        (pytorch_job(1, 2), {"nproc": 2, "nnodes": 2, "node_rank": 1}, 2),
        (pytorch_job(1, 2), {"nproc": 3}, 3),
        (pytorch_job(1, "auto"), {}, GPUS),
        (pytorch_job(1, 2) | ELASTIC, {"nnodes": 2}, 2),
        (TRAIN_JOB | {"PET_NPROC_PER_NODE": "4"}, {}, 4),
        (MASTER | {"RANK": "1", "WORLD_SIZE": "2"}, {}, 1),
        (MASTER | {"RANK": "1", "WORLD_SIZE": "2"}, {"nproc": 4}, 4),
        (MASTER | {"RANK": "1", "WORLD_SIZE": "8", "NODE_RANK": "1"}, {"nproc": 4, "nnodes": 2}, 4),
    ],
)
def test_the_second_of_two_pods(env, options, nproc):
    own = environment.find(Options("train.py", **options), env)
    assert (own.index, own.size, own.nproc, own.host, own.port) == (1, 2, nproc, "node01", 23456)


def test_torchrun_in_a_pod_starts_the_ranks_itself():
    torchrun = {"RANK": "3", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
    own = environment.find(Options("train.py"), pytorch_job(1, 2) | torchrun)
    assert (own.index, own.size, own.nproc) == (3, 4, 1)


def test_a_master_that_is_called_localhost_listens_for_the_other_pods():
    env = pytorch_job(0, 2) | {"MASTER_ADDR": "localhost", "KUBERNETES_SERVICE_HOST": "unused"}
    assert environment.find(Options("train.py"), env).host == socket.gethostname()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (ELASTIC, "each would train alone"),
        (pytorch_job(1, 2) | ELASTIC, "Give --nnodes"),
        (pytorch_job(1, "many"), "Give --nproc"),
        (pytorch_job(1, 2) | {"PET_NNODES": "two"}, "malformed"),
        (pytorch_job(2, 2), "number 2 of 2"),
    ],
)
def test_variables_that_do_not_describe_one_job_are_refused(env, message):
    with pytest.raises(Refusal, match=message):
        environment.find(Options("train.py"), env)
