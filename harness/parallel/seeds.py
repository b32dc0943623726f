"""Gives all ranks the same random numbers, except while they draw samples and train on them.

Rank 0's generators run as one process's would. The other ranks reseed theirs when a pass over a sharded
loader begins, and take rank 0's state again when it ends. A loop with no loader has no end that can be seen,
so there a generator is a rank's own once the loop has drawn from it, until the next model is built.
"""

import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.utils.data

from harness import frames, rng
from harness.context import RankContext
from harness.parallel import caller, guesses
from harness.parallel.fingerprints import fingerprint
from harness.parallel.mode import Mode
from harness.parallel.peers import BROADCAST_TIMEOUT_S, Peers
from harness.patching import Function, around

# More than a script holds on to. A data set may make one for each sample, and drop it.
MAX_UNSEEDED = 1024
# As in `loader.dataset.dataset.rng`.
GENERATOR_DEPTH = 3
numpy = sys.modules.get("numpy")
KINDS = {
    torch.Generator,
    random.Random,
    *([numpy.random.RandomState, numpy.random.Generator] if numpy else []),
}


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
    """Knows which generators are this rank's own at the moment."""

    def __init__(self, context: RankContext, mode: Mode, peers: Peers, source: guesses.Source) -> None:
        self._context, self._mode, self._peers, self._source = context, mode, peers, source
        self._seed = self._seed_before_own = 0
        # The global generators, by name: those that are this rank's own, and those the script has not seeded.
        self.own: set[str] = set()
        self._unseeded = set(rng.GENERATORS)
        # In a loop with no loader: each generator's state at the last backward pass, or None if it is own.
        self._states: dict[Any, Any] = {}
        # The step at which each call site last seeded.
        self._seeded_at: dict[int, int] = {}
        # What `default_rng()` has given out, equal on all ranks.
        self._made: deque[Any] = deque(maxlen=MAX_UNSEEDED)
        self._made_count = 0
        self.has_begun = self._has_loaded_optimizer = False
        # A fingerprint of what the script has loaded before training.
        self._loaded = 0
        # Above 0 if the script has loaded a checkpoint of its own, and must not repeat batches.
        self.restart = 0

    def install(self) -> None:
        config, seed = self._context.config, self._context.config.seed
        if seed is None and self._mode.is_active:
            # From the run's folder, so that an unseeded split is the same after a restart.
            folder = Path(config.run_dir).absolute()
            identity = folder.stat().st_ino if folder.exists() else random.getrandbits(32)
            seed = self._peers.broadcast("seed", _mix(folder, identity))
            self._mode.on_switch_to_observe.append(self._undo_seeding)
        else:
            self._unseeded.clear()
        if seed is not None:
            self._seed = seed % rng.SEEDS
            rng.seed_all(seed)
        if self._mode.is_active:
            around(torch.utils.data.dataset, "random_split", torch.utils.data)(self._random_split)
            around(torch, "manual_seed", torch.random)(partial(self._script_seeds, "torch"))
            around(random, "seed")(partial(self._script_seeds, "python"))
            for owner in (torch.nn.Module, torch.optim.Optimizer):
                around(owner, "load_state_dict")(self._load_state_dict)
            if numpy:
                around(numpy.random, "seed")(partial(self._script_seeds, "numpy"))
                around(numpy.random, "default_rng")(self._default_rng)

    def rank0_states(self) -> rng.States:
        return self._peers.broadcast(f"random/{self._peers.call_key()}", rng.capture())

    def make_own(self, names: Any = rng.GENERATORS) -> None:
        """Give this rank its own numbers from these global generators, unless it has them already."""
        self.begin_training()
        if "torch" in names and "torch" not in self.own:
            self._seed_before_own = torch.initial_seed()
        for name in set(names) - self.own if self._peers.rank else ():
            generator = rng.GENERATORS[name]
            generator.seed(_mix(generator.get(), self._peers.rank, self._peers.progress.step))
        self.own.update(names)

    def make_drawn_own(self, search_deeply: bool, are_batches_equal: bool) -> None:
        """Before a backward pass on a batch that no sharded loader gave, or gave to all ranks alike."""
        # A script that knows its rank and seeds itself may count on equal draws, to shard by hand.
        if not (are_batches_equal or "torch" in self._unseeded) and self._source.knows_ranks():
            return
        self.make_own(["torch"])  # Its state does not show what is drawn on a GPU.
        found = caller.variables(GENERATOR_DEPTH if search_deeply else 0)
        before, self._states = self._states, {}
        for key in {*rng.GENERATORS.keys() - self.own, *(v for _, v in found if type(v) in KINDS)}:
            state = None if before.get(key, 0) is None else _state_of(key)
            self._states[key] = state if state == before.get(key, state) else None
            if state != self._states[key] and isinstance(key, str):
                self.make_own([key])
            elif state != self._states[key] and self._peers.rank + self.restart:
                _reseed(key, self._peers.rank, self.restart)

    def make_undrawn_own(self) -> None:
        """The batches are equal and no generator was drawn from or seeded, so one may shuffle each epoch."""
        if self.own <= {"torch"} and None not in self._states.values() and not self._seeded_at:
            self.make_own()

    def make_common(self, timeout_s: float = BROADCAST_TIMEOUT_S) -> None:
        """Take rank 0's random state, if rank 0 makes this call too."""
        self._states, self._seeded_at = {}, {}
        if self._mode.is_active and self.has_begun and not self._context.is_alone:
            gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None
            own = rng.capture(), torch.initial_seed(), gpu
            states, seed, gpu = self._peers.broadcast(f"common/{self._peers.call_key()}", own, timeout_s)
            # A script that knows its rank may have seeded by it.
            if states is not own[0] and (seed == self._seed_before_own or not self._source.knows_ranks()):
                rng.GENERATORS["torch"].seed(seed)
                rng.restore(states)
                if gpu and torch.cuda.is_initialized():
                    torch.cuda.set_rng_state(torch.tensor(gpu, dtype=torch.uint8, device="cpu"))
            self.own.clear()

    def for_workers(self, scripts_own: Function | None) -> Function | None:
        """A `worker_init_fn`. Without it, all ranks' workers may be seeded alike."""
        by = self._peers.rank, self.restart
        return partial(_seed_worker, scripts_own, by) if any(by) else scripts_own

    def state_dict(self) -> dict[str, Any]:
        watched = {key: state for key, state in self._states.items() if isinstance(key, str)}
        own = {"own": sorted(self.own), "seed_before_own": self._seed_before_own}
        return own | {"watched": watched, "seeded_at": self._seeded_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 saved none of the keys, and all of a rank's generators were its own."""
        self.own, self.has_begun = set(state.get("own", rng.GENERATORS)), True
        self._seed_before_own = state.get("seed_before_own", self._seed_before_own)
        self._states, self._seeded_at = dict(state.get("watched", {})), dict(state.get("seeded_at", {}))

    def make_own_again(self) -> None:
        """A changed number of ranks has given each of them rank 0's state."""
        self.own.clear()
        self.make_own()

    def begin_training(self) -> None:
        """A restart has drawn the first start's split, and now must not draw its batches."""
        is_first, self.has_begun, config = not self.has_begun, True, self._context.config
        # harness.resume, which defers signals, restores the random state.
        # Under a new name, only a loaded optimizer tells a restart from fine-tuning.
        is_restart = config.attempt or self._has_loaded_optimizer
        if is_first and is_restart and not self._context.signals.is_deferred:
            if self._loaded and not config.split_batch:
                self.restart = 1 + _mix(self._loaded, config.attempt)
            for name in rng.GENERATORS if self.restart else self._unseeded:
                rng.GENERATORS[name].seed(_mix(_state_of(name), "attempt", config.attempt, self.restart))

    def _load_state_dict(self, original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if self._mode.is_active and not self.has_begun:
            self._has_loaded_optimizer |= isinstance(owner, torch.optim.Optimizer)
            # Reading a sharded tensor would be a collective.
            state = args[0] if args and isinstance(args[0], dict) else {}
            self._loaded = _mix(
                self._loaded, fingerprint([t for t in state.values() if type(t) is torch.Tensor])
            )
        return original(owner, *args, **kwargs)

    def _script_seeds(self, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._unseeded.discard(name)
        self.own.discard(name)
        if self._states and self._mode.is_active:
            self._states[name] = ()  # Unlike any state, so it is made own at the next backward pass.
            site, step = frames.call_site(), self._peers.progress.step
            if self._seeded_at.get(site) == step - 1:  # It seeds each step's batch.
                self.make_own([name])
            self._seeded_at[site] = step
        return result

    def _undo_seeding(self) -> None:
        """Without the harness, a generator that the script has not seeded would differ between ranks."""
        for name in self._unseeded:
            rng.GENERATORS[name].seed(random.SystemRandom().randrange(rng.SEEDS))
        for generator in self._made:
            _reseed(generator, self._peers.rank)

    def _default_rng(self, original: Function, seed: Any = None) -> Any:
        """Unseeded, it would give each rank another split, and one would train on another's test set."""
        if seed is not None or self.own or not self._mode.is_active:
            return original(seed)
        self._made_count += 1
        self._made.append(original([self._seed, self._made_count]))
        return self._made[-1]

    def _random_split(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._mode.is_active:
            return original(*args, **kwargs)
        return SharedRandom(self.rank0_states()).run(lambda: original(*args, **kwargs))


def _seed_worker(scripts_own: Function | None, by: tuple[int, int], worker: int) -> None:
    if scripts_own is not None:
        scripts_own(worker)
    for generator in rng.GENERATORS.values():
        generator.seed(_mix(generator.get(), *by))
    data = getattr(torch.utils.data.get_worker_info(), "dataset", None)
    for own in {value for _, value in caller.members([("", data)], GENERATOR_DEPTH) if type(value) in KINDS}:
        _reseed(own, *by)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, str):
        return rng.GENERATORS[generator].get()
    is_torchs = isinstance(generator, torch.Generator)
    return pickle.dumps(generator.get_state().tolist() if is_torchs else generator)


def _reseed(generator: Any, *by: int) -> None:
    seed = _mix(_state_of(generator), *by)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _mix(*parts: object) -> int:
    return rng.digest(parts)
