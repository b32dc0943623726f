"""Real launchers, each with two ranks. Their helpers and the loader's workers must not count as ranks."""

import shutil
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.dmon.stacks.hangs import SCRIPT, arrived, functions, ranks_in, settled
from tests.harness import jobs
from tests.slurm import need_namespaces

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent
LIGHTNING = """
import os, time, torch, lightning
from pathlib import Path

def wait_for_shard():
    time.sleep(600)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch, step):
        if step == 3:
            Path(f"arrived{self.global_rank}").write_text("0")
            if self.global_rank == int(os.environ["CULPRIT"]):
                wait_for_shard()
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(99, 4), num_workers=1))
"""


@contextmanager
def launched(folder, line, source=SCRIPT, ranks=2, **env):
    need_namespaces()
    jobs.write_script(folder, source)
    env = {"FAULT": "sleep", "PATH": f"{BIN}:{jobs.environment()['PATH']}"} | env
    with jobs.started(folder, "sh", "-c", line, command=jobs.PRIVATE, env=env) as job:
        try:
            job.until(lambda: arrived(folder, ranks))
            yield job
        finally:
            for process in psutil.Process(job.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()


def assert_named(report, rank):
    assert report["suspect"]["rank"] == rank and ranks_in(report) == [[rank], [1 - rank]], report
    assert "wait_for_shard" in functions(report["groups"][0])


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("torchrun --nproc-per-node=2 train.py 2>&1 | cat | tee train.log", {}),
        ("mpirun --allow-run-as-root --oversubscribe -np 2 python train.py > train.log", {}),
        ("deepspeed --num_gpus 2 --master_addr 127.0.0.1 train.py > train.log", {"DS_ACCELERATOR": "cpu"}),
        ("python train.py > train.log", {"SPAWN": "spawn"}),
        ("python train.py > train.log", {"SPAWN": "fork"}),
    ],
    ids=["torchrun", "mpirun", "deepspeed", "spawn", "fork"],
)
def test_a_log_leads_to_the_ranks_of_each_launcher(tmp_path, line, env):
    if not ((BIN / (program := line.split()[0])).exists() or shutil.which(program)):
        pytest.skip(f"{program} is not installed")
    with launched(tmp_path, line, **env):
        assert_named(settled(tmp_path / "train.log"), 1)


@pytest.mark.skipif(not find_spec("lightning"), reason="Lightning is not installed")
def test_lightnings_first_rank_is_also_its_launcher(tmp_path):
    with launched(tmp_path, "python train.py", LIGHTNING, CULPRIT="0") as job:
        assert_named(settled("--pid", job.process.pid), 0)


def test_a_spawned_rank_that_nothing_numbers_is_unknown_and_still_named_by_its_pid(tmp_path):
    """The task's number, which both inherit, is not their rank."""
    task = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    with launched(tmp_path, "python train.py", SPAWN="fork", UNTOLD="1", **task) as job:
        report = settled("--pid", job.process.pid)
    assert ranks_in(report) == [[None], [None]] and report["suspect"]["rank"] is None
    assert report["message"].startswith(f"Process {arrived(tmp_path, 2)[1]} (")


def test_a_rank_that_hangs_before_it_imports_torch_is_named(tmp_path):
    source = """
import os, time
from pathlib import Path
def wait_for_shard():
    time.sleep(600)
if os.environ["RANK"] == "0":
    import torch.distributed as dist
Path("arrived" + os.environ["RANK"]).write_text("0")
dist.init_process_group("gloo") if os.environ["RANK"] == "0" else wait_for_shard()
"""
    with launched(tmp_path, "torchrun --nproc-per-node=2 train.py", source) as job:
        assert_named(settled("--pid", job.process.pid), 1)
