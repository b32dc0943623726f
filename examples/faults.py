"""The example's GPT, with one rank made to fail in a chosen way, to see what dmon says.

python -m harness --nproc 3 examples/faults.py --fault sleep --rank 1 --at 200

With --step-seconds and --vram-gib, the small model takes the time and the memory of a large one.
"""

import argparse
import ctypes
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from itertools import chain, repeat
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from train_gpt import CONTEXT, GPT, VOCABULARY, Windows, evaluate, load_text, warm_up_then_cosine

import harness


def load_shard() -> None:
    time.sleep(86_400)


def poll_for_file() -> None:
    while True:
        pass


def decode_in_c() -> None:
    """A deadlock in native code. PyDLL does not let go of the GIL."""
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def resize_image() -> None:
    ctypes.string_at(0)


def read_label() -> None:
    raise KeyError("label")


def weight_histogram(model: torch.nn.Module, seconds: float) -> Counter[float]:
    """Counts in plain Python, for as long as that would take with a large model."""
    weights, counts = next(model.parameters()).flatten()[:1000].tolist(), Counter[float]()
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        counts.update([round(weight, 2) for weight in weights])
    return counts


# What the faulty rank does once, as it begins its step.
AT_ONCE: dict[str, Callable[[], object]] = {
    "exception": read_label,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": resize_image,
    "sleep": load_shard,
    "spin": poll_for_file,
    "gil": decode_in_c,
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "barrier": lambda: dist.barrier(),
}
LASTING = (
    "slow-loader",
    "slow-compute",
    "nan",
    "blank-sample",
    "long-eval",
    "leak",
    "stray-python",
    "long-batch",
)
GIB = 2**30
# What the fault `leak` keeps of each step.
LEAK_GIB = 0.1
# Under the fault `long-batch`, all batches but the faulty ones are cut to this length.
USUAL_LENGTH = 24


class SlowWindows(Windows):
    delay_s = 0.0
    is_next_blank = False

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if self.delay_s:
            time.sleep(self.delay_s)
        text, following = super().__getitem__(index)
        is_blank, self.is_next_blank = self.is_next_blank, False
        return torch.zeros_like(text) if is_blank else text, following


class ScaledEmbedding(torch.nn.Embedding):
    """Makes up for a text's padding, and so divides by zero if there is nothing else."""

    def forward(self, input: Tensor) -> Tensor:
        filled = (input != 0).float().mean(dim=1)
        return super().forward(input) / filled[:, None, None]


class IdleOptimizer(torch.optim.Optimizer):
    """Only holds state. It skips `Optimizer.__init__`, so the harness takes it for nothing that trains."""

    def __init__(self, state: list[Tensor]) -> None:
        vars(self).update(param_groups=[], state={"moments": state})


