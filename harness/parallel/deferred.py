"""Runs a check on figures from the GPU once they have reached every rank's host, so that no step waits."""

from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from harness.parallel.private_group import PrivateGroup

# A check reads every weight or the whole graph. Most faults show at once, so early checks come often.
CHECK_EVERY = 128
# Takes the figures, on the CPU. It may use collectives, since all ranks call it in the same round.
Judge = Callable[[list[Tensor]], None]


def is_due(count: int) -> bool:
    return count % CHECK_EVERY == 0 or count.bit_count() == 1


class Pending(NamedTuple):
    """Copies on their way to the host, and the events that follow them on their streams."""

    judge: Judge
    copies: list[Tensor]
    events: list[torch.cuda.Event]


class DeferredChecks:
    """All ranks submit the same checks, which are judged in that order."""

    def __init__(self, group: PrivateGroup) -> None:
        self._group = group
        self._pending: deque[Pending] = deque()

    def submit(self, figures: list[Tensor], judge: Judge, may_wait: bool = False) -> None:
        """With `may_wait`, or in a job that trains on no GPU, it is judged at once."""
        copies = [figure.to("cpu", non_blocking=figure.is_cuda, copy=True) for figure in figures]
        gpus = {figure.device for figure in figures if figure.is_cuda}
        events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]
        self._pending.append(Pending(judge, copies, events))
        if may_wait or not self._group.gpus:
            self.flush()

    def poll(self) -> None:
        """Once in each round."""
        if self._pending:
            arrived = takewhile(lambda check: all(event.query() for event in check.events), self._pending)
            self._judge(int(self._group.all_gather([len(list(arrived))]).min()))

    def flush(self) -> None:
        for check in self._pending:
            for event in check.events:
                event.synchronize()
        self._judge(len(self._pending))

    def _judge(self, count: int) -> None:
        for _ in range(count):
            check = self._pending.popleft()
            check.judge(check.copies)
