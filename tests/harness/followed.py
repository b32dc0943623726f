"""Runs real commands under `dmon run`, and reads the result as a user would."""

import json
import sys

from tests.harness.jobs import ROOT, run

# As an installed `dmon`, which puts nothing on the job's PYTHONPATH.
DMON = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}); import tui.__main__"]
DMON_RUN = [*DMON, "run"]
STEPS = 5
# With `spawn` or `fork` it starts two ranks itself. BEFORE, AT_STEP_3 and AFTER hold code for it to run.
TRAIN = f"""
import os, signal, sys, time, torch
import torch.distributed as dist
from pathlib import Path

def work(rank=None):
    for name in ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK") if rank is None and "RANK" not in os.environ else ():
        rank = int(os.environ[name]) if name in os.environ else rank
    if rank is not None:
        dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    elif "RANK" in os.environ:
        rank = int(os.environ["RANK"])
        exec(os.environ.get("BEFORE", ""))
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    rows = torch.randn(8, {STEPS}, 2)[rank or 0]
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(torch.utils.data.DataLoader(rows, num_workers=1), 1):
        exec(os.environ.get("AT_STEP_3", "") if step == 3 else "")
        optimizer.zero_grad()
        loss = model(batch).pow(2).mean()
        loss.backward()
        optimizer.step()
    weights = next(model.parameters()).tolist()
    os.write(1, f"rank {{rank or 0}} loss {{loss.item()}} weights {{weights}}\\n".encode())
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()

if __name__ == "__main__":
    if method := next((word for word in sys.argv if word in ("spawn", "fork")), None):
        torch.multiprocessing.start_processes(work, nprocs=2, start_method=method)
    else:
        work()
    exec(os.environ.get("AFTER", ""))
"""


def runs(folder, *flags):
    """What `dmon status` says of the folder's runs."""
    job = run(folder, "status", "logs", "--json", *flags, command=DMON, check=False)
    return json.loads(job.output)["runs"] if job.code == 0 else []


def assert_finished(job, size=2):
    """One run, with each rank's own steps and output, and no other process in it."""
    (found,) = runs(job.folder)
    assert (found["state"], found["world_size"], found["step"]) == ("finished", size, STEPS), job.output
    assert found["attempts"] == 1
    assert sorted(path.stem for path in job.run_dir.glob("rank*.jsonl")) == [f"rank{n}" for n in range(size)]
    for rank, shown in enumerate(found["ranks"]):
        assert [step["step"] for step in job.steps(rank)] == list(range(1, STEPS + 1))
        assert f"rank {rank} loss {shown['loss']['last']} " in job.out(rank)
    return found
