"""Who makes the script data-parallel: the harness, or the script itself.

Leans on `distributed_c10d._get_default_group`, which asks `is_initialized` before every use of the
default group, and on `distributed_c10d._update_default_pg`, which every `init_process_group` reaches.
"""

import linecache
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from harness.context import Context
from harness.errors import say
from harness.training import callers, devices
from harness.training.patching import Function, around

# These open the default group themselves, and only if they find it closed.
FRAMEWORKS = ("accelerate", "composer", "deepspeed", "lightning", "pytorch_lightning", "ignite", "mmengine")


class Role:
    def __init__(self, context: Context) -> None:
        self._context = context
        # The harness sees to data, seeds and files.
        self.manages = context.placement.world_size > 1 and not context.options.observe
        # It also sees to weights and gradients, which a script's DDP or FSDP would take over.
        self.averages = self.manages
        # The default group is open, and the harness opened it.
        self.opened = False
        # Called when the script turns out to be distributed by itself, to undo what was prepared.
        self.on_step_back: list[Callable[[], None]] = []
        self._opening = False
        # A group that was opened and closed stays closed.
        self._may_open = True
        self._said: set[str] = set()

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)

    def install(self) -> None:
        patched = around(c10d, "is_initialized")(self._is_initialized)
        dist.is_initialized = patched
        dist.init_process_group = around(c10d, "init_process_group")(self._init_process_group)
        around(c10d, "_update_default_pg")(self._update_default_pg)
        around(DistributedDataParallel, "__init__")(self._wrap_in_ddp)

    def _is_initialized(self, original: Function) -> bool:
        if original():
            return True
        if self._opening or not self._may_open:
            return False
        asker = next(callers.frames()).f_code
        if asker.co_name == "_get_default_group" or (
            self.manages and callers.is_script(asker.co_filename) and not _script_may_init()
        ):
            self._open()
        return bool(original())

    def _open(self) -> None:
        placement, store = self._context.placement, self._context.store
        self._opening = True
        try:
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if devices.nccl_fits(self._context) else "gloo",
                store=dist.PrefixStore("default", store),
                rank=placement.rank,
                world_size=placement.world_size,
            )
        finally:
            self._opening = False
        self.opened, self._may_open = True, False

    def _init_process_group(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if self._opening:
            return original(*args, **kwargs)
        if self.opened and dist.is_initialized():
            dist.destroy_process_group()
        self.opened = self._may_open = False
        if self._context.placement.launcher is None:
            args, kwargs = _for_lone_process(*args, **kwargs)
        return original(*args, **kwargs)

    def _update_default_pg(self, original: Function, group: Any) -> None:
        original(group)
        if group is not None and not self._opening:
            self._may_open = False
            self._step_back()

    def _step_back(self) -> None:
        if self.manages:
            self.manages = self.averages = False
            for undo in self.on_step_back:
                undo()
            say("the script opens its own process group, so it is only observed.")

    def _wrap_in_ddp(self, original: Function, *args: Any, **kwargs: Any) -> None:
        self.averages = False
        original(*args, **kwargs)


@cache
def _script_may_init() -> bool:
    """`if not is_initialized(): init_process_group()` must find the group closed."""
    if any(name in sys.modules for name in FRAMEWORKS):
        return True
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return any(
        "init_process_group" in line or "init_device_mesh" in line
        for file in files
        if isinstance(file, str) and file.endswith(".py") and callers.is_script(file)
        for line in linecache.getlines(file)
    )


def _for_lone_process(
    backend: Any = None, init_method: str | None = None, *args: Any, **kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """One rank has no variables for `env://` to read, so its group meets in memory."""
    told = "MASTER_PORT" in os.environ and ("RANK" in os.environ or "rank" in kwargs)
    alone = kwargs.get("world_size", 1) in (1, -1) and not args and kwargs.get("store") is None
    if init_method in (None, "env://") and alone and not told:
        return (backend,), kwargs | {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    return (backend, init_method, *args), kwargs
