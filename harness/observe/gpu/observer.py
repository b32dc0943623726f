"""Moves a rank's timing to its GPU, once it is seen to train on one.

Uses torch's private `_functional_collectives.AsyncCollectiveTensor`.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness import tensors
from harness.observe.gpu import sensors
from harness.observe.gpu.clock import GpuClock
from harness.observe.gpu.flops.probe import FlopsProbe
from harness.observe.gpu.graphs import GraphProbe
from harness.observe.gpu.memory import MemoryProbe
from harness.observe.gpu.values import ValueCopier
from harness.observe.loader import LoaderProbe
from harness.observe.passes import ModelCall
from harness.observe.profile.probe import ProfileProbe
from harness.observe.recorder import Recorder
from harness.observe.steps import StepWriter
from harness.observe.tokens import TokenProbe
from harness.patching import Function, around, probe, uncompiled


class GpuObserver:
    """The training stream is the one that is current at the latest backward pass, step or replay."""

    def __init__(
        self,
        recorder: Recorder,
        steps: StepWriter,
        loaders: LoaderProbe,
        tokens: TokenProbe,
        profile: ProfileProbe,
    ) -> None:
        self._recorder, self._steps, self._profile = recorder, steps, profile
        self._flops = FlopsProbe(recorder, lambda: tokens.model())
        self._clock: GpuClock | None = None
        self.graphs = GraphProbe(steps, loaders, self._before_replay)
        self.graphs.install()
        tensors.copiers["cuda"] = ValueCopier().start
        self._memory = MemoryProbe(recorder, tokens)
        self._memory.install()

    @probe("GPU clock")
    def before_backward(self, outputs: list[Tensor], calls: list[ModelCall]) -> None:
        self._follow(outputs[0].device if outputs else None)
        if not self._flops.is_done:
            self._flops.before_backward(outputs, self._steps.totals)
        if self._clock and not self.graphs.is_capturing:
            self._memory.before_backward(self._clock.stream.device, calls)

    @probe("GPU clock")
    def before_step(self, optimizer: Optimizer) -> None:
        """For a loss that is on the CPU, and for gradients from `torch.autograd.grad`."""
        first = tensors.first_parameter(optimizer)
        self._follow(None if first is None else first.device)
        self._memory.before_step(optimizer)

    @probe("GPU clock")
    def _before_replay(self) -> None:
        self._follow(torch.device("cuda", torch.cuda.current_device()))
        self._recorder.progress.clock.mark()
        # No event can tell the phases inside a graph apart.
        self._recorder.progress.phase, self._profile.has_replayed = "other", True

    def _follow(self, device: torch.device | None) -> None:
        if torch.cuda.is_current_stream_capturing():
            return
        if self._clock is not None:
            self._clock.stream = torch.cuda.current_stream(self._clock.stream.device)
        elif device is not None and device.type == "cuda":
            self._start(device)

    def _start(self, device: torch.device) -> None:
        recorder = self._recorder
        recorder.ensure_started()
        if not hasattr(recorder, "path"):
            return  # `attach` could not open a log.
        self._clock = clock = GpuClock(recorder.progress, torch.cuda.current_stream(device), self.graphs.lock)
        clock.on_wait = partial(self._look_for_side_stream, clock)
        recorder.progress.clock = self._profile.gpu = clock
        recorder.before_end.append(clock.stop)
        # Read on the log's thread: the allocator's statistics take longer than all else in a step's record.
        vram_bytes = partial(torch.cuda.memory_reserved, device)

        def end_step() -> dict[str, object]:
            self._memory.end_step(device)
            return {"time": clock.wall_time(), "vram_bytes": vram_bytes}

        self._steps.gpu_fields = end_step
        clock.mark()
        sensors.start(recorder, device)
        # DTensor's collectives pass through no Python method of ProcessGroup's.
        if functional := sys.modules.get("torch.distributed._functional_collectives"):
            for name in ("wait", "trigger_wait"):
                around(functional.AsyncCollectiveTensor, name)(self._steps.waits.timed)

    def _look_for_side_stream(self, clock: GpuClock) -> None:
        """FSDP and ZeRO run collectives in other streams, so their waits are waits for a stream's event.

        In any other job, such a wait is for a copy or a kernel, and is the rank's own work.
        """
        if torch.cuda.current_stream(clock.stream.device) == clock.stream:
            return
        clock.on_wait = lambda: None

        def wait_event(original: Function, stream: Any, event: Any) -> Any:
            if stream == clock.stream:
                return self._steps.waits.timed(original, stream, event)
            return original(stream, event)

        around(torch.cuda.Stream, "wait_event")(uncompiled(wait_event))
