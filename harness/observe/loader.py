"""Times each epoch of a DataLoader, and matches its batches to the backward passes that follow."""

import threading
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from harness import frames, tensors
from harness.observe.clock import Duration
from harness.observe.passes import BatchSize, Epoch, Loader, ModelCall, StartIterator
from harness.observe.recorder import Progress
from harness.patching import Function, around, probe

if TYPE_CHECKING:
    from harness.observe.hooks import Plugin


class _ThreadState(threading.local):
    """What a data set does while it makes a batch, with a model or a loader of its own, is not training."""

    is_fetching = False


this_thread = _ThreadState()
_matching = cache(lambda: import_module("harness.observe.batch_matching"))


class LoaderProbe:
    """Knows which epochs the step reads from. `on_untrained` hears of one that ends with no step taken."""

    def __init__(self, progress: Progress, on_batch: Function, on_untrained: Function) -> None:
        self.progress, self._on_batch, self.on_untrained = progress, on_batch, on_untrained
        self.plugins: list[Plugin] = []
        self.on_drawn: Function = lambda batch, loader, iterators: None
        # The epoch last fetched from, after any that are zipped with it.
        self.current: list[Epoch] = []
        # What `current` has been since the last backward pass, latest first, as far back as may matter.
        self._earlier: deque[list[Epoch]] = deque(maxlen=8)

    def install(self) -> None:
        around(DataLoader, "__iter__")(self._iter)

    @probe("step")
    def add_batch(self, epoch: Epoch, batch: Any, loader: Loader, iterators: list[Any]) -> None:
        samples, tokens = _batch_size(batch, loader) or (None, None)
        drawn = self.on_drawn(batch, loader, iterators)
        epoch.prefetched.append(BatchSize(samples, tokens, epoch.weight, False, drawn))
        if not self.current or self.current[-1] is not epoch:
            self._earlier.extendleft([self.current] if self.current else [])
            self.current = _matching().zipped_with(epoch, self.current) if self.current else [epoch]
        self._on_batch()

    def take_batches(self, calls: list[ModelCall]) -> list[BatchSize]:
        """The batches behind one backward pass."""
        taken: list[BatchSize] = []
        while self._earlier:
            self.current = _matching().more_likely(self.current, self._earlier.popleft(), calls)
        for epoch in self.current:
            epoch.has_backward, waiting = True, epoch.prefetched
            taken = [waiting.pop()] if len(waiting) == 1 else _matching().take(waiting, calls)
        return taken

    def end_step(self, trained: bool) -> list[Duration]:
        """The time that this step waited for its batches."""
        waited = []
        for epoch in self.current:
            waited.append(epoch.waited)
            epoch.waited, epoch.trains = Duration(), epoch.trains or trained
        return waited

    def begin_wait(self) -> Any:
        """None on a thread that prefetches, which does not hold up the step."""
        began = self.progress.clock.mark() if threading.get_ident() == self.progress.thread else None
        if began is not None:
            self.progress.phase = "data" if torch.is_grad_enabled() else "eval"
        return began

    def end_wait(self, began: Any, total: Duration | None) -> None:
        if began is not None:
            self.progress.clock.mark(began, total)
            self.progress.phase = "other"

    def _iter(self, original: Function, loader: Loader) -> Any:
        epoch = None if this_thread.is_fetching else _new_epoch(loader)
        return original(loader) if epoch is None else TimedIterator(self, loader, epoch, original)


class TimedIterator:
    """Stands in for a loader's iterator."""

    def __init__(self, owner: LoaderProbe, loader: Loader, epoch: Epoch, original: Function) -> None:
        began = owner.begin_wait()
        self._owner, self._loader, self._epoch = owner, loader, epoch
        # A list, since a reference from `start` back to this object would keep the workers alive until a GC.
        native: list[Iterator[Any]] = []
        self._native = native

        def start_native() -> Iterator[Any]:
            native[:] = [original(loader)]
            return native[0]

        start: StartIterator = start_native
        for plugin in owner.plugins:
            start = partial(plugin.wrap_loader, loader, epoch, start)
        self._source = start()
        # One that trains already was resumed, and loading again what it had given is no wait for data.
        owner.end_wait(began, None if epoch.trains else epoch.waited)

    def __iter__(self) -> "TimedIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(next(iter(vars(self).get("_native", ())), None), name)

    def __del__(self) -> None:
        self._epoch.is_open = False

    def __next__(self) -> Any:
        owner, epoch, training = self._owner, self._epoch, torch.is_grad_enabled()
        for plugin in owner.plugins if training else ():
            plugin.before_batch(epoch)
        began, this_thread.is_fetching = owner.begin_wait(), True
        try:
            batch = next(self._source)
        except StopIteration:
            epoch.is_open = False
            if not epoch.trains and epoch in owner.current:
                owner.on_untrained(epoch)
            raise
        finally:
            this_thread.is_fetching = False
            owner.progress.work += 1
            if training or not epoch.is_open:
                owner.end_wait(began, epoch.waited if training else None)
        if training:
            owner.add_batch(epoch, batch, self._loader, self._native)
        return batch


def own_sampler(loader: Loader) -> Any:
    """The sampler by which the script shards this loader itself, if it has one."""
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    return next((s for s in samplers if hasattr(s, "num_replicas") and hasattr(s, "rank")), None)


@probe("step")
def _new_epoch(loader: Loader) -> Epoch:
    return Epoch(frames.call_site(), _sampler_rank(loader))


@probe("topology")
def _sampler_rank(loader: Loader) -> Any:
    return getattr(own_sampler(loader), "rank", None)


@probe("batch size")
def _batch_size(batch: Any, loader: Loader) -> tuple[int | None, int | None]:
    """The samples and the tokens in a batch."""
    for inputs in tensors.find(batch):
        if shape := inputs.shape:
            # A collate function may put time first, or join the samples into one graph.
            samples = min(shape[0], loader.batch_size or shape[0])
            return samples, inputs.numel() if tensors.holds_tokens(inputs) else None
    return None, None
