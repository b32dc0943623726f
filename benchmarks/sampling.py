"""What sampling the training thread costs it, and whether the samples favour a place.

One thread does the same work with and without the sampler, in turns. A cost is the median over the pairs.
"""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from statistics import median

import torch

from harness.observe.profile.lines import Place
from harness.observe.profile.sampling import Sampler

TARGET, TARGET_POINTS = 1.01, 5
PAIRS, TURN_S = 100, 0.25
SHARES_S = 40


def python(seconds: float = 0.0005) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def count_up(_: object = None) -> None:
    """It allocates nothing, since the speed of that changes by some percent with the state of the heap."""
    for _ in repeat(None, 50_000):
        pass


def training_step() -> Callable[[], None]:
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 0), torch.ones(32, 256)

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def rate(work: Callable[[], object], seconds: float) -> float:
    began, rounds = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < seconds:
        work()
        rounds += 1
    return rounds / spent


def cost(work: Callable[[], object], pairs: int = PAIRS, turn_s: float = TURN_S) -> float:
    ratios = []
    for _ in range(pairs):
        alone = rate(work, turn_s)
        sampler = Sampler(lambda: threading.main_thread().ident or 0, lambda *sample: None)
        ratios.append(alone / rate(work, turn_s))
        sampler.stop()
    return median(ratios)


def shares() -> tuple[float, float]:
    """Of Python that runs for 0.5 ms between two matrix products: the true share, and the sampled one."""
    seen, matrix, spent = Counter[bool](), torch.ones(300, 300), 0.0

    def keep(place: Place, *_: object) -> None:
        seen[place.source is not None and place.source.function == "python"] += 1

    sampler, began = Sampler(lambda: threading.main_thread().ident or 0, keep), time.perf_counter()
    while (now := time.perf_counter()) < began + SHARES_S:
        python()
        spent += time.perf_counter() - now
        matrix @ matrix
    sampler.stop()
    return spent / SHARES_S, seen[True] / seen.total()


def main() -> int:
    torch.set_num_threads(1)
    with ThreadPoolExecutor(8) as pool:
        costs = {
            "a training step": cost(training_step()),
            "plain Python": cost(count_up),
            # Long enough for the sampler's pause after its first burst.
            "8 threads of plain Python": cost(lambda: list(pool.map(count_up, range(200))), 3, 30),
        }
    for name, ratio in costs.items():
        print(f"{name}: {ratio:.3f} x its time without sampling (target: {TARGET})")
    true, sampled = shares()
    print(f"Python between torch calls: {true:.1%} of the time, {sampled:.1%} of the samples")
    return int(max(costs.values()) > TARGET or abs(true - sampled) * 100 > TARGET_POINTS)


if __name__ == "__main__":
    sys.exit(main())
