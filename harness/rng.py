"""Captures, restores and seeds the process's global random number generators."""

import random
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

# The number of seeds that NumPy takes.
SEEDS = 2**32
# Each generator's state by its name, as plain values that compare and fit in a checkpoint.
States = dict[str, Any]


@dataclass(frozen=True)
class GlobalGenerator:
    """The functions of one library's global generator."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _torch_state() -> bytes:
    state = torch.get_rng_state()
    buffer = bytearray(len(state))
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(state)
    return bytes(buffer)


def _set_torch_state(state: bytes | torch.Tensor) -> None:
    if isinstance(state, bytes):
        state = torch.frombuffer(bytearray(state), dtype=torch.uint8)
    torch.set_rng_state(state)


def _numpy_state() -> dict[str, Any]:
    state = sys.modules["numpy"].random.get_state(legacy=False)
    inner = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in state["state"].items()}
    return {**state, "state": inner}


# Checkpoints hold lists of states in this order.
GENERATORS = {
    "torch": GlobalGenerator(_torch_state, _set_torch_state, torch.manual_seed),
    "python": GlobalGenerator(random.getstate, random.setstate, random.seed),
}
# torch has imported NumPy if it is installed.
if numpy := sys.modules.get("numpy"):
    GENERATORS["numpy"] = GlobalGenerator(_numpy_state, numpy.random.set_state, numpy.random.seed)


def digest(value: object) -> int:
    """A seed that follows from a generator's state, or from any plain values, in every process alike."""
    return zlib.crc32(repr(value.tolist() if isinstance(value, torch.Tensor) else value).encode())


def seed_all(seed: int) -> None:
    for generator in GENERATORS.values():
        generator.seed(seed % SEEDS)


def capture() -> States:
    return {name: generator.get() for name, generator in GENERATORS.items()}


def restore(states: States) -> None:
    for name in GENERATORS.keys() & states.keys():
        GENERATORS[name].set(states[name])


@contextmanager
def drawing_from(states: States) -> Iterator[None]:
    """Draw from these states, and then leave the global generators as they were."""
    outside = capture()
    restore(states)
    try:
        yield
    finally:
        restore(outside)


@dataclass(frozen=True)
class LoaderState:
    """The global generators and a loader's own, as they were when an epoch began."""

    shared: States
    own: list[torch.Tensor]

    @staticmethod
    def of(loader: Any) -> "LoaderState":
        return LoaderState(capture(), [generator.get_state() for generator in _generators_of(loader)])

    def replayed(self, loader: Any) -> AbstractContextManager[None]:
        """An epoch that begins inside this context gives the same batches again."""
        for generator, state in zip(_generators_of(loader), self.own, strict=True):
            generator.set_state(state)
        return drawing_from(self.shared)


def _generators_of(loader: Any) -> list[torch.Generator]:
    owners = loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    return [g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)]
