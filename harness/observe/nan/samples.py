"""Knows which samples of its data set a DataLoader has put into each batch.

Uses torch's private `_BaseDataLoaderIter._next_index`, a loader's `_dataset_kind`, and an iterator's
`_send_idx` and `_task_info`.
"""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import dataloader

from harness import frames, tensors
from harness.observe.loss import LossPart
from harness.observe.passes import Epoch, Loader
from harness.observe.steps import StepTotals
from harness.patching import Function, around, probe

# More batches than a script holds at once.
RECENT = 64


@dataclass(slots=True)
class Drawn:
    """One batch: what the sampler gave for it, and its tensors for as long as the script keeps them."""

    indices: Any
    parts: list["weakref.ref[Tensor]"]
    # Kept only for `--stop-on-nan`.
    batch: Any = None


# A step's number, loss and gradient norm, the losses of its backward passes, and its batches.
Step = tuple[int, Any, Any, list[LossPart], list[Drawn]]


class SampleProbe:
    """Sees the indices as the loader takes them, so the sampler is never asked for any."""

    def __init__(self) -> None:
        self.recent: deque[Drawn] = deque(maxlen=RECENT)
        # Accelerate's loader is always one batch ahead of the script.
        self._reads_ahead = False

    @probe("sample")
    def install(self) -> None:
        around(dataloader._BaseDataLoaderIter, "_next_index")(_next_index)

    @probe("sample")
    def note(self, batch: Any, loader: Loader, iterators: list[Any]) -> Drawn:
        """Workers load ahead. This batch is the latest that they no longer have a task for."""
        state, indices = vars(iterators[0]) if iterators else {}, None
        asked, tasks = state.get("_dmon_indices", {}), state.get("_task_info", ())
        for number in [*asked]:
            indices = indices if number in tasks else asked.pop(number)
        parts = [*map(weakref.ref, tensors.find(batch))]
        self._reads_ahead = state.get("_dmon_reads_ahead", False)
        is_stream = loader._dataset_kind == dataloader._DatasetKind.Iterable
        self.recent.append(Drawn(None if is_stream else indices, parts))
        return self.recent[-1]

    def of_step(self, totals: StepTotals, epochs: list[Epoch]) -> list[Drawn]:
        """Empty where that is not certain. Batches are left over if the script skips some or reads ahead."""
        drawn = [batch.drawn for batch in totals.batches if not batch.is_evaluated]
        if len(epochs) != 1 or not drawn or not all(drawn):
            return []
        if len(epochs[0].prefetched) <= self._reads_ahead:
            return drawn
        given = {id(each) for tensor in totals.first_inputs[:1] for each in (tensor, tensor._base)} - {
            id(None)
        }
        latest = [*self.recent][-len(drawn) :]
        for batches in (latest, drawn):
            if any(id(part()) in given for part in batches[0].parts):
                return batches
        return []

    def in_flight(self, totals: StepTotals, epochs: list[Epoch]) -> list[Drawn]:
        """The batch that has yet to reach a backward pass, or else those of the step so far."""
        if len(epochs) == 1 and len(epochs[0].prefetched) == 1 + self._reads_ahead:
            return [drawn] if (drawn := epochs[0].prefetched[0].drawn) else []
        return self.of_step(totals, epochs)


def _next_index(original: Function, iterator: Any) -> Any:
    index, state = original(iterator), vars(iterator)
    if "_dmon_indices" not in state:
        state.update(_dmon_indices={}, _dmon_reads_ahead=any(frames.callers_in("accelerate.data_loader")))
    asked, number = state["_dmon_indices"], state.get("_send_idx", -1)
    asked.pop(number, None)  # Persistent workers count from 0 again in each epoch.
    asked[number] = index.copy() if type(index) is list else index
    return index
