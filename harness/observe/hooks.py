"""Where parallel/ and checkpoint/ plug into the observer. What a plug-in raises does reach the script."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from harness.observe.passes import Backward, BatchSize, Epoch, Loader, StartIterator

__all__ = ["Backward", "BatchSize", "Epoch", "Loader", "Plugin", "StartIterator"]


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
