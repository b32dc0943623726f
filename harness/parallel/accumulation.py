"""Lets the gradients of a step's earlier backward passes stay on their rank, as DDP's `no_sync` does.

That a pass is not the step's last is a guess from the steps before. So while gradients are not averaged,
`Parameter.grad` is a property that averages them before the script can read or change one. Uses
torch's private `TensorBase` and `CompileContext`.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._guards import CompileContext

from harness.patching import uncompiled, unless_forked

# Each of this many optimizer steps must have had more backward passes. A GAN's two optimizers have not.
STEPS_COMPARED = 2
# Both are torch's names for a tensor's gradient.
NAMES = ("grad", "_grad")
_GRADIENT = vars(torch._C.TensorBase)["grad"]


class Accumulation:
    """Counts a step's backward passes, and calls `average` before the script touches a local gradient."""

    def __init__(self, average: Callable[[], None]) -> None:
        self._average, self._passes = average, 0
        self._earlier: deque[int] = deque([0] * STEPS_COMPARED, maxlen=STEPS_COMPARED)
        # Whether the ranks ask each other before each pass. All of them begin to after the same one.
        self.is_negotiated = False
        # Held by the thread that talks to the other ranks, since any thread may read a gradient.
        self.lock = threading.RLock()
        # The ids of the parameters whose gradients are local.
        self._local: set[int] = set()
        # A hook cannot be kept waiting for other ranks. What it touches is averaged after its pass.
        self.in_backward = self.was_touched = False
        self._before_use = unless_forked(self._use)
        self._property = property(uncompiled(self._get), uncompiled(self._set), uncompiled(self._set))

    @property
    def is_local(self) -> bool:
        return bool(self._local)

    def state_dict(self) -> dict[str, Any]:
        """When gradients are averaged decides how they are rounded, so an exact restart needs this."""
        return {"earlier": list(self._earlier), "is_negotiated": self.is_negotiated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier.extend(state["earlier"])
        self.is_negotiated = state["is_negotiated"]

    def after_pass(self) -> None:
        self._passes += 1
        self.is_negotiated |= min(self._earlier) > 1

    def after_step(self) -> None:
        if self._passes:
            self._earlier.append(self._passes)
        self._passes = 0

    def may_stay_local(self, parameters: list[Tensor]) -> bool:
        """Not if the script may hold one of the gradients, or may wait for a rank that waits in `average`."""
        if self._passes + 1 >= min(self._earlier) or dist.group.WORLD is not None:
            return False
        return self.is_local or all(type(p) is nn.Parameter and p.grad is None for p in parameters)

    def watch(self, parameters: list[Tensor]) -> None:
        if not self._local:
            self._local = set(map(id, parameters))
            for name in NAMES:
                setattr(nn.Parameter, name, self._property)

    def stop_watching(self) -> None:
        for name in NAMES if self._local else ():
            delattr(nn.Parameter, name)
        self._local, self.was_touched = set(), False

    def _get(self, parameter: Tensor) -> Any:
        self._before_use(parameter)
        return _GRADIENT.__get__(parameter)

    def _set(self, parameter: Tensor, gradient: Tensor | None = None) -> None:
        self._before_use(parameter)
        _GRADIENT.__set__(parameter, gradient)

    def _use(self, parameter: Tensor) -> None:
        # The compiler looks at each parameter's gradient, and the code that it makes reads it again.
        if id(parameter) not in self._local or CompileContext.try_get():
            return
        if self.in_backward:
            self.was_touched = True
        else:
            with torch.inference_mode(False):
                self._average()
