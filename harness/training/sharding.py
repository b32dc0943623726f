"""Shares out the loaders that train, and leaves whole those that evaluate.

Which is which has to be guessed when a pass begins. The steps that follow check the guess.

Leans on `DataLoader._index_sampler`, from which an iterator takes its lists of indices.
"""

import weakref
from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from harness.context import Context
from harness.errors import Refusal
from harness.training import batches, callers, loops, randomness
from harness.training.models import Models
from harness.training.patching import Function, around
from harness.training.peers import Peers
from harness.training.role import Role
from harness.training.shares import Indices, Loader, Share, has_plain_sampler, own_sampler, shuffles

_whole_indices: Function = DataLoader._index_sampler.fget  # type: ignore[attr-defined]
_whole_length: Function = DataLoader.__len__


@dataclass
class Known:
    """What is known of one loader."""

    birth: int = 0
    indices: Indices | None = None
    # Whether all ranks hold the same data in it. If not, the script has shared it out itself.
    common: bool | None = None
    trains: bool = False
    latest: "Plan | None" = None
    told_length: int | None = None


@dataclass
class Plan:
    """One pass over a loader."""

    known: Known
    share: Share
    # The place and the modes in which the pass began, by which a corrected guess is remembered.
    situation: tuple[int, int, bool, bool]
    line: str
    function: object
    # The seed and the epoch of its DistributedSampler.
    order: list[int] = field(default_factory=list)


