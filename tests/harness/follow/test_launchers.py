"""Two words before a real launch line give one run, with each process that trains as a rank."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.harness.followed import DMON, DMON_RUN, STEPS, TRAIN, assert_finished, runs
from tests.harness.jobs import HARNESS, PRIVATE, ROOT, Job, run, started, wait_until, write_script
from tests.slurm import need_namespaces, slurm  # noqa: F401

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
ENV = {"DS_ACCELERATOR": "cpu", "PATH": f"{BIN}:/usr/bin:/bin", "PYTHONPATH": ""}
TORCHRUN = "torchrun --nproc-per-node=2 --master-port=29500"
MPIRUN = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -np 2"
RUN = shlex.join(DMON_RUN)
LIGHTNING = f"""
import os, lightning, torch
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        loss = self.model(batch).pow(2).mean()
        os.write(1, f"rank {{self.global_rank}} loss {{loss.item()}} \\n".encode())
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
off = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **off)
trainer.fit(Lit(), torch.utils.data.DataLoader(torch.arange({4 * STEPS}.0).view(-1, 2) / 20))
"""
RAY = f"""
import os, ray, torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_model
def work():
    model, rank = prepare_model(torch.nn.Linear(2, 1)), torch.distributed.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range({STEPS}):
        loss = model(torch.randn(4, 2)).pow(2).mean()
        loss.backward()
        optimizer.step()
    os.write(1, f"rank {{rank}} loss {{loss.item()}} \\n".encode())
