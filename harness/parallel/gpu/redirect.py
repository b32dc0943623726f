"""For a script that may index GPUs by its rank: leaves their order, and makes GPU 0 mean the rank's own.

Uses torch's private `cuda._queued_calls`, `cuda.memory._get_device_index`, `_dynamo.utils.counters` and
`torch.overrides._get_current_function_mode`.
"""

import sys
import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.parallel.mode import Mode
from harness.patching import Function, around

MOVES = (torch.Tensor.to, torch.Tensor.cuda)


class Redirect:
    """Acts while the harness makes the script data-parallel, in every thread that the script starts."""

    def __init__(self, local_rank: int, mode: Mode) -> None:
        self._local_rank, self._mode = local_rank, mode
        self._script_sets_device = False
        self._own: torch.device | None = None
        self._calls = RedirectedCalls(self, has_current_device=True)

    def install(self) -> None:
        # As `_lazy_call` does, which would wait for a lock that the caller may hold.
        torch.cuda._queued_calls.append((self._make_current, []))
        around(torch.cuda, "set_device")(self._set_device)
        for name in ("current_stream", "default_stream"):
            around(torch.cuda, name)(self._with_own)
        around(torch.cuda.memory, "_get_device_index")(self._with_own)
        around(torch, "set_default_device")(self._with_own)
        # `synchronize`, `Stream` and `mem_get_info` go through this.
        around(torch.cuda.device, "__init__")(self._device_init)
        # A checkpoint that rank 0 wrote names rank 0's GPU.
        around(torch.serialization, "default_restore_location")(self._restore)
        around(threading.Thread, "start")(self._start_thread)
        self._calls.__enter__()  # type: ignore[no-untyped-call]
        self._mode.on_switch_to_observe.append(self._calls.leave)

    def leave_calls_if_unused(self) -> None:
        """The function mode costs microseconds a call, but what was compiled under it would compile again."""
        dynamo = sys.modules.get("torch._dynamo.utils")
        if not (self._calls.has_replaced or (dynamo and dynamo.counters["stats"]["unique_graphs"])):
            self._calls.leave()

    def own(self) -> torch.device:
        """Until CUDA has started, the script may still set CUDA_VISIBLE_DEVICES."""
        # Under `srun --gpus-per-task=1`, and with more ranks than GPUs, the local rank is past the last GPU.
        return self._own or torch.device("cuda", self._local_rank % max(torch.cuda.device_count(), 1))

    def instead_of(self, device: Any, also_current: bool = False) -> Any:
        if type(device) is int:
            is_first = device == 0
        else:
            name = str(device) if isinstance(device, str | torch.device) else None
            is_first = name == "cuda:0" or (also_current and name == "cuda")
        return self.own() if is_first and self._mode.is_active else device

    def _make_current(self) -> None:
        self._own = self.own()
        if self._mode.is_active and not self._script_sets_device:
            torch.cuda.set_device(self._own)

    def _set_device(self, original: Function, device: Any) -> None:
        # Setting a device makes a context on it, so the harness sets none if the script's call starts CUDA.
        self._script_sets_device = not torch.cuda.is_initialized()
        try:
            original(self.instead_of(device))
        finally:
            self._script_sets_device = False

    def _with_own(self, original: Function, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(self.instead_of(device), *args, **kwargs)

    def _device_init(self, original: Function, context: Any, device: Any) -> None:
        original(context, self.instead_of(device))

    def _restore(self, original: Function, storage: Any, location: str) -> Any:
        return original(storage, str(self.instead_of(location)))

    def _start_thread(self, original: Function, thread: Any) -> None:
        """The current device and the function modes are a thread's own, and a new thread is on GPU 0."""
        run = thread.run
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def run_on_own_gpu() -> None:
            del thread.run
            if current is not None:
                torch.cuda.set_device(current)
            with RedirectedCalls(self, has_current_device=current is not None):
                run()

        if self._mode.is_active and not thread.name.startswith("harness"):
            thread.run = run_on_own_gpu
        original(thread)


class RedirectedCalls(TorchFunctionMode):
    """Replaces the device argument of one thread's torch calls."""

    def __init__(self, redirect: Redirect, has_current_device: bool) -> None:
        super().__init__()
        self._redirect, self._also_current = redirect, not has_current_device
        self.has_replaced = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = kwargs | {"device": self._instead_of(kwargs["device"])}
        elif func in MOVES and len(args) > 1:
            args = (args[0], self._instead_of(args[1]), *args[2:])
        elif self._also_current and func is torch.Tensor.cuda:
            kwargs = kwargs | {"device": self._instead_of("cuda")}
        return func(*args, **kwargs)

    def leave(self) -> None:
        if torch.overrides._get_current_function_mode() is self:
            self.__exit__(None, None, None)

    def _instead_of(self, device: Any) -> Any:
        own = self._redirect.instead_of(device, self._also_current)
        if not torch.compiler.is_compiling() and own is not device:
            self.has_replaced = True
        return own
