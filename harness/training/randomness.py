"""Ranks draw alike while they build the model and split the data, and differently once they train."""

import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.data

from harness.context import Context
from harness.training import callers
from harness.training.patching import Function, around
from harness.training.peers import Peers
from harness.training.role import Role

# The widest seed that NumPy takes.
SEEDS = 2**32
# More than a script holds on to. A data set may make one for each sample, and drop it.
MOST_UNSEEDED = 1024


@dataclass(frozen=True)
class Source:
    """One of the process's global generators. States are plain values, which compare and fit a checkpoint."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _torch_state() -> bytes:
    state = torch.get_rng_state()
    buffer = bytearray(len(state))
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(state)
    return bytes(buffer)


def _set_torch_state(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _numpy_state() -> dict[str, Any]:
    state = sys.modules["numpy"].random.get_state(legacy=False)
    inner = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in state["state"].items()}
    return {**state, "state": inner}


SOURCES = [
    Source(_torch_state, _set_torch_state, torch.manual_seed),
    Source(random.getstate, random.setstate, random.seed),
]
# torch has imported NumPy if it is installed.
if numpy := sys.modules.get("numpy"):
    SOURCES.append(Source(_numpy_state, numpy.random.set_state, numpy.random.seed))


def capture() -> list[Any]:
    return [source.get() for source in SOURCES]


def restore(states: list[Any]) -> None:
    for source, state in zip(SOURCES, states, strict=True):
        source.set(state)


@contextmanager
def under(states: list[Any]) -> Iterator[None]:
    """Draw from these states, and leave the global generators as they were."""
    outside = capture()
    restore(states)
    try:
        yield
    finally:
        restore(outside)


def _mix(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _reseed(generator: Any, rank: int) -> None:
    bits = generator.bit_generator
    bits.state = type(bits)(_mix(generator.random(), rank)).state


class Stream:
    """Random numbers that are the same on all ranks, for a sampler that draws from the global generators.

    While nothing else draws, rank 0's generators move along with it, just as one process's would.
    """

    def __init__(self, states: list[Any]) -> None:
        self._states = states
        self._in_step = [own == shared for own, shared in zip(capture(), states, strict=True)]

    def run(self, function: Function, *args: Any) -> Any:
        outside, before = capture(), self._states
        restore(before)
        try:
            return function(*args)
        finally:
            self._states = capture()
            for i, source in enumerate(SOURCES):
                if self._in_step[i] and outside[i] == before[i]:
                    continue
                source.set(outside[i])
                if self._in_step[i] and self._states[i] != before[i]:
                    # Left as it is, this generator would hand the next epoch the numbers of this one.
                    source.seed(_mix(outside[i]))
                    self._in_step[i] = False


class Seeds:
    def __init__(self, context: Context, role: Role, peers: Peers) -> None:
        self._context, self._role, self._peers = context, role, peers
        self._given: int | None = None
        self._fresh: list[Any] = []
        # torch's seed as it was when this rank last went its own way.
        self._parted_at: int | None = None
        # What `default_rng()` has given out, alike on all ranks. None once training has begun.
        self._unseeded: deque[Any] | None = deque(maxlen=MOST_UNSEEDED)
        self._unseeded_count = 0

    def install(self) -> None:
        seed = self._context.options.seed
        if seed is None and self._role.manages:
            # From the run's folder, so that an unseeded split is the same after a restart.
            folder = self._context.run_dir
            identity = folder.stat().st_ino if folder.exists() else random.getrandbits(32)
            seed = self._peers.follow("seed", _mix(folder.absolute(), identity))
            self._role.on_step_back.append(self._take_back)
        if seed is not None:
            self._given = seed % SEEDS
            for source in SOURCES:
                source.seed(self._given)
            self._fresh = capture()
        if self._role.manages:
            torch.utils.data.random_split = around(torch.utils.data.dataset, "random_split")(self._split)
            if numpy:
                around(numpy.random, "default_rng")(self._default_rng)

    def shared(self) -> Stream:
        return Stream(self._peers.follow(f"random/{self._peers.here()}", capture()))

    def before_backward(self) -> None:
        """Part ways at the first backward, and again whenever the script has seeded all ranks anew."""
        if self._unseeded is not None:
            self._part_unseeded()
        # A script that knows its rank and seeds itself may count on equal draws, to shard by hand.
        if not self._role.opened or torch.initial_seed() == self._given:
            self.part_ways_if_alike()

    def part_ways_if_alike(self) -> None:
        if self._peers.rank > 0 and torch.initial_seed() != self._parted_at:
            for source in SOURCES:
                source.seed(_mix(source.get(), self._peers.rank))
        self._parted_at = torch.initial_seed()

    def part_own_generators(self) -> None:
        """Reseed the generators that the script made and holds in a variable."""
        if self._peers.rank == 0:
            return
        scopes = (scope for frame in callers.script_frames() for scope in (frame.f_locals, frame.f_globals))
        for value in {id(value): value for scope in scopes for value in list(scope.values())}.values():
            kind = type(value)
            if kind is torch.Generator:
                value.manual_seed(_mix(value.initial_seed(), self._peers.rank))
            elif kind is random.Random:
                value.seed(_mix(value.random(), self._peers.rank))
            elif numpy and kind is numpy.random.RandomState:
                value.seed(_mix(value.rand(), self._peers.rank))
            elif numpy and kind is numpy.random.Generator:
                _reseed(value, self._peers.rank)

    def state_dict(self) -> dict[str, Any]:
        return {"parted_at": self._parted_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._parted_at = state["parted_at"]

    def _take_back(self) -> None:
        """Without the harness, a generator that the script has not seeded would differ between ranks."""
        for i, source in enumerate(SOURCES):
            if torch.initial_seed() == self._given if i == 0 else source.get() == self._fresh[i]:
                source.seed(random.SystemRandom().randrange(SEEDS))
        self._part_unseeded()

    def _default_rng(self, original: Function, seed: Any = None) -> Any:
        """Unseeded, it would give each rank another split, and one would train on another's test set."""
        if seed is not None or self._unseeded is None:
            return original(seed)
        self._unseeded_count += 1
        generator = original([self._given, self._unseeded_count])
        self._unseeded.append(generator)
        return generator

    def _part_unseeded(self) -> None:
        for generator in self._unseeded or ():
            _reseed(generator, self._peers.rank)
        self._unseeded = None

    def _split(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._role.manages:
            return original(*args, **kwargs)
        return self.shared().run(lambda: original(*args, **kwargs))