class LargeModelCost:
    """Takes the time and the GPU memory that a large model would, and computes nothing."""

    def __init__(self, device: str, vram_gib: float) -> None:
        self._device, self._activations_gib = device, vram_gib * 0.4
        self._weights = torch.nn.ParameterList(
            torch.nn.Parameter(piece, requires_grad=False) for piece in self._allocate(vram_gib * 0.15)
        )
        for weight in self._weights:
            weight.grad = torch.empty_like(weight)
        self._optimizer = IdleOptimizer(self._allocate(vram_gib * 0.3))
        self._kept: list[list[Tensor]] = []
        # Each rank's longest batch differs, and so does its memory.
        self._activations_gib *= random.Random(os.environ.get("RANK")).uniform(0.8, 1)
        self._cycles_per_s = self._measure_clock() if device == "cuda" else 0.0

    def step(self, seconds: float, leak: bool, length: float) -> list[Tensor]:
        """Returns the activations, for a batch of `length` times the usual length."""
        if leak:
            self._kept.append(self._allocate(LEAK_GIB))
        activations = self._allocate(self._activations_gib * length)
        if self._device == "cuda":
            torch.cuda._sleep(int(seconds * self._cycles_per_s))
        else:
            time.sleep(seconds)
        return activations

    def _allocate(self, gib: float) -> list[Tensor]:
        """In pieces of one size, which do not fragment the memory."""
        size, count = int(LEAK_GIB * GIB), round(gib / LEAK_GIB)
        return [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(count)]

    @staticmethod
    def _measure_clock(cycles: int = 10**9) -> float:
        """The rate of the GPU's clock, in which `torch.cuda._sleep` counts."""
        torch.cuda.synchronize()
        began = time.monotonic()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        return cycles / (time.monotonic() - began)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=[*AT_ONCE, *LASTING])
    parser.add_argument("--rank", type=int, default=1, help="the rank that fails, or -1 for all")
    parser.add_argument("--at", type=int, default=20, help="the step at which it does")
    parser.add_argument("--until", type=int, default=10**9, help="the step at which slowness passes")
    parser.add_argument(
        "--seconds", type=float, default=0.03, help="how much slower, or how long it evaluates"
    )
    parser.add_argument("--once", type=Path, help="a file that notes the fault, so that a restart passes it")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--step-seconds", type=float, default=0.0, help="how much longer each step takes")
    parser.add_argument("--vram-gib", type=float, default=0.0, help="how much more memory it takes, at most")
    parser.add_argument("--ddp", type=float, metavar="TIMEOUT", help="set up DDP itself, as under torchrun")
    args = parser.parse_args()
    if args.ddp and args.device == "cuda":
        parser.error("--ddp runs on the CPU only")
    return args


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    text, held_out = load_text()
    training = SlowWindows(text.text)
    batches = chain.from_iterable(repeat(DataLoader(training, args.batch_size, shuffle=True, drop_last=True)))
    eval_loader = DataLoader(held_out, batch_size=32)
    gpt, cost = GPT().to(args.device), LargeModelCost(args.device, args.vram_gib)
    if args.fault == "blank-sample":
        gpt.characters = ScaledEmbedding(VOCABULARY, gpt.characters.embedding_dim, device=args.device)
    if args.ddp:
        dist.init_process_group("gloo", timeout=timedelta(seconds=args.ddp))
    model = DistributedDataParallel(gpt) if args.ddp else gpt
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: warm_up_then_cosine(step, args.steps)
    )
    state = harness.resume(model=gpt, optimizer=optimizer, schedule=schedule, every=100)
    is_faulty = args.rank in (-1, int(os.environ.get("RANK", 0))) and not (args.once and args.once.exists())

    for done in state.steps(args.steps):
        step = done + 1
        fault = args.fault if is_faulty and args.at <= step < args.until else None
        if fault and step == args.at:
            if args.once:
                args.once.write_text(str(time.time()))
            AT_ONCE.get(fault, lambda: None)()
        training.delay_s = args.seconds / args.batch_size if fault == "slow-loader" else 0.0
        training.is_next_blank = fault == "blank-sample" and step == args.at
        usual = USUAL_LENGTH if args.fault == "long-batch" else CONTEXT
        length = CONTEXT if fault == "long-batch" else usual
        loss = model(*(part[:, :length].to(args.device) for part in next(batches)))
        seconds = args.step_seconds + (args.seconds if fault == "slow-compute" else 0.0)
        activations = cost.step(seconds, fault == "leak", length / usual)
        (loss * float("nan") if fault == "nan" else loss).backward()
        del activations
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if fault == "stray-python":
            weight_histogram(gpt, args.seconds)
        if step % 10 == 0:
            print(f"step {step}  loss {loss.item():.4f}")
        if step % 50 == 0:
            print(f"step {step}  eval_loss {evaluate(gpt, eval_loader, args.device):.4f}")
        until = time.monotonic() + (args.seconds if fault == "long-eval" and step == args.at else 0.0)
        while time.monotonic() < until:
            evaluate(gpt, eval_loader, args.device)


if __name__ == "__main__":
    main()
