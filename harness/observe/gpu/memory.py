"""The `memory` records: what fills the GPU after the first step, and when it runs out.

Uses torch's private `_C._cuda_attach_out_of_memory_observer`. The allocator calls it just before it raises,
on the thread that asked and with its lock released, so all that the step holds is still there. What the
observer raised would replace torch's error.
"""

import os
import threading
import time
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

from dmon.probes import nvidia, sharing
from dmon.probes.reading import bare_uuid
from harness.observe.gpu.memory_history import BatchSizes, KeptMemory
from harness.observe.gpu.model_state import ModelState, StateFinder
from harness.observe.passes import ModelCall
from harness.observe.recorder import Recorder
from harness.observe.tokens import TokenProbe
from harness.patching import probe, uncompiled, unless_forked

# The allocator's statistics are slow to read. Shorter steps than this are all read only while memory rises.
READ_EVERY_S, RISING_FACTOR = 0.05, 1.005
# A second optimizer, or one that GradScaler has skipped, makes its state later. These steps look for that.
LATER_STEPS, LATER_CHANGE = (2, 4, 8, 16, 32, 64), 0.05
# Scripts catch the error and train on. Later ones than these are logged only if the process ends in them.
LOGGED_ERRORS = 3
# After this many errors, Python's objects are searched again only this often.
SEARCHED_ERRORS, SEARCH_EVERY_S = 16, 30.0
# A failing GPU can keep its driver from answering.
DRIVER_WAIT_S = 2.0


class MemoryProbe:
    """Makes no CUDA call that waits for the GPU."""

    def __init__(self, recorder: Recorder, tokens: TokenProbe) -> None:
        self._recorder, self._progress, self._tokens = recorder, recorder.progress, tokens
        self._finder, self._kept, self._batches = StateFinder(), KeptMemory(), BatchSizes()
        self._device: torch.device | None = None
        self._steps = self._errors = self._allocated = 0
        self._read_at = self._searched_at = -float("inf")
        self._state: ModelState | None = None
        self._activations: int | None = None
        self._unlogged: dict[str, Any] | None = None
        self._driver: threading.Thread | None = None

    @probe("GPU memory")
    def install(self) -> None:
        self._recorder.before_end.append(self._before_end)
        # Only torch's own allocator takes an observer. With another, dmon reads the error's message.
        with suppress(AttributeError, RuntimeError):
            torch._C._cuda_attach_out_of_memory_observer(unless_forked(uncompiled(self._on_error)))  # type: ignore[attr-defined]

    @probe("GPU memory")
    def before_backward(self, device: torch.device, calls: list[ModelCall]) -> None:
        self._batches.before_backward(calls)
        if self._activations is None and (allocated := _read_allocator(device).get("allocated_bytes")):
            self._activations = max(allocated - self._search(device).total, 0)

    @probe("GPU memory")
    def before_step(self, optimizer: Optimizer) -> None:
        if self._steps < LATER_STEPS[-1]:
            self._finder.optimizers[id(optimizer)] = optimizer

    @probe("GPU memory")
    def end_step(self, device: torch.device) -> None:
        """After the optimizer's update, and before the step is counted."""
        self._device, self._steps, self._unlogged = device, self._steps + 1, None
        self._batches.end_step()
        if (now := time.monotonic()) - self._read_at < READ_EVERY_S and self._steps > LATER_STEPS[-1]:
            return
        self._read_at, step = now, self._progress.step + 1
        if not (allocated := _read_allocator(device).get("allocated_bytes")):
            return
        if allocated > RISING_FACTOR * self._kept.last:
            self._read_at -= READ_EVERY_S
        self._kept.add(step, allocated)
        if self._steps == 1 or (self._steps in LATER_STEPS and _differs(allocated, self._allocated)):
            # The search before the first backward pass is not repeated, since it holds up training.
            state = self._search(device) if self._activations is None else self._finder.measure(device)
            before, self._state, self._allocated = self._state, state, allocated
            if before is None or _differs(self._state.total, before.total):
                fields = self._split(device, self._state, torch.cuda.mem_get_info(device)[0])
                self._recorder.log.write("memory", step=step, activations_bytes=self._activations, **fields)

    @probe("GPU memory")
    def _on_error(self, index: int, requested: int, allowed: int, free: int) -> None:
        device, self._errors = torch.device("cuda", index), self._errors + 1
        is_due = self._errors <= SEARCHED_ERRORS or time.monotonic() - self._searched_at > SEARCH_EVERY_S
        state = self._search(device) if is_due else self._finder.measure(device)
        fields = self._split(device, state, free)
        phase = self._progress.phase
        # A teacher's forward pass has no gradients either.
        phase = "forward" if phase == "eval" and self._tokens.model_is_training() else phase
        error = {
            "requested_bytes": requested,
            "allowed_bytes": allowed if allowed < fields["total_bytes"] else None,
            "fragmented_bytes": _read_allocator(device).get("inactive_split_bytes"),
            "full_state_bytes": None if self._steps else state.total + state.to_come,
            "phase": phase,
            "steps": self._steps,
            "kept": self._kept.readings() if device == self._device else None,
            **self._batches.at_error(self._tokens.calls),
        }
        self._unlogged = {"time": time.time(), "step": self._progress.step, **fields, "error": error}
        if self._errors <= LOGGED_ERRORS:
            # A rank that catches the error may be killed while its GPU waits for the others.
            log, record, self._unlogged = self._recorder.log, self._unlogged, None
            (log.write_now if hasattr(self._recorder, "path") else log.write)("memory", **record)

    def _before_end(self) -> None:
        if self._unlogged:
            self._recorder.log.write_now("memory", **self._unlogged)

    def _search(self, device: torch.device) -> ModelState:
        self._finder.search()
        self._searched_at = time.monotonic()
        return self._finder.measure(device)

    def _split(self, device: torch.device, state: ModelState, free: int) -> dict[str, Any]:
        held, gpu = _read_allocator(device), torch.cuda.get_device_properties(device.index)
        allocated, reserved = held["allocated_bytes"], held["reserved_bytes"]
        used = gpu.total_memory - free
        fields: dict[str, Any] = {
            "total_bytes": gpu.total_memory,
            "free_bytes": free,
            "weights_bytes": state.weights,
            "gradients_bytes": state.gradients,
            "optimizer_bytes": state.optimizer,
            "rest_bytes": max(allocated - state.total, 0),
            "unused_bytes": reserved - allocated,
        }
        if shared := sharing.divide(used, reserved, self._processes(bare_uuid(str(gpu.uuid))), os.getpid()):
            fields |= shared._asdict() | {"others": list(shared.others.items())}
        return fields

    def _processes(self, uuid: str) -> dict[int, int]:
        found: dict[int, int] = {}
        if not (self._driver and self._driver.is_alive()):
            self._driver = threading.Thread(
                target=_ask_driver, args=(uuid, found), name="harness-gpu-memory", daemon=True
            )
            self._driver.start()
            self._driver.join(DRIVER_WAIT_S)
        return dict(found)


@probe("GPU process list")
def _ask_driver(uuid: str, found: dict[int, int]) -> None:
    found.update(nvidia.processes_on(uuid))


def _read_allocator(device: torch.device) -> dict[str, int]:
    """Empty for an allocator that keeps no statistics."""
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(device)
    except RuntimeError:
        return {}
    names = ("allocated_bytes", "reserved_bytes", "inactive_split_bytes")
    return {name: stats[name]["all"]["current"] for name in names if name in stats}


def _differs(now: int, before: int) -> bool:
    return abs(now - before) > LATER_CHANGE * before
