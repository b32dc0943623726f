"""Watches every pass over a DataLoader: its waits, its batch sizes, and how far it has come."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from harness.context import Context
from harness.training import batches, callers, randomness
from harness.training.models import Models
from harness.training.patching import Function, around
from harness.training.sharding import Plan, Sharding
from harness.training.shares import Loader, own_sampler

# More batches than any script fetches ahead of their backward passes.
MOST_AHEAD = 1024


@dataclass(slots=True)
class Fetched:
    samples: int | None
    tokens: int | None
    weight: float


@dataclass(eq=False)
class Feed:
    """What outlives a pass's iterator, which `next(iter(loader))` drops before the step."""

    plan: Plan | None
    site: int
    batch_size: int | None
    # The rank by which the script's own sampler shards it.
    sampler_rank: int | None
    ahead: deque[Fetched] = field(default_factory=lambda: deque(maxlen=MOST_AHEAD))
    waited_s: float = 0.0
    # A backward pass has followed one of its batches.
    used: bool = False
    trains: bool = False


class Loaders:
    def __init__(self, context: Context, sharding: Sharding | None, models: Models) -> None:
        self.context, self.sharding, self.models = context, sharding, models
        # The passes that the step in hand reads from: the last one fetched from, and any zipped with it.
        self.current: list[Feed] = []
        self.on_fetch: Function = lambda: None
        # Called when a pass ends on which no optimizer has stepped.
        self.on_idle_pass: Callable[[Feed], None] = lambda _: None
        self.between_steps = False
        self.busy, self.thread = _Busy(), threading.get_ident()
        self._passes: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()
        self._places: list[dict[str, Any]] = []
        self._epochs_begun = 0

    @property
    def epoch(self) -> int:
        """The training pass in hand, counted from 0."""
        return max(0, self._epochs_begun - 1)

    def install(self) -> None:
        around(DataLoader, "__iter__")(self._iter)

    def fetched_from(self, feed: Feed) -> None:
        if not self.current or self.current[-1] is not feed:
            zipped = [f for f in self.current if f is not feed and f.site == feed.site and self._is_live(f)]
            self.current = [*zipped, feed]

    def consume(self, count: int) -> list[Fetched]:
        """The batches behind one backward pass."""
        self.between_steps = False
        taken: list[Fetched] = []
        for feed in self.current:
            feed.used, taken = True, []
            while feed.ahead and len(taken) < count:
                taken.append(feed.ahead.popleft())
        return taken

    def end_step(self, trained: bool) -> float | None:
        """The time that this step waited for its batches."""
        waited_s = 0.0 if self.current else None
        for feed in self.current:
            waited_s, feed.waited_s = (waited_s or 0.0) + feed.waited_s, 0.0
            if trained and not feed.trains:
                feed.trains = True
                self._epochs_begun += feed is self.current[-1]
                if self.sharding and feed.plan:
                    self.sharding.trained(feed.plan)
        self.between_steps, self._places = True, []
        return waited_s

    def state_dict(self) -> dict[str, Any]:
        live = [each for each in self._passes.values() if each.feed in self.current]
        epochs = dict(self.sharding.epochs) if self.sharding else {}
        return {
            "places": [each.place() for each in live if each.is_kept],
            "epochs": epochs,
            "begun": self._epochs_begun,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._places = [dict(place) for place in state["places"]]
        self._epochs_begun = state["begun"]
        if self.sharding:
            self.sharding.epochs.clear()
            self.sharding.epochs.update(state["epochs"])

    def forget_place(self, place: dict[str, Any]) -> None:
        self._places = [other for other in self._places if other is not place]

    def _is_live(self, feed: Feed) -> bool:
        return id(feed) in self._passes and not self._passes[id(feed)].ended

    def _iter(self, original: Function, loader: Loader) -> Any:
        # A data set may read from a loader of its own.
        if self.busy.fetching:
            return original(loader)
        taken = [each.resumed for each in self._passes.values()]
        places = [
            p for p in self._places if p["loader"] == _describe(loader) and all(p is not t for t in taken)
        ]
        place = places[0] if places and torch.is_grad_enabled() else None
        new = Pass(self, loader, partial(original, loader), place)
        self._passes[id(new.feed)] = new
        return new


class _Busy(threading.local):
    fetching = False


class Pass:
    """Stands in for a loader's iterator."""

    def __init__(
        self, loaders: Loaders, loader: Loader, begin: Function, place: dict[str, Any] | None
    ) -> None:
        began = perf_counter()
        self._loaders, self._loader, self._begin = loaders, loader, begin
        self.resumed, self.ended, self._handed = place, False, 0
        plan = loaders.sharding.plan(loader) if loaders.sharding else None
        self.feed = Feed(plan, callers.site(), loader.batch_size, getattr(own_sampler(loader), "rank", None))
        self._undecided = plan is not None and not (plan.share.active or loaders.models.has_had_optimizer)
        # The random state from which the pass began, which gives the same batches again.
        self.origin: dict[str, Any] = {}
        self.is_kept = bool(loaders.context.on_next_batch)
        if self._undecided or self.is_kept:
            self.origin = {
                "random": randomness.capture(),
                "own": [g.get_state() for g in _generators(loader)],
            }
        if place is None:
            self._source = self._open()
        else:
            self._resume(place)
        self.feed.waited_s = perf_counter() - began if place is None else 0.0

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_native"), name)

    def __next__(self) -> Any:
        loaders, feed, training = self._loaders, self.feed, torch.is_grad_enabled()
        progress = loaders.context.progress
        first = progress.steps_this_attempt == 0
        if self.is_kept and training and (first or (loaders.between_steps and feed.trains)):
            loaders.between_steps = False
            for callback in loaders.context.on_next_batch:
                callback()
        if self._undecided:
            self._decide()
        waits = threading.get_ident() == loaders.thread
        if waits:
            progress.phase = "data" if training else "eval"
        began = perf_counter()
        try:
            batch = self._fetch()
        finally:
            progress.work += 1
            if waits and training:
                feed.waited_s += perf_counter() - began
        self._handed += 1
        weights = feed.plan.share.weights if feed.plan else None
        weight = weights.popleft() if weights else 1.0
        if training:
            feed.ahead.append(self._measure(batch, weight))
            loaders.fetched_from(feed)
            loaders.on_fetch()
        return batch

    def place(self) -> dict[str, Any]:
        return {
            "loader": _describe(self._loader),
            "handed": self._handed,
            "random": self.origin["random"],
            "own": self.origin["own"],
            "order": self.feed.plan.order if self.feed.plan else [],
        }

    def _measure(self, batch: Any, weight: float) -> Fetched:
        for inputs in batches.tensors(batch):
            if shape := inputs.shape:
                rows, size = shape[0], self.feed.batch_size
                # A collate function may put time first, or join the samples into one graph.
                samples = rows if size is None else min(rows, size)
                return Fetched(samples, inputs.numel() if batches.holds_tokens(inputs) else None, weight)
        return Fetched(None, None, weight)

    def _open(self) -> Iterator[Any]:
        plan, sharding = self.feed.plan, self._loaders.sharding
        if plan is None or sharding is None:
            return self._start()
        sharding.check_length(self._loader, plan)
        return sharding.open(self._loader, plan, self._start)

    def _start(self) -> Iterator[Any]:
        native: Iterator[Any] = self._begin()
        self._native = native
        return native

    def _fetch(self) -> Any:
        loaders, feed = self._loaders, self.feed
        loaders.busy.fetching = True
        try:
            return next(self._source)
        except StopIteration:
            if not feed.used and loaders.sharding and feed.plan:
                self._source = loaders.sharding.rest(self._loader, feed.plan, self._start)
                for batch in self._source:
                    return batch
            self._end()
            raise
        finally:
            loaders.busy.fetching = False

    def _end(self) -> None:
        self.ended = True
        if self.resumed is not None:
            self._loaders.forget_place(self.resumed)
        if not self.feed.trains and self.feed in self._loaders.current:
            self._loaders.on_idle_pass(self.feed)

    def _decide(self) -> None:
        """`batches = iter(loader)` may stand above the model, where nothing yet tells its use."""
        self._undecided = False
        sharding = self._loaders.sharding
        if sharding and self._loaders.models.has_had_optimizer:
            self.feed.plan = sharding.plan(self._loader)
            self._replay(0)

    def _resume(self, place: dict[str, Any]) -> None:
        self.origin = {"random": place["random"], "own": place["own"]}
        if plan := self.feed.plan:
            plan.order, plan.share.active, plan.share.withheld = list(place["order"]), True, None
        self._undecided, self.feed.used, self.feed.trains = False, True, True
        self._replay(place["handed"])

    def _replay(self, skipped: int) -> None:
        """The skipped batches are really loaded, since the workers' random numbers depend on them."""
        for generator, state in zip(_generators(self._loader), self.origin["own"], strict=True):
            generator.set_state(state)
        with randomness.under(self.origin["random"]):
            self._source = self._open()
            for _ in islice(self._source, skipped):
                self._loaders.context.progress.work += 1
                if self.feed.plan and self.feed.plan.share.weights:
                    self.feed.plan.share.weights.popleft()
        self._handed = skipped


def _describe(loader: Loader) -> str:
    """Tells a loader from the script's others after a restart, even if lines have moved."""
    data = loader.dataset
    size = len(data) if isinstance(data, Sized) else None
    return f"{type(data).__name__} {size} {type(loader.sampler).__name__} {loader.batch_size}"


def _generators(loader: Loader) -> list[torch.Generator]:
    owners = loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    return [g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)]
