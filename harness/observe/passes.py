"""What the probes know of a batch, an epoch, a forward pass and a backward pass."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from torch import _C, Tensor, nn
from torch.utils.data import DataLoader

from harness.observe.clock import Duration

Loader = DataLoader[Any]
StartIterator = Callable[[], Iterator[Any]]
# More batches than any script fetches ahead of their backward passes.
MAX_PREFETCHED = 1024


@dataclass(slots=True)
class BatchSize:
    """One batch from a loader. `weight` is what its loss counts for in the mean over the ranks."""

    samples: int | None
    tokens: int | None
    weight: float
    # The model has seen an input of its size, and was trained on one of another.
    is_evaluated: bool = False
    drawn: Any = None  # Which samples it holds.


@dataclass(slots=True, eq=False)
class ModelCall:
    """One forward pass, after `batch` batches were drawn. It made the graph's nodes from `begin` to `end`."""

    module: Callable[[], nn.Module | None]
    batch: int
    # An input comes from an earlier call, as a recurrent state does.
    is_chained: bool
    input: Tensor | None
    samples: int | None
    tokens: int | None
    begin: int = field(default_factory=_C._autograd._get_sequence_nr)
    end: int = 1 << 62


def new_rows(calls: list[ModelCall]) -> list[int]:
    """Texts and single rows add up. Other calls on one batch are views of it, as a pair's halves are."""
    if len(calls) == 1:
        return [calls[0].samples or 0]
    own = calls[:1] + [call for call in calls[1:] if not call.is_chained]
    adds_up = all(call.tokens or call.samples == 1 for call in own)
    groups = groupby(own, lambda call: call if adds_up else call.batch)
    return [max(call.samples or 0 for call in group) for _, group in groups]


@dataclass(eq=False)
class Epoch:
    """One `iter(loader)`. It outlives the iterator, which `next(iter(loader))` drops before the step."""

    call_site: int
    # The rank by which the script's own sampler shards the data.
    sampler_rank: int | None
    prefetched: deque[BatchSize] = field(default_factory=lambda: deque(maxlen=MAX_PREFETCHED))
    waited: Duration = field(default_factory=Duration)
    # A backward pass has followed one of its batches, and then an optimizer step.
    has_backward: bool = False
    trains: bool = False
    # Its iterator is neither used up nor dropped.
    is_open: bool = True
    # Set by a plug-in that shards it: the latest batch's weight, and its DistributedSampler's seed and epoch.
    weight: float = 1.0
    order: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Backward:
    """One call of `backward()`."""

    outputs: list[Tensor]
    loss: Tensor | None
    # The loss as it is logged, the first inputs of the model in this step, and the batch's weight.
    logged_loss: Tensor | float | None
    inputs: list[Tensor]
    weight: float
