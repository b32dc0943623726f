"""Finds which of several model calls its loss depends on. Uses torch's private `Node._sequence_nr`."""

from bisect import bisect

from torch import Tensor

from harness.observe.passes import ModelCall


def reached_from(calls: list[ModelCall], outputs: list[Tensor]) -> set[ModelCall]:
    """Breadth first, so that the search ends at the model's output if every call is trained on."""
    nodes, found, seen = [output.grad_fn for output in outputs], set[ModelCall](), set()
    for node in nodes:
        if node is not None and node not in seen and len(found) < len(calls):
            seen.add(node)
            place = bisect(calls, number := node._sequence_nr(), key=lambda call: call.begin)
            if place and number < calls[place - 1].end:
                found.add(calls[place - 1])
            nodes += (each for each, _ in node.next_functions)
    return found
