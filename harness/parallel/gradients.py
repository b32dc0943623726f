"""Averages gradients over the ranks while the backward pass runs.

Every rank sends every bucket, in one order, whichever parameters it used. A few flags are reduced with the
gradients. They stay on the CPU, so that reading them never waits for a GPU.

Uses torch's private `_foreach_copy_` and `_foreach_mul_`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.parallel.private_group import PrivateGroup

# DDP's size: large enough to fill a link, small enough to be sent while the backward pass goes on.
BUCKET_BYTES = 25 * 2**20
# From this many values on, reading a gradient only once saves more than a call of its own costs.
LARGE = 2**14
# The indices of the flags. One for each parameter follows, which counts the ranks that used it.
EXITED, AGAIN, CHANGED, FIRST_USE = 0, 1, 2, 3


@dataclass(frozen=True)
class ReduceOutcome:
    """What a rank learns from the flags of one round."""

    # Some rank's script has ended.
    exited: bool
    # Some rank now trains other parameters than these buckets hold.
    changed: bool


class Bucket:
    """One flat tensor for one all-reduce, and a view into it for each member, by the member's number."""

    def __init__(self, numbers: list[int], members: list[Tensor], parameters: int) -> None:
        sizes = [member.numel() for member in members]
        self.flat = torch.zeros(sum(sizes), dtype=members[0].dtype, device=members[0].device)
        views = [view.view(m.shape) for view, m in zip(self.flat.split(sizes), members, strict=True)]
        self.views = dict(zip(numbers, views, strict=True))
        self.numbers = [number for number in numbers if number < parameters]
        # A bucket that holds the loss or the flags is never complete before the pass is over.
        self.awaited = len(numbers)


class GradientReducer:
    """The buckets and hooks for one set of parameters. The ranks' mean loss is reduced with them."""

    def __init__(self, parameters: list[Tensor], group: PrivateGroup) -> None:
        self.parameters, self._group = parameters, group
        self.layout = layout(parameters)
        count = len(parameters)
        loss = torch.zeros((), dtype=torch.float32, device=parameters[0].device)
        flags = torch.zeros(FIRST_USE + count, dtype=torch.float32, device="cpu")
        members = [*parameters, loss, flags]
        # Gradients tend to be ready in the reverse order of the parameters.
        groups = _fill([*reversed(range(count)), count, count + 1], members)
        self._buckets = [Bucket(numbers, [members[n] for n in numbers], count) for numbers in groups]
        self._bucket_of = {number: i for i, numbers in enumerate(groups) for number in numbers}
        self.mean_loss: Tensor = self._buckets[self._bucket_of[count]].views[count]
        self._flags: Tensor = self._buckets[self._bucket_of[count + 1]].views[count + 1]
        self._hooks = [
            p.register_post_accumulate_grad_hook(partial(self._ready, n)) for n, p in enumerate(parameters)
        ]
        # Larger than all ranks' dense uses together, so the sum tells whether any gradient was sparse.
        self._sparse_use = group.size + 1
        self._overlaps = True
        self._in_backward = False
        self._sent: list[Any] = []
        self._reset()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self) -> None:
        self._reset()
        self._in_backward = True

    def use_existing(self) -> None:
        """For gradients that the script assigned by itself."""
        self._reset()
        self._uses = [int(p.grad is not None) for p in self.parameters]

    def finish(self, loss: Tensor | None) -> ReduceOutcome:
        self._in_backward = False
        with torch.no_grad():
            flags = self._complete(loss)
            if flags[AGAIN] and not flags[EXITED]:
                self._overlaps, self._again, self._sent = False, False, []
                flags = self._complete(loss)
            if not flags[EXITED]:
                self._unpack(flags[FIRST_USE:])
        return ReduceOutcome(exited=bool(flags[EXITED]), changed=bool(flags[CHANGED]))

    def join_empty(self, reason: int) -> ReduceOutcome:
        """Join the next round with zero gradients and one flag set, which tells the other ranks why."""
        self._in_backward = False
        for bucket in self._buckets:
            bucket.flat.zero_()
        self._flags[reason] = 1
        for work in [self._group.all_reduce_async(bucket.flat) for bucket in self._buckets]:
            work.wait()
        flags = self._flags.tolist()
        agreed = flags[reason] == self._group.size
        return ReduceOutcome(exited=bool(flags[EXITED]), changed=not agreed)

    def _reset(self) -> None:
        self._uses = [0] * len(self.parameters)
        self._awaited = [bucket.awaited for bucket in self._buckets]
        self._sent = []
        self._again = False

    def _ready(self, number: int, _parameter: Tensor) -> None:
        if not self._in_backward:
            return
        index = self._bucket_of[number]
        if self._uses[number]:
            # Reentrant checkpointing adds to a shared layer's gradient after its bucket was sent.
            self._again |= index < len(self._sent)
            return
        self._uses[number] = 1
        self._awaited[index] -= 1
        while self._overlaps and self._awaited[len(self._sent)] == 0:
            bucket = self._buckets[len(self._sent)]
            with torch.no_grad():
                self._pack(bucket)
            self._sent.append(self._group.all_reduce_async(bucket.flat))

    def _pack(self, bucket: Bucket) -> None:
        # Divided before the sum, which could overflow in half precision.
        share = 1 / self._group.size
        views, gradients = [], []
        for number in bucket.numbers:
            gradient = self.parameters[number].grad
            if gradient is None:
                bucket.views[number].zero_()
                continue
            if gradient.is_sparse:
                gradient, self._uses[number] = gradient.to_dense(), self._sparse_use
            if gradient.numel() >= LARGE:
                torch.mul(gradient, share, out=bucket.views[number])
            else:
                views.append(bucket.views[number])
                gradients.append(gradient)
        if views:
            torch._foreach_copy_(views, gradients)
            torch._foreach_mul_(views, share)

    def _complete(self, loss: Tensor | None) -> list[float]:
        rest = self._buckets[len(self._sent) :]
        for bucket in rest:
            self._pack(bucket)
        self.mean_loss.fill_(0 if loss is None else loss.reshape(()) / self._group.size)
        self._flags.copy_(torch.tensor([0, self._again, 0, *self._uses], dtype=torch.float32, device="cpu"))
        self._sent += [self._group.all_reduce_async(bucket.flat) for bucket in rest]
        for work in self._sent:
            work.wait()
        return self._flags.tolist()

    def _unpack(self, uses: list[float]) -> None:
        for bucket in self._buckets:
            views, gradients = [], []
            # A gradient that no rank touched stays as it is, which may be None.
            for number in (number for number in bucket.numbers if uses[number]):
                parameter, view = self.parameters[number], bucket.views[number]
                if uses[number] >= self._sparse_use:
                    parameter.grad = view.to_sparse(1)
                    continue
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                views.append(view)
                gradients.append(parameter.grad)
            if views:
                torch._foreach_copy_(gradients, views)


def layout(parameters: list[Tensor]) -> list[tuple[object, ...]]:
    return [(id(p), p.dtype, p.device, p.shape) for p in parameters]


def _fill(numbers: list[int], members: list[Tensor]) -> list[list[int]]:
    """Group tensors of one device and type into buckets, in the order in which those become complete."""
    groups: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for number in numbers:
        member = members[number]
        kind = member.device, member.dtype
        group, size = filling.get(kind, ([], BUCKET_BYTES))
        if size >= BUCKET_BYTES:
            group, size = [], 0
            groups.append(group)
        group.append(number)
        filling[kind] = group, size + member.numel() * member.element_size()
    place = {number: i for i, number in enumerate(numbers)}
    return sorted(groups, key=lambda group: place[group[-1]])