class Sharding:
    def __init__(
        self, context: Context, role: Role, peers: Peers, models: Models, seeds: randomness.Seeds
    ) -> None:
        self._role, self._peers, self._models, self._seeds = role, peers, models, seeds
        self._split = context.options.split_batch
        self._loaders: weakref.WeakKeyDictionary[Loader, Known] = weakref.WeakKeyDictionary()
        self._corrected: dict[object, bool] = {}
        self.epochs: Counter[str] = Counter()

    def install(self) -> None:
        around(DataLoader, "__init__")(self._note_birth)
        around(DataLoader, "__len__")(self._length)
        DataLoader._index_sampler = property(self._index_sampler)  # type: ignore[assignment,method-assign]

    def plan(self, loader: Loader) -> Plan | None:
        known = self._loaders.setdefault(loader, Known())
        if not self._role.manages or own_sampler(loader) is not None or known.common is False:
            return None
        grad, training = torch.is_grad_enabled(), self._models.training()
        situation = known.birth, callers.site(), grad, training
        trains = self._corrected.get(situation)
        if trains is None:
            trains = grad and loops.loop_trains()
        if trains is None:
            trains = training and self._models.has_had_optimizer
        if trains and not self._is_common(loader, known):
            return None
        known.latest = Plan(known, self._share(loader, trains), situation, callers.line(), _function())
        return known.latest

    def open(self, loader: Loader, plan: Plan, begin: Function) -> Iterator[Any]:
        """This rank's batches. `begin` starts torch's own iterator."""
        share, whole = plan.share, _whole_indices(loader)
        # Before there is an optimizer the ranks still draw alike, and nothing needs arranging.
        early = not (share.active or self._models.has_had_optimizer)
        if self._lacks_indices(loader):
            if early:
                return share.of(begin(), collated=True)
            stream = self._seeds.shared()
            return self._streamed(plan, stream, stream.run(begin), collated=True)
        if share.active and has_plain_sampler(loader) and not self._split:
            plan.order = plan.order or self._next_order(loader, plan)
            return self._begin_with(loader, partial(share.sampled, loader, *plan.order), begin)
        if early or not shuffles(loader):
            return self._begin_with(loader, lambda: share.of(iter(whole), collated=False), begin)

        def drawn() -> Iterator[Any]:
            stream = self._seeds.shared()
            return self._streamed(plan, stream, stream.run(iter, whole), collated=False)

        return self._begin_with(loader, drawn, begin)

    def trained(self, plan: Plan) -> None:
        """An optimizer has stepped on this pass's batches."""
        plan.share.withheld, plan.known.trains = None, True
        if not plan.share.active and plan.known.common is not False:
            plan.share.active = True
            self._role.say_once(
                f"the loop at {plan.line} looked like evaluation but trains, so its batches are shared out "
                "from here on. Every rank has trained on its first ones."
            )
        self._corrected[plan.situation] = True

    def rest(self, loader: Loader, plan: Plan, begin: Function) -> Iterator[Any]:
        """The other ranks' batches, for a pass that has ended without training."""
        withheld, plan.share.withheld = plan.share.withheld, None
        if not withheld or self._corrected.get(plan.situation):
            return iter(())
        self._corrected[plan.situation] = plan.share.active = False
        self._role.say_once(
            f"the loop at {plan.line} looked like training but is not, so every rank reads all of its data, "
            "this once in another order. Put it under torch.no_grad() to keep the order."
        )
        if self._lacks_indices(loader):
            return iter(withheld)
        return self._begin_with(loader, partial(iter, withheld), begin)

    def check_length(self, loader: Loader, plan: Plan) -> None:
        told, plan.known.told_length = plan.known.told_length, None
        if told is not None and told != (length := plan.share.length(loader, _whole_length(loader))):
            self._role.say_once(
                f"len() of the loader at {plan.line} was {told} before its use was known, but each rank gets "
                f"{length} batches. If a schedule or a score depends on it, pass --split-batch."
            )

    def _share(self, loader: Loader, active: bool) -> Share:
        return Share(loader, self._peers.rank, self._peers.size, self._split, active)

    def _next_order(self, loader: Loader, plan: Plan) -> list[int]:
        if not shuffles(loader):
            return [0, 0]
        birth, site = plan.situation[:2]
        self.epochs[f"{birth}/{site}"] += 1
        # Loaders with equally seeded generators stay aligned. Any others must not shuffle alike.
        generator = getattr(loader.sampler, "generator", None)
        seed = torch.initial_seed() + birth if generator is None else generator.initial_seed()
        order = [(seed + site) % randomness.SEEDS, self.epochs[f"{birth}/{site}"] - 1]
        return self._peers.follow(f"order/{birth}/{site}/{order[1]}", order)

    def _streamed(
        self, plan: Plan, stream: randomness.Stream, source: Iterator[Any], collated: bool
    ) -> Iterator[Any]:
        drawn = _drawn(stream, source)
        first = list(islice(drawn, 1))
        if plan.share.active and not plan.known.trains and not self._alike(batches.fingerprint(first)):
            self._leave_alone(plan.known)
            plan.share.active = False
            drawn = source
        yield from plan.share.of(chain(first, drawn), collated)

    def _is_common(self, loader: Loader, known: Known) -> bool:
        """Items are read only if the data sets look unlike, since reading one can have side effects."""
        data: Any = loader.dataset
        if known.common is None and not isinstance(data, IterableDataset) and isinstance(data, Sized):
            known.common = True
            if not self._alike(batches.fingerprint([len(data), data]), known.birth):
                with randomness.under(
                    self._peers.follow(f"probe/{self._peers.here()}", randomness.capture())
                ):
                    ends = [data[0], data[len(data) - 1]] if len(data) else []  # type: ignore[index]
                if not self._alike(batches.fingerprint([len(data), ends]), known.birth):
                    self._leave_alone(known)
        return known.common is not False

    def _alike(self, mark: int, birth: int | None = None) -> bool:
        # By the loader's birth, so that a look at a batch on rank 0 alone meets the others' first epoch.
        place = f"alike/{callers.site() if birth is None else birth}"
        self.epochs[place] += 1
        marks = self._peers.meet(f"{place}/{self.epochs[place]}", mark)
        return marks is None or len(set(marks)) == 1

    def _leave_alone(self, known: Known) -> None:
        if self._split:
            raise Refusal(
                f"--split-batch needs the same batches on every rank, but the loader at {callers.line()} "
                "gives each its own. Seed whatever shuffles or makes its data, or leave that option out."
            )
        known.common = False
        self._role.say_once(
            f"the loader at {callers.line()} gives each rank other data, so it stays as it is."
        )

    def _lacks_indices(self, loader: Loader) -> bool:
        return isinstance(loader.dataset, IterableDataset) or (self._split and loader.batch_sampler is None)

    def _begin_with(self, loader: Loader, make: Function, begin: Function) -> Iterator[Any]:
        known = self._loaders[loader]
        indices = known.indices = Indices(_whole_indices(loader)) if known.indices is None else known.indices
        indices.make = make
        try:
            return begin()  # type: ignore[no-any-return]
        finally:
            indices.make = None

    def _index_sampler(self, loader: Loader) -> Any:
        known = self._loaders.get(loader)
        return _whole_indices(loader) if known is None or known.indices is None else known.indices

    def _note_birth(self, original: Function, loader: Loader, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._loaders[loader] = Known(birth=callers.site())

    def _length(self, original: Function, loader: Loader) -> int:
        whole: int = original(loader)
        known = self._loaders.setdefault(loader, Known())
        if not self._role.manages or own_sampler(loader) is not None or known.common is False:
            return whole
        if known.latest is not None and (known.latest.function is _function() or not known.trains):
            return known.latest.share.length(loader, whole)
        trains = torch.is_grad_enabled() and (known.trains or not loops.named_for_evaluation(loader))
        length = self._share(loader, trains).length(loader, whole)
        if known.latest is None and callers.is_script(next(callers.frames()).f_code.co_filename):
            known.told_length = length
        return length


def _drawn(stream: randomness.Stream, source: Iterator[Any]) -> Iterator[Any]:
    end = object()
    while (batch := stream.run(next, source, end)) is not end:
        yield batch


def _function() -> object:
    return next((frame.f_code for frame in callers.script_frames()), None)
