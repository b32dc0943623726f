"""Tells which CUDA graphs hold a backward pass, whose gradients' all-reduces they then replay too."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from harness.patching import Function, around, uncompiled


class AveragingGraphs:
    """Calls `around_replay(replay)` in place of each replay of a graph that averages."""

    def __init__(self, around_replay: Callable[[Callable[[], None]], None]) -> None:
        self._around_replay = around_replay
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_installed = self._capture_averages = False

    def note_captured_round(self) -> None:
        self._capture_averages = True
        if not self._is_installed:
            self._is_installed = True
            wrappers: dict[str, Function] = {"capture_end": self._capture_end, "replay": self._replay}
            for name in wrappers.keys() & dir(torch.cuda.CUDAGraph):
                around(torch.cuda.CUDAGraph, name)(uncompiled(wrappers[name]))

    def release(self) -> None:
        """NCCL neither finalizes nor aborts a communicator while a graph that captured it exists."""
        for graph in list(self._graphs):
            with suppress(Exception):  # After a CUDA error every call raises.
                graph.reset()

    def _capture_end(self, original: Function, graph: Any) -> None:
        (self._graphs.add if self._capture_averages else self._graphs.discard)(graph)
        self._capture_averages = False
        original(graph)

    def _replay(self, original: Function, graph: Any) -> None:
        if graph in self._graphs:
            self._around_replay(lambda: original(graph))
        else:
            original(graph)
