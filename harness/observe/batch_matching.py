"""Tells which batches a backward pass trains on, in a script that holds several or has several loaders."""

from collections import deque

from harness.observe.passes import BatchSize, Epoch, ModelCall, new_rows


def zipped_with(epoch: Epoch, others: list[Epoch]) -> list[Epoch]:
    """The epochs that are read on the same line as this one, which comes last."""
    return [*(e for e in others if e is not epoch and e.is_open and e.call_site == epoch.call_site), epoch]


def more_likely(current: list[Epoch], earlier: list[Epoch], calls: list[ModelCall]) -> list[Epoch]:
    """Of the epochs that were read last and those before, the ones that these calls have trained on."""
    rows = {call.samples for call in calls}

    def merit(epochs: list[Epoch]) -> list[tuple[bool, ...]]:
        return [(any(b.samples in rows for b in e.prefetched), e.trains, e.is_open) for e in epochs[-1:]]

    may_train = any(epoch.prefetched and (epoch.is_open or not epoch.trains) for epoch in earlier)
    return max(current, earlier, key=merit) if may_train else current


def take(waiting: deque[BatchSize], calls: list[ModelCall]) -> list[BatchSize]:
    """Their rows tell the batches that were trained on from those that were skipped or evaluated."""
    rows = {call.samples for call in calls}
    for _ in range(next((i for i, each in enumerate(waiting) if each.samples in rows), 0)):
        waiting.popleft()
    return [waiting.popleft() for _ in range(min(len(waiting), max(1, len(new_rows(calls)))))]
