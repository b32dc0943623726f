"""Follows CUDA graphs. A capture runs the script's Python and no kernel, and a replay does the reverse.

So the backward passes and optimizer steps of a capture are kept with its graph, and counted at each replay.
The observer's copy of the loss is captured too, and each replay writes it anew.
"""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.observe.loader import LoaderProbe
from harness.observe.loss import LossPart
from harness.observe.passes import BatchSize, ModelCall
from harness.observe.steps import StepTotals, StepWriter
from harness.patching import Function, around, probe, uncompiled


class CapturedStep(StepTotals):
    """The backward passes that a graph holds, up to an optimizer step or the graph's end."""

    def __init__(self) -> None:
        super().__init__()
        self.passes: list[tuple[LossPart | None, list[ModelCall]]] = []
        self.count: Callable[[], None] = lambda: None

    def add(self, loss: LossPart | None, calls: list[ModelCall], batches: list[BatchSize]) -> None:
        super().add(loss, calls, batches)
        self.passes.append((loss, calls))


class GraphProbe:
    """`on_replay` is called before a replay that trains."""

    def __init__(self, steps: StepWriter, loaders: LoaderProbe, on_replay: Callable[[], None]) -> None:
        self._steps, self._loaders, self._on_replay = steps, loaders, on_replay
        # Held during a capture, which a CUDA call on any other thread would break.
        self.lock = threading.Lock()
        self._graphs: weakref.WeakKeyDictionary[Any, list[CapturedStep]] = weakref.WeakKeyDictionary()
        # During a capture: its steps so far, and the totals of the step that it interrupts.
        self._capture: tuple[list[CapturedStep], StepTotals] | None = None

    @property
    def is_capturing(self) -> bool:
        return self._capture is not None

    def install(self) -> None:
        graph, manager = torch.cuda.CUDAGraph, torch.cuda.graph
        # Most scripts capture through the context manager. Inductor and others call the graph's methods.
        for owner, begin, end in (
            (manager, "__enter__", "__exit__"),
            (graph, "capture_begin", "capture_end"),
        ):
            if hasattr(owner, begin):
                around(owner, begin)(uncompiled(self._begin))
                around(owner, end)(uncompiled(self._end))
        around(graph, "replay")(uncompiled(self._replay))

    def defer(self, count: Callable[[], None]) -> bool:
        """During a capture, keep the counting of a step for the replays."""
        if self._capture is None:
            return False
        captured = self._capture[0]
        captured[-1].count = count
        captured.append(CapturedStep())
        self._steps.totals = captured[-1]
        return True

    def _begin(self, original: Function, owner: Any, *args: Any, **kwargs: Any) -> None:
        if self._capture is None:
            self.lock.acquire()
            captured = [CapturedStep()]
            # Another graph may hold the backward pass whose gradients this one clips.
            captured[0].backwards = 1
            self._capture, self._steps.totals = (captured, self._steps.totals), captured[0]
        self._graphs[owner] = self._capture[0]
        try:
            original(owner, *args, **kwargs)
        except BaseException:
            self._leave_capture()
            raise

    def _end(self, original: Function, *args: Any) -> None:
        try:
            original(*args)
        finally:
            self._leave_capture()

    def _leave_capture(self) -> None:
        if self._capture is not None:
            self._steps.totals, self._capture = self._capture[1], None
            self.lock.release()

    def _replay(self, original: Function, graph: Any) -> None:
        self._loaders.progress.work += 1
        captured = self._graphs.get(graph, [])
        if trains := len(captured) > 1 or any(step.passes for step in captured):
            self._on_replay()
        original(graph)
        for step in captured if trains else ():
            self._add(step)
            step.count()

    @probe("GPU graph")
    def _add(self, step: CapturedStep) -> None:
        totals = self._steps.totals
        for loss, calls in step.passes:
            # The next replay overwrites the loss, and reads other samples from the same input tensor.
            if loss is not None and isinstance(loss.value, Tensor):
                loss = replace(loss, value=loss.value.clone())
            calls = [c if c.input is None else replace(c, input=c.input.detach()) for c in calls]
            totals.add(loss, calls, self._loaders.take_batches(calls))
            # No event can time a collective inside a graph.
            self._steps.waits.total.seconds = math.nan
        if step.grad_norm is not None:
            totals.grad_norm = step.grad_norm
