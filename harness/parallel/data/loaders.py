"""Shards the loaders that train, and leaves whole those that evaluate.

Which is which has to be guessed when an epoch begins. The steps that follow check the guess.

Uses torch's private `DataLoader._index_sampler`, from which an iterator takes its lists of indices.
"""

import weakref
from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice, repeat, starmap
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from harness import frames, rng
from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.observe.hooks import BatchSize, Epoch, Loader, Plugin, StartIterator
from harness.observe.loader import own_sampler
from harness.parallel import guesses
from harness.parallel.data import batches
from harness.parallel.data.samplers import IndexSampler, Shard, has_plain_sampler, shuffles
from harness.parallel.data.shuffle import ShuffleSeeds
from harness.parallel.mode import Mode
from harness.parallel.models import Models
from harness.parallel.peers import Peers
from harness.parallel.seeds import Seeds, SharedRandom
from harness.patching import Function, around

_whole_indices: Function = DataLoader._index_sampler.fget  # type: ignore[attr-defined]
_whole_length: Function = DataLoader.__len__
_notify_once = cache(notify)


@dataclass
class LoaderInfo:
    """What is known of one loader."""

    # The call site that made it.
    made_at: int = 0
    indices: IndexSampler | None = None
    # Whether all ranks hold the same data in it. If not, the script has sharded it itself.
    has_same_data: bool | None = None
    trains: bool = False
    latest: "ShardPlan | None" = None
    # What `len()` told the script before the first epoch.
    reported_length: int | None = None


@dataclass
class ShardPlan:
    """How one epoch of a loader is sharded."""

    info: LoaderInfo
    shard: Shard
    # The two call sites, the grad mode and the model's mode, by which a corrected guess is remembered.
    situation: tuple[int, int, bool, bool]
    line: str = field(default_factory=guesses.script_line)
    function: object = field(default_factory=guesses.script_function)
    trains: bool = False