ray.init(num_cpus=3, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")
config = RunConfig(storage_path=os.path.abspath("results"))
TorchTrainer(work, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
"""


def launch(folder, line, source=TRAIN, needs=None, check=True, **env):
    need_namespaces()
    if needs and not (find_spec(needs) if needs.isidentifier() else shutil.which(needs)):
        pytest.skip(f"{needs} is not installed")
    write_script(folder, source)
    return run(folder, *shlex.split(line), command=PRIVATE, env=ENV | env, check=check)


@pytest.mark.parametrize(
    ("line", "needs"),
    [
        (f"{RUN} accelerate launch --multi_gpu --num_processes=2 train.py", "accelerate"),
        (f"{RUN} deepspeed --num_gpus=2 --master_addr=127.0.0.1 train.py", "deepspeed"),
        (f"{RUN} python train.py spawn", None),
        (f"{RUN} python train.py fork", None),
        (f"{RUN} {MPIRUN} python train.py", "mpirun.openmpi"),
        (f"{MPIRUN} {RUN} python train.py", "mpirun.openmpi"),
    ],
    ids=["accelerate", "deepspeed", "spawn", "fork", "before mpirun", "after mpirun"],
)
def test_a_launchers_ranks_land_in_one_run(tmp_path, line, needs):
    job = launch(tmp_path, line, needs=needs)
    assert assert_finished(job)["name"].startswith("train-")
    assert not list(job.run_dir.glob("node-*")) and "dmon" not in job.output


def test_under_torchrun_the_weights_and_the_output_are_as_without_it(tmp_path):
    plain, job = (launch(tmp_path, f"{prefix} {TORCHRUN} train.py") for prefix in ("", RUN))
    assert_finished(job)
    # torch's warnings begin with the time and a pid.
    lines = [sorted(re.sub(r"(?m)^\[?W\d.*?\]", "", each.output).splitlines()) for each in (plain, job)]
    assert lines[0] == lines[1]
    assert "rank 1" not in job.out(0)


@pytest.mark.parametrize("prefix", [f"{RUN} python", shlex.join(HARNESS)], ids=["dmon run", "harness"])
def test_the_ranks_that_lightning_starts(tmp_path, prefix):
    job = launch(tmp_path, f"{prefix} train.py", LIGHTNING, "lightning", PYTHONPATH=str(ROOT))
    assert_finished(job)


def test_ray_trains_local_workers(tmp_path):
    job = launch(tmp_path, f"{RUN} python train.py", RAY, "ray", RAY_USAGE_STATS_ENABLED="0")
    assert_finished(job)


def test_each_job_of_a_shell_script_is_a_run_and_no_other_process_is(tmp_path):
    write_script(tmp_path, "import torch; torch.save(torch.ones(2), 'data.pt')", "prepare.py")
    script = (
        f"python prepare.py\npython -c 'import torch, absent' || true\n{TORCHRUN} train.py\npython train.py"
    )
    write_script(tmp_path, script, "sweep.sh")
    launch(tmp_path, f"{RUN} bash sweep.sh")
    second, first = runs(tmp_path)
    assert [(each["state"], each["world_size"], each["step"]) for each in (first, second)] == [
        ("finished", 2, STEPS),
        ("finished", 1, STEPS),
    ]
    assert first["name"].startswith("sweep-") and second["name"] == f"{first['name']}-2"


def test_a_torchrun_restart_continues_the_run(tmp_path):
    fault = "if rank == 1 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': os.abort()"
    line = f"{RUN} torchrun --nproc-per-node=2 --max-restarts=1 --rdzv-backend=c10d --local-addr=127.0.0.1"
    env = {"AT_STEP_3": fault, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    job = launch(tmp_path, f"{line} --rdzv-endpoint=127.0.0.1:29500 train.py", **env)
    (found,) = runs(tmp_path)
    assert (found["state"], found["attempts"]) == ("finished", 2)
    assert [start.get("may_restart") for start in job.records(1, "start")] == [True, None]


@pytest.mark.parametrize(
    ("when", "fault", "cause", "words"),
    [
        ("BEFORE", "open('shard.bin')", "exception", "shard.bin"),
        ("AT_STEP_3", "os.kill(os.getpid(), signal.SIGKILL)", "killed", "SIGKILL"),
        ("AT_STEP_3", "__import__('ctypes').string_at(0)", "segfault", "train.py"),
    ],
    ids=["before training", "killed", "segfault"],
)
def test_the_rank_that_died_is_named(tmp_path, when, fault, cause, words):
    job = launch(tmp_path, f"{RUN} {TORCHRUN} train.py", check=False, **{when: f"if rank == 1: {fault}"})
    (found,) = runs(tmp_path)
    diagnosis = found["diagnosis"]
    assert (job.code, found["state"], diagnosis["rank"], diagnosis["cause"]) == (1, "failed", 1, cause)
    assert words in diagnosis["message"]
    assert ("Segmentation fault" in job.out(1), "Fatal Python" in job.output) == (cause == "segfault", False)


@pytest.mark.parametrize(
    "fault",
    ["time.sleep(999)", "__import__('ctypes').PyDLL(None).system(b'exec sleep 600')"],
    ids=["asleep", "holding the GIL"],
)
def test_the_rank_that_hangs_is_named_with_its_line(tmp_path, fault):
    need_namespaces()
    write_script(tmp_path, TRAIN)
    env = ENV | {"AT_STEP_3": f"if rank == 1: {fault}"}
    with started(tmp_path, *shlex.split(f"{RUN} {TORCHRUN} train.py"), command=PRIVATE, env=env):

        def diagnosis():
            found = [each["diagnosis"] for each in runs(tmp_path, "--hang-after", 12) if each["diagnosis"]]
            return found and "train.py" in found[0]["message"] and found[0]

        assert wait_until(diagnosis)["rank"] == 1


def test_a_job_that_is_still_starting_says_where_each_rank_stands(tmp_path):
    need_namespaces()
    write_script(tmp_path, TRAIN)
    os.mkfifo(tmp_path / "go")
    env = ENV | {"BEFORE": "rank == 1 and open('go').read()"}
    with started(tmp_path, *shlex.split(f"{RUN} {TORCHRUN} train.py"), command=PRIVATE, env=env) as job:
        wanted = (
            "STARTING",
            "Starting for",
            "rank 1 is in work (train.py",
            "rank 0 is waiting in init_process",
        )

        def status():
            return " ".join(run(tmp_path, "status", command=DMON, check=False).output.split())

        job.until(lambda: (shown := status()) and all(words in shown for words in wanted))
        job.until(lambda: any("stack" in beat for beat in job.records(0, "beat")))
        assert json.loads(run(tmp_path, "stacks", "--json", command=DMON).output)["suspect"]["rank"] == 1
        (tmp_path / "go").write_text("")
        assert_finished(job.wait())


@pytest.mark.parametrize(
    ("line", "size"),
    [
        (f"srun {RUN} python train.py", 2),
        (f"{RUN} srun python train.py", 2),
        (
            f"srun {RUN} {TORCHRUN} --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=node01 train.py",
            4,
        ),
    ],
    ids=["after srun", "before srun", "torchrun on each node"],
)
def test_two_slurm_nodes(slurm, tmp_path, line, size):  # noqa: F811
    write_script(tmp_path, TRAIN)
    job_id = slurm.submit(tmp_path, line, "--nodes=2", "--ntasks-per-node=1", env={"PYTHONPATH": ""})
    job = Job(tmp_path, console=tmp_path / f"slurm-{job_id}.out")
    assert slurm.wait(job_id) == "COMPLETED", job.output
    found = assert_finished(job, size)
    assert (found["name"], {rank["host"] for rank in found["ranks"]}) == (
        f"train-{job_id}",
        {"node01", "node02"},
    )
    assert "dmon" not in job.output


def test_dmon_stop_ends_a_shell_script_and_its_launcher(tmp_path):
    need_namespaces()
    write_script(tmp_path, TRAIN)
    line, env = f"{RUN} bash -c '{TORCHRUN} train.py; echo ended'", ENV | {"AT_STEP_3": "time.sleep(999)"}
    with started(tmp_path, *shlex.split(line), command=PRIVATE, env=env) as job:
        job.until(lambda: job.steps(0) and job.steps(1))
        run(tmp_path, "stop", "--yes", command=DMON)
        assert job.wait().code == -signal.SIGTERM
        wait_until(lambda: job.records(0, "end") and job.records(1, "end"))
    assert runs(tmp_path)[0]["state"] == "stopped"


@pytest.mark.parametrize("source", ["import absent", TRAIN], ids=["fails before torch", "hangs"])
def test_the_manuals_batch_script_ends_its_job(slurm, tmp_path, source):  # noqa: F811
    write_script(tmp_path, source)
    script = re.search(r"```sh\n(dmon wait .*?)```", (ROOT / "docs/run.md").read_text(), re.DOTALL)[1]
    script = script.replace("dmon ", f"{shlex.join(DMON)} ").replace("logs/", "logs/ --hang-after 12")
    env = {"AT_STEP_3": "if rank == 1: time.sleep(999)"}
    job_id = slurm.submit(tmp_path, script, "--nodes=2", "--ntasks-per-node=1", env=env)
    assert slurm.wait(job_id) == "FAILED"
    assert ("absent" if "absent" in source else "rank 1 (node02)") in (
        tmp_path / f"slurm-{job_id}.out"
    ).read_text()
