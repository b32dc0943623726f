"""Where parallel/ and checkpoint/ plug into the observer. What a plug-in raises does reach the script."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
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


class Plugin:
    """Override what is needed, and append it to `TrainingLoop.plugins` while it must see each step."""

    def wrap_loader(self, loader: Loader, epoch: Epoch, start: StartIterator) -> Iterator[Any]:
        """The iterator that the script gets. `start` gives torch's own, wrapped by the earlier plug-ins."""
        return start()

    def before_batch(self, epoch: Epoch) -> None:
        """The script asks for a batch, with gradients enabled."""

    def after_optimizer_init(self, optimizer: Optimizer) -> None:
        """The script has made an optimizer."""

    def run_backward(self, backward: Backward, run: Callable[..., None], keeps_graph: bool) -> bool:
        """Return True after calling `run`, which takes a gradient for the loss. Else the observer does."""
        return False

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """As torch's step pre-hook, which may return other arguments."""

    def after_step(self, optimizer: Optimizer) -> None:
        """Any optimizer has stepped, or GradScaler has skipped its step."""

    def after_step_record(self, samples: int | None, batches: list[BatchSize]) -> None:
        """A step has been counted and logged."""

    def is_data_parallel(self) -> bool:
        """Whether this plug-in gives each rank batches of its own, and averages their gradients."""
        return False

    def resumes(self, state: object) -> bool:
        """Whether `state.steps(n)` and `state.epochs(n)` go round n times over all of a run's attempts."""
        return False
