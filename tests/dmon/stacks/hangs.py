"""A plain DDP job that knows nothing of dmon, in which rank CULPRIT meets the fault FAULT."""

import json
import os
import signal
from pathlib import Path

from tests.commands import installed

# Each fault, with the function in which its rank stands.
FAULTS = {
    "sleep": "wait_for_shard",
    "busy": "spin",
    "loader": "read_sample",
    "barrier": "save_alone",
    "stop": "freeze",
}
SCRIPT = """
import os, signal, sys, time
from pathlib import Path
import torch, torch.distributed as dist

FAULT, CULPRIT = os.environ.get("FAULT"), int(os.environ.get("CULPRIT", 1))

def arrive(rank):
    Path(f"arrived{rank}.tmp").write_text(str(os.getpid()))
    os.rename(f"arrived{rank}.tmp", f"arrived{rank}")

def wait_for_shard():
    time.sleep(600)

def spin():
    count = 0
    while True:
        count += 1
        count %= 7

def read_sample():
    time.sleep(600)

def save_alone():
    dist.barrier()

def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)

def open_dead_file():
    # The parent of a child that has not yet called exec is in uninterruptible sleep.
    os.mkfifo("fifo")
    os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 9, "fifo", os.O_RDONLY, 0)])

def first_part():
    time.sleep(0.4)

def second_part():
    time.sleep(0.4)

def work_alone():
    while True:
        first_part()
        second_part()

class Samples(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.rank = rank
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        if FAULT == "loader" and self.rank == CULPRIT and index == 3:
            read_sample()
        return torch.ones(4)

def train(me):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    faults = {"sleep": wait_for_shard, "busy": spin, "barrier": save_alone, "stop": freeze,
              "disk": open_dead_file, "work": work_alone}
    loader = torch.utils.data.DataLoader(Samples(me), num_workers=2, multiprocessing_context="fork")
    for step, batch in enumerate(loader):
        if step == 3 and (FAULT == "all" or (me == CULPRIT and FAULT in faults)):
            faults.get(FAULT, wait_for_shard)()
        if me == CULPRIT and FAULT == "slow":
            time.sleep(0.7)
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        if step < 3 and me == 0:
            print(f"step {step + 1}/100 loss {loss.item():.4f}", flush=True)
        if step == 2:
            arrive(me)

def spawned(rank, world_size):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=world_size)
    train(dist.get_rank())

def spawned_without_telling(index):
    spawned(index, 2)

if __name__ == "__main__":
    if method := os.environ.get("SPAWN"):
        function, arguments = (spawned_without_telling, ()) if "UNTOLD" in os.environ else (spawned, (2,))
        torch.multiprocessing.start_processes(function, arguments, 2, start_method=method)
    elif "RANK" in os.environ:
        dist.init_process_group("gloo")
        train(dist.get_rank())
    else:
        names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "SLURM_PROCID", "SLURM_NTASKS")
        spawned(*[int(os.environ[name]) for name in names if name in os.environ][:2])
"""


def arrived(folder, ranks):
    """The ranks' pids, once all have come to the step of the fault."""
    paths = [Path(folder, f"arrived{rank}") for rank in range(ranks)]
    return all(path.exists() for path in paths) and [int(path.read_text()) for path in paths]


def kill(pids):
    """A stopped rank would outlast its launcher's SIGTERM."""
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def stacks_of(*arguments, **options):
    done = installed("stacks", *arguments, "--json", **options)
    assert done.code == 0, done.err
    return json.loads(done.out)


def settled(*arguments, **options):
    """The report once no rank is still on its way to where it hangs, as on a busy machine one may be."""
    for _ in range(10):
        report = stacks_of(*arguments, **options)
        if all(group["motion"] != "moves" for group in report["groups"]):
            break
    return report


def functions(group):
    """Those of the rank and of its loader workers that are at work."""
    stacks = [group["stack"], *(worker["stack"] for worker in group["workers"])]
    return [frame["function"] for stack in stacks for frame in stack]


def ranks_in(report):
    return [group["ranks"] for group in report["groups"]]
