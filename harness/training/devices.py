"""Gives each rank its GPU, and makes "cuda" and "cuda:0" mean that one.

Leans on `torch.cuda._lazy_call`, so that a script can still set CUDA_VISIBLE_DEVICES or fork, and on
`torch.overrides._get_current_function_mode`.
"""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from harness.context import Context
from harness.training.patching import Function, around

if TYPE_CHECKING:
    from harness.training.role import Role


def own_index(context: Context) -> int:
    # Under `srun --gpus-per-task=1`, and with more ranks than GPUs, the local rank is past the last GPU.
    return context.placement.local_rank % torch.cuda.device_count()


def uuid(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def nccl_fits(context: Context) -> bool:
    """NCCL needs a GPU for each rank. Every rank must ask, and all get the same answer."""
    if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        return False
    store, placement = context.store, context.placement
    store.set(f"gpu/{placement.rank}", f"{socket.gethostname()} {uuid(own_index(context))}")
    gpus = store.multi_get([f"gpu/{rank}" for rank in range(placement.world_size)])
    return len({bytes(gpu) for gpu in gpus}) == placement.world_size


def report(context: Context, device: torch.device) -> None:
    context.gpu_uuid = uuid(device.index) if device.type == "cuda" else None
    context.log.write("info", device=str(device), gpu_uuid=context.gpu_uuid)


class Redirect(TorchFunctionMode):
    """Sends to this rank's device what the script asks for on the first GPU."""

    def __init__(self, own: torch.device) -> None:
        super().__init__()
        self.own = own
        self.enabled = True
        self.used = False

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

    def leave_if_idle(self) -> None:
        """The mode costs microseconds on every torch call, so it stays only for scripts that need it."""
        needed = self.enabled and self.used
        if not needed and torch.overrides._get_current_function_mode() is self:
            self.__exit__(None, None, None)


def install(context: Context, role: Role) -> None:
    if not role.manages or torch.cuda.device_count() == 0:
        return
    set_device = torch.cuda.set_device
    torch.cuda._lazy_call(lambda: set_device(own_index(context)) if role.manages else None)

    @around(torch.nn.DataParallel, "__init__")
    def on_own_gpu(original: Function, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if role.manages:
            args, kwargs = (), {"device_ids": [own_index(context)], "dim": kwargs.get("dim", 0)}
        original(self, module, *args, **kwargs)

    if own_index(context) > 0:
        _redirect_first_gpu(context, role)


def _redirect_first_gpu(context: Context, role: Role) -> None:
    redirect = Redirect(torch.device("cuda", own_index(context)))
    redirect.__enter__()  # type: ignore[no-untyped-call]
    context.on_step_end.append(redirect.leave_if_idle)

    def step_back() -> None:
        redirect.enabled = False
        redirect.leave_if_idle()

    role.on_step_back.append(step_back)

    @around(torch.cuda, "set_device")
    def set_device(original: Function, device: Any) -> None:
        original(redirect.instead_of(device))

    # A checkpoint that rank 0 wrote names rank 0's GPU.
    @around(torch.serialization, "default_restore_location")
    def restore(original: Function, storage: Any, location: str) -> Any:
        return original(storage, str(redirect.instead_of(location)))
