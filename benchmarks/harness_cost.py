"""What the harness costs a step: `python benchmarks/harness_cost.py`.

The jobs that are compared stay alive together and take turns, a block of steps each, so that a busy
machine slows them alike. Each figure is the median over the turns.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any

OBSERVING_TARGET_US = 100
DDP_TARGET = 1.10
TURNS = 20
# A few microseconds show only over many short turns.
SHORT_TURNS = 400
# For each model: vocabulary, width, hidden layers, rows in a batch, steps in a turn.
MODELS = {
    "tiny": (16, 4, 1, 2, 10),
    "2.1 M parameters": (512, 512, 6, 4, 3),
    "200 small tensors": (64, 32, 99, 4, 3),
}
Turn = Callable[[], tuple[float, float]]


def train(model_name: str, micro_batches: int, by_hand: bool, address: str) -> None:
    """One rank. Rank 0 answers each turn with a step's wall time and this thread's processor time."""
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler

    vocabulary, width, layers, rows, steps = MODELS[model_name]
    if "RANK" not in os.environ and hasattr(os, "sched_setaffinity"):
        # Cores differ in how busy their neighbours are, so lone jobs take their turns on the same one.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.manual_seed(0)
    hidden = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())]
    model: Any = nn.Sequential(nn.Embedding(vocabulary, width), *hidden, nn.Linear(width, vocabulary))
    data: Any = torch.randint(vocabulary, (2 * rows * steps * micro_batches * (SHORT_TURNS + 1), 32))
    if by_hand:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = iter(
        DataLoader(data, rows, sampler=DistributedSampler(data, shuffle=False) if by_hand else None)
    )
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        while link.recv(1):
            wall, processor = time.perf_counter(), time.thread_time()
            for _ in range(steps):
                for part in range(micro_batches):
                    batch = next(batches)
                    with model.no_sync() if by_hand and part < micro_batches - 1 else nullcontext():
                        loss = nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten())
                        (loss / micro_batches).backward()
                optimizer.step()
                optimizer.zero_grad()
            spent = time.perf_counter() - wall, time.thread_time() - processor
            link.sendall(f"{spent[0] / steps} {spent[1] / steps}".encode())


@contextmanager
def job(launcher: list[str], ranks: int, *arguments: str) -> Iterator[Turn]:
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX) as server,
        ExitStack() as stack,
    ):
        server.bind(address := f"{folder}/turns")
        server.listen()
        server.settimeout(300)
        command = [
            sys.executable,
            *launcher,
            str(Path(__file__).resolve()),
            "--turns-at",
            address,
            *arguments,
        ]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        stack.enter_context(subprocess.Popen(command, cwd=folder, env=variables, stderr=subprocess.DEVNULL))
        links = [stack.enter_context(server.accept()[0]) for _ in range(ranks)]

        def turn() -> tuple[float, float]:
            for link in links:
                link.sendall(b".")
            answers = [[float(word) for word in link.recv(100).split()] for link in links]
            return max(wall for wall, _ in answers), max(processor for _, processor in answers)

        turn()
        yield turn


def observing_us() -> tuple[float, float]:
    with job([], 1, "tiny") as plain, job(["-m", "harness"], 1, "tiny") as observed:
        pairs = [(plain()[1], observed()[1]) for _ in range(SHORT_TURNS)]
    return median(b - a for a, b in pairs) * 1e6, median(a for a, _ in pairs) * 1e6


def against_ddp(model: str, micro_batches: int) -> tuple[float, float]:
    arguments = model, "--micro-batches", str(micro_batches)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    with (
        job(torchrun, 2, *arguments, "--by-hand") as ddp,
        job(["-m", "harness", "--nproc=2"], 2, *arguments) as unedited,
    ):
        pairs = [(ddp()[0], unedited()[0]) for _ in range(TURNS)]
    return median(b / a for a, b in pairs), median(a for a, _ in pairs) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--micro-batches", type=int, default=1, help=argparse.SUPPRESS)
    parser.add_argument("--by-hand", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--turns-at", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.turns_at:
        train(given.model, given.micro_batches, given.by_hand, given.turns_at)
        return 0
    added, base = observing_us()
    print(
        f"observing adds {added:.0f} µs to a step of {base:.0f} µs (target: {OBSERVING_TARGET_US})",
        flush=True,
    )
    met = added <= OBSERVING_TARGET_US
    for model, micro_batches in [("2.1 M parameters", 1), ("200 small tensors", 1), ("2.1 M parameters", 4)]:
        ratio, ddp_ms = against_ddp(model, micro_batches)
        work = model + f" in {micro_batches} micro-batches, against no_sync" * (micro_batches > 1)
        print(f"{work}: {ratio:.2f} x DDP's step of {ddp_ms:.0f} ms (target: {DDP_TARGET:.2f})", flush=True)
        met &= ratio <= DDP_TARGET
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
