"""What the tests of `harness.resume` share: a job runs whole, and then again from one of its checkpoints."""

import shutil

import torch

from harness.checkpoint import files


def folder_of(job):
    return job.run_dir / "checkpoints"


def saved_steps(job):
    return sorted(files.read(path)["step"] for path in files.newest_first(folder_of(job)))


def with_checkpoints(job, *steps):
    """A new folder for a job, whose run has only these checkpoints."""
    folder = job.folder / f"again{len(list(job.folder.glob('again*')))}"
    (target := folder / "logs/run/checkpoints").mkdir(parents=True)
    for path in (path for step in steps for path in folder_of(job).glob(f"step-{step:08d}.*")):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, target / path.name)
    return folder


def assert_same_end(job, whole, from_step, tolerance=0.0):
    assert job.column("step") == whole.column("step")[from_step:], job.output
    for own, expected in zip(job.results(), whole.results(), strict=False):
        torch.testing.assert_close(own, expected, rtol=0, atol=tolerance)


def notes(job):
    return " ".join(note["message"] for note in job.records(0, "note"))


def failures(job):
    return [(record["step"], record["error"]) for record in job.records(0, "checkpoint_failed")]


# The ranks divide each batch among them, so that any number of them trains the same model.
SHARDED = """
import harness, torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
HOW, SIZE = os.environ["HOW"], int(os.environ.get("WORLD_SIZE", 1))
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(RANK)
model = mlp().to(device)
if HOW != "plain":
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = dist.init_device_mesh(device, (SIZE,))
if HOW == "hsdp":
    mesh = dist.init_device_mesh(device, (2, SIZE // 2), mesh_dim_names=("replicate", "shard"))
for module in (model[0], model[2], model) if HOW in ("fsdp2", "hsdp") else ():
    fully_shard(module, mesh=mesh)
if HOW.startswith("fsdp1"):
    model = FullyShardedDataParallel(model, device_id=RANK, use_orig_params=HOW == "fsdp1-orig")
if HOW == "tp":
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
if HOW in ("ddp", "zero"):
    model = nn.parallel.DistributedDataParallel(model)
if HOW == "zero":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
else:
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, foreach=False)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
state = harness.resume(model=model, optimizer=optimizer, scheduler=scheduler, every=2)
for step in state.steps(6):
    rows = torch.arange(step * 6, step * 6 + 12)[slice(None) if HOW == "tp" else slice(RANK, None, SIZE)]
    optimizer.zero_grad()
    F.mse_loss(model(X[rows].to(device)), Y[rows].to(device)).backward()
    optimizer.step()
    scheduler.step()
    exec(os.environ.get("DO", ""))
with torch.no_grad():
    report(outputs=(model(X.to(device)) + 0).cpu())
"""
