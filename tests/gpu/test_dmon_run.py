"""`dmon run` on GPUs, in an environment that has torch and nothing else."""

import json
import os
import signal
import sys
from contextlib import ExitStack

import pytest

from tests.harness.environments import only_torch
from tests.harness.followed import DMON_RUN, runs
from tests.harness.jobs import started, wait_until, write_script

SCRIPT = """
import json, os, sys, time, torch, torch.distributed as dist
from pathlib import Path
from tests.gpu.device import contexts, kernel

def load_shard():
    time.sleep(999)

def work(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(8):
        if (rank, step) == (1, 5):
            load_shard()
        Path(f"contexts{rank}").write_text(json.dumps(contexts()))
        kernel(0.1)
        loss = model(torch.ones(4, 2, device="cuda")).pow(2).mean()
        loss.backward()
        optimizer.step()
    print(loss.item())

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method=sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_each_rank_has_its_gpus_readings_and_the_one_that_hangs_is_named(gpus, tmp_path, method):
    python = only_torch(tmp_path / "env") if gpus.simulated else sys.executable
    command, script = [*DMON_RUN, python], write_script(tmp_path, SCRIPT)
    with started(tmp_path, script, method, command=command, env=gpus.env(2)) as job, ExitStack() as ending:
        # A rank that waits for its GPU outlives its parent, and would hold memory during later tests.
        ending.callback(os.killpg, job.process.pid, signal.SIGKILL)
        job.until(lambda: all(job.records(rank, "gpu") for rank in (0, 1)))
        (found,) = wait_until(
            lambda: [each for each in runs(tmp_path, "--hang-after", 12) if each["diagnosis"]]
        )
        assert (found["diagnosis"]["rank"], found["step"]) == (1, 5)
        assert "load_shard" in found["diagnosis"]["message"]
        readings = [job.records(rank, "gpu")[-1] for rank in (0, 1)]
        assert len({reading["uuid"] for reading in readings}) == 2 and all(
            "temp_c" in each for each in readings
        )
        assert [json.loads((tmp_path / f"contexts{rank}").read_text()) for rank in (0, 1)] == [[0], [1]]
