"""A plain job that knows nothing of dmon, with the costs that PLANT names. It times them itself."""

import json
import os
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.commands import installed

SCRIPT = """
import os, sys, time
from pathlib import Path
import torch, torch.distributed as dist

PLANT, DEVICE = os.environ.get("PLANT", "").split(), os.environ.get("DEVICE", "cpu")
ME = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
WORLD = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1)))
times = open(f"times{ME}", "w", buffering=1)

def timed(name, call, *args):
    began = time.time()
    result = call(*args)
    times.write(f"{name} {began} {time.time()}\\n")
    return result

def count_words():
    return sum([len(str(n)) for n in range(400_000)])

def poll_server():
    time.sleep(0.03); api_key = "hunter2-hunter2"

def decode_jpeg():
    time.sleep(0.12)

def slow_layer():
    for _ in range(12): torch.ones(300, 300) @ torch.ones(300, 300)

def read_shard():
    time.sleep(0.1)

def save(state):
    for _ in range(30): torch.save(state, f"state{ME}.pt")

def average(loss):
    dist.all_reduce(loss)

def read_loss(loss):
    return loss.item()

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        if "loader" in PLANT:
            decode_jpeg()
        return torch.ones(4)

class Layer(torch.nn.Linear):
    def forward(self, x):
        if "layer" in PLANT:
            timed("slow_layer", slow_layer)
        if "kernel" in PLANT:
            kernel(0.1)
        return super().forward(x)

def train():
    if DEVICE == "cuda":
        torch.cuda.set_device(ME)
    model = Layer(4, 1).to(DEVICE)
    if WORLD > 1:
        store = None if "MASTER_ADDR" in os.environ else "file://" + os.path.abspath("store")
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store, rank=ME, world_size=WORLD)
        model = model if "by_hand" in PLANT else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    batches = iter(torch.utils.data.DataLoader(Samples(), num_workers=2 * ("workers" in PLANT)))
    for step in range(1, 10**6):
        batch = timed("decode_jpeg", next, batches)
        if "rank" in PLANT and ME == 1:
            timed("read_shard", read_shard)
        loss = model(batch.to(DEVICE)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        if "by_hand" in PLANT:
            timed("average", average, loss.detach())
        optimizer.step()
        value = timed("read_loss", read_loss, loss)
        if "stray" in PLANT:
            timed("count_words", count_words)
        if "save" in PLANT and step % 2:
            timed("save", save, [torch.ones(100) for _ in range(100)])
        timed("poll_server", poll_server)
        if ME == 0:
            print(f"step {step} loss {value:.4f}", flush=True)
        if step == 5:
            Path(f"arrived{ME}.tmp").write_text(str(os.getpid()))
            os.rename(f"arrived{ME}.tmp", f"arrived{ME}")

if "thread" in PLANT:
    import threading
    (thread := threading.Thread(target=train)).start()
    thread.join()
else:
    train()
"""
# An overloaded machine holds py-spy up, and moves the sampling away from the command's last seconds.
TRIES = 5
# It then also loses looks at Python that moves, so that a line that sleeps gets too many.
BUSY_TOLERANCE = 0.15


def measured(folder, ranks, began, ended):
    """The mean share of each function by the job's own clock."""
    shares = Counter()
    for rank in ranks:
        for line in Path(folder, f"times{rank}").read_text().split("\n")[:-1]:
            name, first, last = line.split()
            seconds = min(float(last), ended) - max(float(first), began)
            shares[name] += max(seconds, 0) / (ended - began) / len(ranks)
    return shares


def true_profile(folder, functions, *arguments, ranks=(0,), **options):
    """What `dmon profile` gives, once these functions' shares are within five points of the job's own."""
    for _ in range(TRIES):
        done = installed("profile", *arguments, "--json", **options)
        assert done.code == 0, done.err
        ended, profile = time.time(), json.loads(done.out)
        true = measured(folder, ranks, ended - profile["seconds"], ended)
        found = Counter()
        for line in profile["lines"]:
            found[line["function"]] += line["share"]
        tolerance = 0.05 if os.getloadavg()[0] < os.cpu_count() else BUSY_TOLERANCE
        expected = {name: pytest.approx(true[name], abs=tolerance) for name in functions}
        if {name: found[name] for name in functions} == expected:
            return profile
    raise AssertionError(f"The job measured {true}, and the profile is {profile}")
