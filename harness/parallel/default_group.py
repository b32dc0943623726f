"""Calls `init_process_group` for a script that uses torch.distributed and does not call it itself.

Uses torch's private `_get_default_group`, which asks `is_initialized` before every use of the default
group, and `_update_default_pg`, which every `init_process_group` reaches.
"""

from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from harness import frames
from harness.context import RankContext
from harness.parallel import guesses
from harness.parallel.gpu import shutdown
from harness.parallel.gpu.backend import BackendChoice
from harness.parallel.gpu.devices import Devices
from harness.parallel.mode import Mode
from harness.patching import Function, around


class GroupState(Enum):
    """UNOPENED leads through OPENING to HARNESS, and any state to SCRIPT. A closed group stays closed."""

    UNOPENED = auto()
    OPENING = auto()
    HARNESS = auto()
    SCRIPT = auto()


class DefaultGroup:
    """Opens the default process group at its first use, and notices when the script opens its own."""

    def __init__(
        self,
        context: RankContext,
        mode: Mode,
        devices: Devices,
        backends: BackendChoice,
        source: guesses.Source,
    ) -> None:
        self._context, self._mode, self._devices, self._backends = context, mode, devices, backends
        self._source, self.state = source, GroupState.UNOPENED
        self._has_nccl = self._has_succeeded = False

    def install(self) -> None:
        around(c10d, "is_initialized", dist)(self._is_initialized)
        around(c10d, "init_process_group", dist)(self._init_process_group)
        around(c10d, "_update_default_pg")(self._update_default_pg)
        # Registered before the script's own exit handlers, and so run after those, which may use the group.
        shutdown.at_exit(self._close)

    def finish(self, succeeded: bool) -> None:
        self._has_succeeded = succeeded

    def is_scripts(self) -> bool:
        return self.state is GroupState.SCRIPT and dist.group.WORLD is not None

    def _is_initialized(self, original: Function) -> bool:
        if self.state is GroupState.UNOPENED and not original():
            caller = next(frames.callers()).f_code
            if caller.co_name == "_get_default_group" or (
                self._mode.is_active
                and frames.is_script(caller.co_filename)
                and not self._source.opens_a_group()
            ):
                self._open()
        return bool(original())

    def _open(self) -> None:
        rank, self.state = self._context.config.rank, GroupState.OPENING
        try:
            self._has_nccl = self._can_use_nccl()
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if self._has_nccl else "gloo",
                store=dist.PrefixStore("default", self._context.store),
                rank=rank.rank,
                world_size=rank.world_size,
            )
        finally:
            self.state = GroupState.UNOPENED if dist.group.WORLD is None else GroupState.HARNESS

    def _close(self) -> None:
        """Or torch would tell the user to destroy a group that the script never made."""
        if self._has_nccl and self._has_succeeded and self.state is GroupState.HARNESS and dist.group.WORLD:
            shutdown.ends_in_time(dist.destroy_process_group)

    def _can_use_nccl(self) -> bool:
        if not torch.cuda.is_available():
            return False
        return self._backends.can_use_nccl("default", [torch.device("cuda", torch.cuda.current_device())])

    def _init_process_group(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if self.state is GroupState.HARNESS and dist.is_initialized():
            dist.destroy_process_group()
        if self.state is not GroupState.OPENING:
            self._devices.before_group_opens()
            self.state = GroupState.SCRIPT
        return original(*args, **kwargs)

    def _update_default_pg(self, original: Function, group: Any) -> None:
        original(group)
        if group is not None and self.state is not GroupState.OPENING:
            self.state = GroupState.SCRIPT
            self._mode.switch_to_observe()
