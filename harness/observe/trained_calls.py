"""Finds which of several model calls its loss depends on. Uses torch's private `Node._sequence_nr`."""

from bisect import bisect

from torch import Tensor

from harness.observe.autograd_graph import nodes_behind
from harness.observe.passes import ModelCall


def reached_from(calls: list[ModelCall], outputs: list[Tensor]) -> set[ModelCall]:
    """Breadth first, so that the search ends at the model's output if every call is trained on."""
    found = set[ModelCall]()
    for node in nodes_behind(outputs):
        if len(found) == len(calls):
            break
        place = bisect(calls, number := node._sequence_nr(), key=lambda call: call.begin)
        if place and number < calls[place - 1].end:
            found.add(calls[place - 1])
    return found
