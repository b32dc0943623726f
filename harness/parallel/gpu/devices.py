"""Gives each rank a GPU of its own.

A script that was written for one GPU sees the GPUs rotated by its local rank. Whichever index it names, each
rank then has another GPU, in every thread and library, at no cost to a call. Any other script may index GPUs
by its rank, so it sees them in their order, and `redirect` maps its GPU 0.

Wraps torch's private `_C._cuda_getDeviceCount` and `_C._cuda_init`, either of which starts the driver.
"""

from typing import Any

import torch

from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.parallel import caller, guesses
from harness.parallel.gpu import visible
from harness.parallel.gpu.redirect import Redirect
from harness.parallel.mode import Mode
from harness.patching import Function, around

STARTS_DRIVER = ("_cuda_getDeviceCount", "_cuda_init")


class Devices:
    """Rotates the GPUs just before the driver reads their list, which the script may set until then."""

    def __init__(self, context: RankContext, mode: Mode, source: guesses.Source) -> None:
        self._rank, self._mode, self._source = context.config.rank, mode, source
        # The GPUs that the launcher gave this process, and the variables that said so.
        self.given: list[str] = []
        self._settings: dict[str, str] = {}
        self._originals: dict[str, Function] = {}
        self._is_rotated = False
        self._redirection: Redirect | None = None

    def install(self) -> None:
        self.given, self._settings = visible.names(), visible.settings()
        if not self.given:
            return
        around(torch.nn.DataParallel, "__init__")(self._data_parallel_init)
        if self._rank.local_world_size == 1:
            return
        if not self._source.is_for_one_gpu():
            self._redirect()
            return
        self._originals = {name: getattr(torch._C, name) for name in STARTS_DRIVER}
        for name in STARTS_DRIVER:
            around(torch._C, name)(self._start_driver)

    def before_group_opens(self) -> None:
        """The script opens a process group, after which it is likely to pick a GPU by its local rank."""
        self._unwrap()
        if self._is_rotated:
            raise Refusal(
                f"the script opens a process group at {caller.line()}, but nothing in its source "
                "showed that, so the harness has reordered the GPUs as for a one-GPU script. Pass "
                "--script-kind distributed."
            )

    def after_first_step(self, used: list[torch.device]) -> None:
        """`used` hold the trained weights."""
        if self._redirection and not self._source.may_name_first_gpu():
            self._redirection.leave_calls_if_unused()
        if used and self._rank.rank == 0 and self._rank.local_world_size > 1:
            spare = set(range(torch.cuda.device_count())) - {gpu.index for gpu in used}
            if held := [f"cuda:{index}" for index in sorted(spare) if torch.cuda.memory_allocated(index)]:
                notify(
                    f"warning: the script trains on {used[0]} and also keeps tensors on {', '.join(held)}, "
                    "where another rank may train. To give it those GPUs alone, run it with --nproc 1."
                )

    def _unwrap(self) -> bool:
        originals, self._originals = self._originals, {}
        for name, function in originals.items():
            setattr(torch._C, name, function)
        return bool(originals)

    def _start_driver(self, original: Function) -> Any:
        if self._unwrap() and self._mode.is_active:
            # The script's imports have run by now, and may show what its source did not.
            if self._source.is_for_one_gpu() and not visible.is_driver_started():
                self._rotate()
            else:
                self._redirect()
        return original()

    def _rotate(self) -> None:
        gpus, count = self.given, None
        if (settings := visible.settings()) != self._settings:
            if (count := visible.count_asked_for()) == 0:
                return
            if len(own := visible.names()) >= self._rank.local_world_size:
                gpus = own
            else:
                visible.restore(self._settings)
                if self._rank.rank == 0 and len(gpus) > 1:
                    told = " ".join(f"{name}={text}" for name, text in settings.items())
                    notify(
                        f"the script sets {told}, which is too few GPUs for {self._rank.local_world_size} "
                        f"ranks, so they take theirs from {','.join(gpus)}. To choose others, set that for "
                        "the harness."
                    )
        first = self._rank.local_rank % len(gpus)
        # The others stay visible unless the script asked for fewer, since it may name "cuda:1".
        visible.show((gpus[first:] + gpus[:first])[:count])
        self._is_rotated = len(gpus) > 1

    def _redirect(self) -> None:
        if self._rank.local_rank > 0:
            self._redirection = Redirect(self._rank.local_rank, self._mode)
            self._redirection.install()

    def _data_parallel_init(
        self, original: Function, wrapper: Any, module: Any, *args: Any, **kwargs: Any
    ) -> None:
        """`nn.DataParallel` would spread each batch over the other ranks' GPUs."""
        if self._mode.is_active and torch.cuda.is_available():
            asked = (args[0] if args else kwargs.get("device_ids")) or [None]
            held = (parameter.device for parameter in module.parameters() if parameter.is_cuda)
            own = next(held, None) or torch.empty(0, device="cpu").cuda(asked[0]).device
            dim = args[2] if args[2:] else kwargs.get("dim", 0)
            args, kwargs = (), {"device_ids": [own.index], "dim": dim}
        original(wrapper, module, *args, **kwargs)