class Sharding(Plugin):
    """Makes a ShardPlan for each epoch, and corrects it when the epoch proves to train, or not to."""

    def __init__(self, context: RankContext, mode: Mode, peers: Peers, models: Models, seeds: Seeds) -> None:
        self._mode, self._peers, self._models, self._seeds = mode, peers, models, seeds
        self._split, self._epochs = context.config.split_batch, context.loop.loaders
        self._shuffles = ShuffleSeeds(context, peers)
        self._loaders: weakref.WeakKeyDictionary[Loader, LoaderInfo] = weakref.WeakKeyDictionary()
        self._plans: weakref.WeakKeyDictionary[Epoch, ShardPlan | None] = weakref.WeakKeyDictionary()
        self._corrected: dict[object, bool] = {}
        self._comparisons: Counter[int] = Counter()

    def install(self) -> None:
        around(DataLoader, "__init__")(self._loader_init)
        around(DataLoader, "__len__")(self._length)
        DataLoader._index_sampler = property(self._index_sampler)  # type: ignore[assignment,method-assign]

    def wrap_loader(self, loader: Loader, epoch: Epoch, start: StartIterator) -> Iterator[Any]:
        plan = self._plan(loader, epoch)
        # `batches = iter(loader)` may stand above the model, where nothing yet tells its use.
        is_undecided = plan is not None and not (plan.shard.is_active or self._models.has_had_optimizer)
        origin = rng.LoaderState.of(loader) if is_undecided else None
        source = self._open(loader, epoch, start)

        def fetch() -> Any:
            nonlocal plan, origin, source
            if origin and self._models.has_had_optimizer:
                plan = self._plan(loader, epoch)
                with origin.replayed(loader):
                    source = self._open(loader, epoch, start)
            origin = None
            try:
                batch = next(source)
            except StopIteration:
                if plan is None or epoch.has_backward:
                    raise
                source = self._other_ranks_batches(loader, plan, start)
                batch = next(source)
            epoch.weight = plan.shard.weights.popleft() if plan and plan.shard.weights else 1.0
            return batch

        # Unlike a generator, this goes on after an error that the script catches.
        return source if plan is None else starmap(fetch, repeat(()))

    def after_step_record(self, samples: int | None, batches: list[BatchSize]) -> None:
        for epoch in self._epochs.current:
            if epoch.trains and (plan := self._plans.get(epoch)) and not plan.trains:
                plan.trains = plan.info.trains = self._corrected[plan.situation] = True
                plan.shard.withheld = None
                if not plan.shard.is_active and plan.info.has_same_data is not False:
                    plan.shard.is_active = True
                    _notify_once(
                        f"the loop at {plan.line} looked like evaluation but trains, so its batches are "
                        "sharded from here on. Every rank has trained on its first ones."
                    )

    def describe(self) -> str | None:
        """How the current step's batches were sharded, for a message."""
        sharded = [e for e in self._epochs.current if (plan := self._plans.get(e)) and plan.shard.is_active]
        if not sharded or self._split:
            return "each batch split" if sharded else None
        has_sampler = any(epoch.order for epoch in sharded)
        return "data sharded by DistributedSampler" if has_sampler else "batches assigned round-robin"

    def _plan(self, loader: Loader, epoch: Epoch) -> ShardPlan | None:
        self._plans[epoch] = None
        info = self._loaders.setdefault(loader, LoaderInfo())
        if not self._may_shard(loader, info):
            return None
        grad, training = torch.is_grad_enabled(), self._models.training()
        situation = info.made_at, frames.call_site(), grad, training
        # One that trains already has been resumed from a checkpoint.
        trains = epoch.trains or self._corrected.get(situation)
        if trains is None:
            trains = grad and guesses.loop_trains()
        if trains is None:
            trains = training and self._models.has_had_optimizer
        if trains and not self._has_same_data(loader, info):
            return None
        shard = self._shard(loader, trains)
        shard.withheld = None if epoch.trains else []
        info.latest = self._plans[epoch] = ShardPlan(info, shard, situation)
        return info.latest

    def _open(self, loader: Loader, epoch: Epoch, start: StartIterator) -> Iterator[Any]:
        """This rank's batches."""
        if (plan := self._plans[epoch]) is None:
            return start()
        self._check_length(loader, plan)
        shard, whole = plan.shard, _whole_indices(loader)
        # Before there is an optimizer, the ranks still draw the same random numbers by themselves.
        is_early = not (shard.is_active or self._models.has_had_optimizer)
        if self._lacks_indices(loader):
            if is_early:
                return shard.of(start(), collated=True)
            shared = SharedRandom(self._seeds.rank0_states())
            return self._drawn(plan, shared, shared.run(start), collated=True)
        if shard.is_active and has_plain_sampler(loader) and not self._split:
            epoch.order = epoch.order or self._shuffles.next(loader, plan.situation[:2])
            return self._start_with(loader, partial(shard.sampled, loader, *epoch.order), start)
        if is_early or not shuffles(loader):
            return self._start_with(loader, lambda: shard.of(iter(whole), collated=False), start)

        def drawn() -> Iterator[Any]:
            shared = SharedRandom(self._seeds.rank0_states())
            return self._drawn(plan, shared, shared.run(iter, whole), collated=False)

        return self._start_with(loader, drawn, start)

    def _other_ranks_batches(self, loader: Loader, plan: ShardPlan, start: StartIterator) -> Iterator[Any]:
        """For a sharded epoch that has ended without training."""
        withheld, plan.shard.withheld = plan.shard.withheld, None
        if not withheld or self._corrected.get(plan.situation):
            return iter(())
        self._corrected[plan.situation] = plan.shard.is_active = False
        _notify_once(
            f"the loop at {plan.line} looked like training but is not, so every rank reads all of its data, "
            "this once in another order. Put it under torch.no_grad() to keep the order."
        )
        if self._lacks_indices(loader):
            return iter(withheld)
        return self._start_with(loader, partial(iter, withheld), start)

    def _check_length(self, loader: Loader, plan: ShardPlan) -> None:
        told, plan.info.reported_length = plan.info.reported_length, None
        if told is not None and told != (length := plan.shard.length(loader, _whole_length(loader))):
            _notify_once(
                f"len() of the loader at {plan.line} was {told} before its use was known, but each rank gets "
                f"{length} batches. If a schedule or a score depends on it, pass --split-batch."
            )

    def _may_shard(self, loader: Loader, info: LoaderInfo) -> bool:
        return self._mode.is_active and own_sampler(loader) is None and info.has_same_data is not False

    def _shard(self, loader: Loader, is_active: bool) -> Shard:
        return Shard(loader, self._peers.rank, self._peers.size, self._split, is_active)

    def _drawn(
        self, plan: ShardPlan, shared: SharedRandom, source: Iterator[Any], collated: bool
    ) -> Iterator[Any]:
        """Shards what a sampler or an iterable data set draws from random numbers that all ranks share."""
        drawn = shared.iterate(source)
        first = list(islice(drawn, 1))
        if plan.shard.is_active and not plan.info.trains and not self._is_equal(first, frames.call_site()):
            self._leave_unsharded(plan.info)
            plan.shard.is_active = False
            drawn = source
        yield from plan.shard.of(chain(first, drawn), collated)

    def _has_same_data(self, loader: Loader, info: LoaderInfo) -> bool:
        """Items are read only if the data sets look different, since reading one can have side effects."""
        data: Any = loader.dataset
        if info.has_same_data is None and not isinstance(data, IterableDataset) and isinstance(data, Sized):
            info.has_same_data = True
            # By where the loader was made, so rank 0's look at a batch matches the others' first epoch.
            if not self._is_equal([len(data), data], info.made_at):
                with rng.drawing_from(self._seeds.rank0_states()):
                    ends = [data[0], data[len(data) - 1]] if len(data) else []  # type: ignore[index]
                if not self._is_equal([len(data), ends], info.made_at):
                    self._leave_unsharded(info)
        return info.has_same_data is not False

    def _is_equal(self, value: object, site: int) -> bool:
        """Whether all ranks have this value."""
        self._comparisons[site] += 1
        marks = self._peers.all_gather(f"equal/{site}/{self._comparisons[site]}", batches.fingerprint(value))
        return marks is None or len(set(marks)) == 1

    def _leave_unsharded(self, info: LoaderInfo) -> None:
        line = guesses.script_line()
        if self._split:
            raise Refusal(
                f"--split-batch needs the same batches on every rank, but the loader at {line} "
                "gives each its own. Seed whatever shuffles or makes its data, or leave that option out."
            )
        info.has_same_data = False
        _notify_once(f"the loader at {line} gives each rank other data, so it stays as it is.")

    def _lacks_indices(self, loader: Loader) -> bool:
        return isinstance(loader.dataset, IterableDataset) or (self._split and loader.batch_sampler is None)

    def _start_with(self, loader: Loader, make_indices: Function, start: StartIterator) -> Iterator[Any]:
        info = self._loaders[loader]
        if info.indices is None:
            info.indices = IndexSampler(_whole_indices(loader))
        info.indices.make = make_indices
        try:
            return start()
        finally:
            info.indices.make = None

    def _index_sampler(self, loader: Loader) -> Any:
        info = self._loaders.get(loader)
        return _whole_indices(loader) if info is None or info.indices is None else info.indices

    def _loader_init(self, original: Function, loader: Loader, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._loaders[loader] = LoaderInfo(made_at=frames.call_site())

    def _length(self, original: Function, loader: Loader) -> int:
        whole: int = original(loader)
        info = self._loaders.setdefault(loader, LoaderInfo())
        if not self._may_shard(loader, info):
            return whole
        if info.latest is not None and (info.latest.function is guesses.script_function() or not info.trains):
            return info.latest.shard.length(loader, whole)
        trains = torch.is_grad_enabled() and (info.trains or not guesses.named_for_evaluation(loader))
        length = self._shard(loader, trains).length(loader, whole)
        if info.latest is None and frames.is_script(next(frames.callers()).f_code.co_filename):
            info.reported_length = length
        return length
