"""Gives each rank its GPU, and makes "cuda" and "cuda:0" mean that one.

Uses torch's private `cuda._lazy_call`, so that a script can still set CUDA_VISIBLE_DEVICES or fork, and
`torch.overrides._get_current_function_mode`.
"""

import socket
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.context import RankContext
from harness.observe.hooks import Plugin
from harness.parallel.mode import Mode
from harness.patching import Function, around


def own_index(context: RankContext) -> int:
    # Under `srun --gpus-per-task=1`, and with more ranks than GPUs, the local rank is past the last GPU.
    return context.config.rank.local_rank % torch.cuda.device_count()


def can_use_nccl(context: RankContext) -> bool:
    """NCCL needs a GPU for each rank. Every rank must ask, and all get the same answer."""
    if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        return False
    store, own = context.store, context.config.rank
    uuid = torch.cuda.get_device_properties(own_index(context)).uuid
    store.set(f"gpu/{own.rank}", f"{socket.gethostname()} {uuid}")
    gpus = store.multi_get([f"gpu/{rank}" for rank in range(own.world_size)])
    return len({bytes(gpu) for gpu in gpus}) == own.world_size


class DeviceRedirect(TorchFunctionMode, Plugin):
    """Sends to this rank's device what the script asks for on the first GPU."""

    def __init__(self, own: torch.device) -> None:
        super().__init__()
        self.own, self.enabled, self.used = own, True, False

    def instead_of(self, device: Any) -> Any:
        first = type(device) is int and device == 0
        if self.enabled and (first or (isinstance(device, str | torch.device) and str(device) == "cuda:0")):
            self.used = True
            return self.own
        return device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = kwargs | {"device": self.instead_of(kwargs["device"])}
        elif func in (torch.Tensor.to, torch.Tensor.cuda) and len(args) > 1:
            args = (args[0], self.instead_of(args[1]), *args[2:])
        return func(*args, **kwargs)

    def after_step_record(self, *_: Any) -> None:
        """The mode costs microseconds on every torch call, so it stays only for scripts that need it."""
        needed = self.enabled and self.used
        if not needed and torch.overrides._get_current_function_mode() is self:
            self.__exit__(None, None, None)


def install(context: RankContext, mode: Mode) -> None:
    if torch.cuda.device_count() == 0:
        return
    set_device = torch.cuda.set_device
    torch.cuda._lazy_call(lambda: set_device(own_index(context)) if mode.is_active else None)

    @around(torch.nn.DataParallel, "__init__")
    def on_own_gpu(original: Function, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if mode.is_active:
            args, kwargs = (), {"device_ids": [own_index(context)], "dim": kwargs.get("dim", 0)}
        original(self, module, *args, **kwargs)

    if own_index(context) > 0:
        _redirect_first_gpu(context, mode)


def _redirect_first_gpu(context: RankContext, mode: Mode) -> None:
    redirect = DeviceRedirect(torch.device("cuda", own_index(context)))
    redirect.__enter__()  # type: ignore[no-untyped-call]
    mode.plug_in(redirect)

    def disable() -> None:
        redirect.enabled = False
        redirect.after_step_record()

    mode.on_switch_to_observe.append(disable)

    @around(torch.cuda, "set_device")
    def set_device(original: Function, device: Any) -> None:
        original(redirect.instead_of(device))

    # A checkpoint that rank 0 wrote names rank 0's GPU.
    @around(torch.serialization, "default_restore_location")
    def restore(original: Function, storage: Any, location: str) -> Any:
        return original(storage, str(redirect.instead_of(location)))
