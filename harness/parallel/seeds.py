"""Gives all ranks the same random numbers while they build the model, and different ones once they train."""

import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.utils.data

from harness import rng
from harness.context import RankContext
from harness.parallel import guesses
from harness.parallel.default_group import DefaultGroup, GroupState
from harness.parallel.mode import Mode
from harness.parallel.peers import Peers
from harness.patching import Function, around

# More than a script holds on to. A data set may make one for each sample, and drop it.
MAX_UNSEEDED = 1024
numpy = sys.modules.get("numpy")


class SharedRandom:
    """Random numbers that are the same on all ranks, for a sampler that draws from the global generators.

    While nothing else draws, rank 0's generators move along with it, just as one process's would.
    """

    def __init__(self, states: rng.States) -> None:
        self._states = states
        self._in_step = {name for name, own in rng.capture().items() if own == states[name]}

    def run(self, function: Function, *args: Any) -> Any:
        outside, before = rng.capture(), self._states
        rng.restore(before)
        try:
            return function(*args)
        finally:
            self._states = rng.capture()
            for name, generator in rng.GENERATORS.items():
                if name in self._in_step and outside[name] == before[name]:
                    continue
                generator.set(outside[name])
                if name in self._in_step and self._states[name] != before[name]:
                    # Left as it is, this generator would give the next epoch the numbers of this one.
                    generator.seed(_mix(outside[name]))
                    self._in_step.remove(name)

    def iterate(self, source: Iterator[Any]) -> Iterator[Any]:
        end = object()
        while (item := self.run(next, source, end)) is not end:
            yield item


class Seeds:
    """Seeds all ranks equally at the start, and each by its rank at the first backward pass."""

    def __init__(self, context: RankContext, mode: Mode, peers: Peers, default_group: DefaultGroup) -> None:
        self._config, self._mode, self._peers, self._group = context.config, mode, peers, default_group
        self._seed: int | None = None
        self._initial_states: rng.States = {}
        # torch's seed right after the last reseeding. Another one means that the script has seeded again.
        self._reseeded_to: int | None = None
        # What `default_rng()` has given out, equal on all ranks. None once training has begun.
        self._unseeded: deque[Any] | None = deque(maxlen=MAX_UNSEEDED)
        self._unseeded_count = 0

    def install(self) -> None:
        seed = self._config.seed
        if seed is None and self._mode.is_active:
            # From the run's folder, so that an unseeded split is the same after a restart.
            folder = Path(self._config.run_dir).absolute()
            identity = folder.stat().st_ino if folder.exists() else random.getrandbits(32)
            seed = self._peers.broadcast("seed", _mix(folder, identity))
            self._mode.on_switch_to_observe.append(self._undo_seeding)
        if seed is not None:
            rng.seed_all(seed)
            self._seed, self._initial_states = seed % rng.SEEDS, rng.capture()
        if self._mode.is_active:
            around(torch.utils.data.dataset, "random_split", torch.utils.data)(self._random_split)
            if numpy:
                around(numpy.random, "default_rng")(self._default_rng)

    def rank0_states(self) -> rng.States:
        return self._peers.broadcast(f"random/{self._peers.call_key()}", rng.capture())

    def before_backward(self) -> None:
        if self._unseeded is not None:
            self._reseed_unseeded()
        # A script that knows its rank and seeds itself may count on equal draws, to shard by hand.
        if self._group.state is not GroupState.HARNESS or torch.initial_seed() == self._seed:
            self.reseed_per_rank()

    def reseed_per_rank(self) -> None:
        """Acts the first time, and again whenever the script has seeded all ranks anew."""
        if self._peers.rank > 0 and torch.initial_seed() != self._reseeded_to:
            for generator in rng.GENERATORS.values():
                generator.seed(_mix(generator.get(), self._peers.rank))
        self._reseeded_to = torch.initial_seed()

    def script_generator_states(self) -> dict[int, bytes]:
        """Of those that the script made and holds in a variable, by their ids."""
        return {id(generator): _state_of(generator) for generator in _script_generators()}

    def reseed_script_generators(self, unless_still_at: dict[int, bytes]) -> None:
        for value in _script_generators() if (rank := self._peers.rank) else ():
            if unless_still_at.get(id(value)) == _state_of(value):
                continue
            if isinstance(value, torch.Generator):
                value.manual_seed(_mix(value.initial_seed(), rank))
            elif hasattr(value, "bit_generator"):
                _reseed_numpy(value, rank)
            else:
                value.seed(_mix(value.random(), rank))

    def state_dict(self) -> dict[str, Any]:
        return {"parted_at": self._reseeded_to}  # Stored checkpoints hold this key.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reseeded_to = state["parted_at"]

    def _undo_seeding(self) -> None:
        """Without the harness, a generator that the script has not seeded would differ between ranks."""
        for name, generator in rng.GENERATORS.items():
            is_untouched = generator.get() == self._initial_states[name]
            if torch.initial_seed() == self._seed if name == "torch" else is_untouched:
                generator.seed(random.SystemRandom().randrange(rng.SEEDS))
        self._reseed_unseeded()

    def _default_rng(self, original: Function, seed: Any = None) -> Any:
        """Unseeded, it would give each rank another split, and one would train on another's test set."""
        if seed is not None or self._unseeded is None:
            return original(seed)
        self._unseeded_count += 1
        generator = original([self._seed, self._unseeded_count])
        self._unseeded.append(generator)
        return generator

    def _reseed_unseeded(self) -> None:
        for generator in self._unseeded or ():
            _reseed_numpy(generator, self._peers.rank)
        self._unseeded = None

    def _random_split(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._mode.is_active:
            return original(*args, **kwargs)
        return SharedRandom(self.rank0_states()).run(lambda: original(*args, **kwargs))


def _script_generators() -> list[Any]:
    kinds = [torch.Generator, random.Random]
    kinds += [numpy.random.RandomState, numpy.random.Generator] if numpy else []
    return [value for value in guesses.script_variables() if any(type(value) is kind for kind in kinds)]


def _state_of(generator: Any) -> bytes:
    is_torchs = isinstance(generator, torch.Generator)
    return pickle.dumps(generator.get_state().tolist() if is_torchs else generator)


def _mix(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _reseed_numpy(generator: Any, rank: int) -> None:
    bits = generator.bit_generator
    bits.state = type(bits)(_mix(generator.random(), rank)).state
