"""Three kinds of NCCL job, each from its real launcher to `dmon status` and the screen."""

import json
import re
import shutil
import sys
from importlib.util import find_spec
from statistics import median

import pytest

from dmon.model.curve import RECENT_STEPS
from tests.harness.jobs import HARNESS, PRIVATE, Job, environment, run
from tests.slurm import need_namespaces, slurm  # noqa: F401

pytestmark = pytest.mark.slow

DMON = [sys.executable, "-m", "tui"]
STEPS = 12
# Two rows of eight tokens.
TOKENS = 16
KERNEL_S = 0.2

START = """
import json
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tests.harness.jobs import read_records, wait_until
model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11))

def loss_of(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
"""
# Each of these three sets `rank`, `size`, `device`, and `train_on`, which returns the rank's own loss.
UNDER_MPIRUN = """
rank, size = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]))
dist.init_process_group("nccl", rank=rank, world_size=size)
torch.cuda.set_device(device)
model = DistributedDataParallel(model.to(device), device_ids=[device])
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

def train_on(rows):
    loss = loss_of(model, rows.to(device))
    own = loss.detach().clone()
    optimizer.zero_grad()
    loss.backward()
    dist.all_reduce(loss)
    loss /= size
    optimizer.step()
    return own
"""
UNDER_SRUN = """
rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
device = local_rank = rank % torch.cuda.device_count()
dist.init_process_group("nccl", rank=rank, world_size=size)
torch.cuda.set_device(local_rank)
model = DistributedDataParallel(model.to(local_rank), device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

def train_on(rows):
    loss = loss_of(model, rows.to(local_rank))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()
"""
WITH_DEEPSPEED = """
import deepspeed
deepspeed.init_distributed("nccl")
rank, size, device = dist.get_rank(), dist.get_world_size(), "cuda:0"
optimizer = torch.optim.AdamW(model.to(device).parameters(), 0.01)
config = {"train_micro_batch_size_per_gpu": 2, "fp16": {"enabled": True, "initial_scale_power": 8}}
config["zero_optimization"] = {"stage": STAGE, "reduce_bucket_size": 1000}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

def train_on(rows):
    loss = loss_of(engine, rows.to(device))
    engine.backward(loss)
    engine.step()
    return loss.detach()
"""
LOOP = f"""
held = torch.empty((rank + 1) * 2**30, dtype=torch.uint8, device=device)
losses, ends = [], [torch.cuda.Event(enable_timing=True) for _ in range({STEPS})]
for rows in DataLoader(TEXT.repeat(2, 1)[rank::size][: 2 * {STEPS}], 2):
    kernel({KERNEL_S})
    losses.append(train_on(rows))
    ends[len(losses) - 1].record()
seen = dict(losses=[loss.item() for loss in losses], uuid=str(torch.cuda.get_device_properties(device).uuid))
torch.cuda.synchronize()
seen["step_s"] = [began.elapsed_time(end) / 1000 for began, end in zip(ends, ends[1:])]
Path(f"seen{{rank}}.json").write_text(json.dumps(seen | dict(contexts=contexts())))
# The sensors are read every few seconds, and so short a job could end before a reading shows its memory.
(log,) = Path("logs").glob(f"*/rank{{rank}}.jsonl")
wait_until(lambda: any(record.get("used_bytes", 0) > len(held) for record in read_records(log)))
dist.destroy_process_group()
"""


def assert_shown(folder, hosts, devices):
    """The logs, the JSON and the screen all give each rank its own loss, pace and GPU."""
    pytest.importorskip("pexpect")
    pytest.importorskip("pyte")
    from tests.screens import Terminal

    job, size = Job(folder), len(devices)
    seen = [json.loads((folder / f"seen{rank}.json").read_text()) for rank in range(size)]
    (status,) = json.loads(run(folder, "status", "logs", "--json", command=DMON).output)["runs"]
    assert (status["state"], status["world_size"], status["step"]) == ("finished", size, STEPS)
    assert (status["alerts"], status["diagnosis"]) == ([], None)
    # A busy host makes a step longer than its kernel, so the job times its steps with events of its own.
    true_s = median(seen[0]["step_s"][-RECENT_STEPS:])
    assert status["tokens_per_s"] == pytest.approx(size * TOKENS / true_s, rel=0.25)
    assert len({tuple(own["losses"]) for own in seen}) == len({own["uuid"] for own in seen}) == size
    for rank, (own, shown) in enumerate(zip(seen, status["ranks"], strict=True)):
        assert [step["loss"] for step in job.steps(rank)] == pytest.approx(own["losses"], rel=2e-3)
        assert shown["loss"]["last"] == pytest.approx(own["losses"][-1], rel=2e-3)
        assert shown["vram_bytes"] // 2**30 == rank + 1
        assert hosts is None or shown["host"] == hosts[rank]
        assert own["contexts"] == [devices[rank]]
        assert {reading["uuid"] for reading in job.records(rank, "gpu")} == {f"GPU-{own['uuid']}"}

    with Terminal(*DMON, "logs", size=(160, 50), cwd=folder, env=environment()) as terminal:
        terminal.wait_for(f"Finished at step {STEPS}")
        for shown in status["ranks"]:
            # The driver's figure also counts the context.
            vram = rf"{shown['rank'] + 1}\.\d/[\d.]+ GiB"
            row = rf"(?m)^\W*{shown['rank']} +{shown['host']} .* {shown['loss']['last']:.3f} .* {vram}.* \d+%"
            terminal.wait_for(re.compile(row).search)


def test_ddp_under_mpirun_that_all_reduces_its_loss_in_place(train, gpus, tmp_path):
    need_namespaces()
    mpirun = shutil.which("mpirun.openmpi") or pytest.skip("Open MPI is not installed")
    command = [
        *PRIVATE,
        mpirun,
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-np",
        2,
        *HARNESS,
    ]
    run(tmp_path, train.script(tmp_path, START + UNDER_MPIRUN + LOOP), command=command, env=gpus.env(2))
    assert_shown(tmp_path, hosts=None, devices=[0, 1])


@pytest.fixture
def srun(gpus, request, train, tmp_path):
    """Runs a script on two nodes, to its end."""
    gpus.need_simulator("two nodes with GPUs of their own")
    cluster = request.getfixturevalue("slurm")

    def srun(source, *options):
        command = f"srun python -m harness {train.script(tmp_path, START + source + LOOP)}"
        job_id = cluster.submit(tmp_path, command, "--nodes=2", *options, env=gpus.env(2))
        assert cluster.wait(job_id) == "COMPLETED", (tmp_path / f"slurm-{job_id}.out").read_text()

    return srun


def test_ddp_under_srun_that_moves_tensors_to_its_local_rank(srun, tmp_path):
    srun(UNDER_SRUN, "--ntasks-per-node=2", "--gres=gpu:2")
    assert_shown(tmp_path, hosts=["node01", "node01", "node02", "node02"], devices=[0, 1, 0, 1])


@pytest.mark.skipif(not find_spec("deepspeed"), reason="deepspeed is not installed")
@pytest.mark.parametrize("zero_stage", ["0", "2"])
def test_deepspeed_in_fp16_on_cuda_0_with_one_gpu_to_a_node(srun, tmp_path, zero_stage):
    srun(WITH_DEEPSPEED.replace("STAGE", zero_stage), "--ntasks-per-node=1", "--gres=gpu:1")
    assert_shown(tmp_path, hosts=["node01", "node02"], devices=[0, 0])
