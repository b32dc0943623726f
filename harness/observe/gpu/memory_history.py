"""What the steps before an out-of-memory error were like: their batches, and the memory that they left."""

from collections import defaultdict, deque
from statistics import median_low

from harness.observe.passes import ModelCall

# The usual batch is the median of this many steps.
BATCHES = 256
# Of the readings between steps, this many are spread over the attempt at most, and this many are the latest.
SPREAD, LATEST = 48, 16


class KeptMemory:
    """The bytes that were allocated at the ends of steps."""

    def __init__(self) -> None:
        self._spread: list[tuple[int, int]] = []
        self._latest: deque[tuple[int, int]] = deque(maxlen=LATEST)
        self._count, self._stride = 0, 1

    def add(self, step: int, allocated: int) -> None:
        self._latest.append((step, allocated))
        if self._count % self._stride == 0:
            self._spread.append((step, allocated))
        if len(self._spread) > SPREAD:
            self._spread, self._stride = self._spread[::2], self._stride * 2
        self._count += 1

    @property
    def last(self) -> int:
        return self._latest[-1][1] if self._latest else 0

    def readings(self) -> list[tuple[int, int]]:
        return sorted({*self._spread, *self._latest})


class BatchSizes:
    """The tokens, or else the elements, in each model's input. A GAN's two models are not compared."""

    def __init__(self) -> None:
        self._sizes: defaultdict[int, deque[int]] = defaultdict(lambda: deque(maxlen=BATCHES))
        self._largest: dict[int, int] = {}
        # By model: the largest input of the step under way, which is not known to fit yet.
        self._pending: dict[int, int] = {}
        # The latest backward pass of that step: its last call's place in the graph, its model and its size.
        self._backward: tuple[int, int, int] | None = None
        self._most_passes = 0

    def before_backward(self, calls: list[ModelCall]) -> None:
        if calls:
            model, size = id(calls[0].module()), max(map(_size, calls))
            self._backward = calls[-1].begin, model, size
            self._pending[model] = max(size, self._pending.get(model, 0))
            self._most_passes = max(self._most_passes, _passes(calls))

    def end_step(self) -> None:
        for model, size in self._pending.items():
            self._sizes[model].append(size)
            self._largest[model] = max(size, self._largest.get(model, 0))
        self._pending, self._backward = {}, None

    def at_error(self, waiting: list[ModelCall]) -> dict[str, int]:
        """The record's fields. `waiting` are the calls that no backward pass has reached."""
        known = [call for call in waiting if id(call.module()) in self._sizes]
        latest = [(call.begin, id(call.module()), _size(call)) for call in known[-1:]]
        _, model, size = max([*latest, self._backward or (-1, 0, 0)])
        self._pending = {}  # The script may skip this batch and train on.
        fields = {"passes": _passes(waiting), "most_passes": self._most_passes}
        if size and (sizes := self._sizes.get(model)):
            fields |= {"batch": size, "usual_batch": median_low(sizes), "largest_batch": self._largest[model]}
        return fields


def _size(call: ModelCall) -> int:
    return call.tokens or (0 if call.input is None else call.input.numel())


def _passes(calls: list[ModelCall]) -> int:
    """On how many batches they were made. Without a loader, each call of a model in eval mode is one."""
    if len(calls) > 1 and not getattr(calls[-1].module(), "training", True):
        return sum(not call.is_chained for call in calls)
    return len({call.batch for call in calls})
