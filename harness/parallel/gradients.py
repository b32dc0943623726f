"""Averages gradients over the ranks while the backward pass runs.

Every rank sends every bucket, in one order, whichever parameters it used. A few flags are reduced with the
gradients. They stay on the CPU, so that reading them never waits for a GPU.
"""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from harness.parallel import buckets
from harness.parallel.private_group import PrivateGroup

# The indices of the flags. One for each parameter follows, which counts the ranks that used it.
EXITED, AGAIN, CHANGED, STEPPING, LOCAL, READING, POSITION, FIRST_USE = range(8)
# Positions are sent modulo this prime, so that the sum of 4,096 ranks' is exact in float32.
POSITIONS = 4093


@dataclass(frozen=True)
class ReduceOutcome:
    """What a rank learns from the flags of one round."""

    # The number of ranks whose scripts have ended.
    exited: int = 0
    # Some rank now trains other parameters than these buckets hold.
    changed: bool = False
    # Some rank has drawn more batches, or taken more steps, than this one.
    out_of_step: bool = False
    # The number of ranks that wait to take their optimizer step.
    stepping: int = 0
    # The number that would keep this pass's gradients local, and whether one needs the average of such now.
    local: int = 0
    reading: bool = False


class GradientReducer:
    """The buckets and hooks for one set of parameters. The ranks' mean loss is reduced with them."""

    def __init__(self, parameters: list[Tensor], group: PrivateGroup, loss_type: torch.dtype) -> None:
        self.parameters, self._group, self.position = parameters, group, 0
        self.layout = layout(parameters)
        count = len(parameters)
        self.mean_loss = torch.zeros((), dtype=loss_type, device=parameters[0].device)
        flags = torch.zeros(FIRST_USE + count, dtype=torch.float32, device="cpu")
        members = [*parameters, self.mean_loss, flags]
        self._loss_number, self._flags_number = count, count + 1
        # Gradients tend to be ready in the reverse order of the parameters.
        groups = buckets.fill([*reversed(range(count)), count, count + 1], members)
        self._buckets = [
            buckets.Bucket({number: members[number] for number in numbers}, count, 1 / group.size)
            for numbers in groups
        ]
        self._bucket_of = {number: bucket for bucket in self._buckets for number in bucket.numbers}
        self._large = {number for number, each in enumerate(parameters) if each.numel() >= buckets.LARGE}
        self._hooks = []
        for number, parameter in enumerate(parameters):
            # Unmarked, this hook would make `torch.save` of a plain tensor warn.
            self._hooks.append(parameter.register_hook(unserializable_hook(partial(self._arriving, number))))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._ready, number)))
        # Autograd has a thread for each device, so the hooks of a model on both CPU and GPU run at once.
        self._lock = threading.Lock()
        # Larger than all ranks' dense uses together, so the sum tells whether any gradient was sparse.
        self._sparse_use = group.size + 1
        self._accumulates_once = True
        self._in_backward = self._overlaps = self.flags_come_first = False
        # Whether a backward pass has made gradients that are not averaged yet, all of which are new tensors.
        self.has_local = False
        self._sent: list[Any] = []
        self._uses: list[int] = []
        # The members that each bucket still waits for. The loss and the flags come after the pass.
        self._awaited: dict[buckets.Bucket, int] = {}
        # Gradients that are in a bucket, and were taken off their parameters because more has arrived.
        self._set_aside: dict[int, Tensor | None] = {}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def prepare_for_replays(self) -> None:
        """A CUDA graph replays the buckets' all-reduces without the flags, so those go ahead from now on."""
        self.flags_come_first = True
        for bucket in self._buckets:
            bucket.keeps_addresses = True

    def announce_round(self, reason: int | None = None) -> ReduceOutcome:
        """Before each round or replay: whether all ranks take part, if that cannot wait for the buckets."""
        if not self.flags_come_first:
            return ReduceOutcome()
        own = [*(flag == reason for flag in range(POSITION)), self.position % POSITIONS]
        return self._outcome(self._group.all_gather(own).sum(dim=0).tolist(), reason)

    def begin(self) -> None:
        self._reset([0] * len(self.parameters))
        self._in_backward, self._overlaps = True, self._group.may_overlap_backward()

    def begin_local(self, loss: Tensor | None) -> Any:
        """For a pass of which only the loss is averaged. Gives the all-reduce to wait for."""
        self.has_local, self.mean_loss = True, torch.zeros_like(self.mean_loss)
        if loss is not None:
            self.mean_loss.copy_(loss.reshape(()) / self._group.size)
        return self._group.all_reduce_async(self.mean_loss)

    def use_existing(self) -> None:
        """For gradients that the script has assigned, or that earlier passes have left local."""
        self._reset([int(p.grad is not None) for p in self.parameters])

    def finish(self, loss: Tensor | None) -> ReduceOutcome:
        self._in_backward = False
        # What arrived late is added to the average, and a second round averages the sum.
        late = {number: self.parameters[number].grad for number in self._set_aside}
        for number, gradient in self._set_aside.items():
            self.parameters[number].grad = gradient
        self._set_aside = {}
        with torch.no_grad():
            flags = self._complete(loss, again=bool(late))
            if flags[AGAIN] and not flags[EXITED]:
                for number, gradient in late.items():
                    if (average := self.parameters[number].grad) is None:
                        self.parameters[number].grad = gradient
                    elif gradient is not None:
                        average.add_(gradient)
                self._accumulates_once = False
                self._reset(self._uses)
                flags = self._complete(loss, again=False)
        return self._outcome(flags, None)

    def join_empty(self, reason: int) -> ReduceOutcome:
        """Join the next round with zero gradients and one flag set, which tells the other ranks why."""
        self._in_backward = False
        if self.flags_come_first:
            return self.announce_round(reason)
        *others, last = self._buckets
        for bucket in others:
            self._group.all_reduce_async(bucket.zeros()).wait()
        told = last.place(self._flags_number, flat := last.zeros())
        told[reason] = 1
        self._group.all_reduce_async(flat).wait()
        return self._outcome(told.tolist(), reason)

    def _outcome(self, flags: list[float], own_reason: int | None) -> ReduceOutcome:
        if own_reason in (EXITED, CHANGED):
            return ReduceOutcome(int(flags[EXITED]), changed=flags[own_reason] != self._group.size)
        is_elsewhere = flags[POSITION] != self.position % POSITIONS * self._group.size
        counts = int(flags[STEPPING]), int(flags[LOCAL]), bool(flags[READING])
        return ReduceOutcome(int(flags[EXITED]), bool(flags[CHANGED]), is_elsewhere, *counts)

    def _reset(self, uses: list[int]) -> None:
        self._uses, self._sent, self._set_aside = uses, [], {}
        self._awaited = {bucket: len(bucket.numbers) for bucket in self._buckets}
        for bucket in self._buckets:
            bucket.begin(owns_gradients=self.has_local)

    def _arriving(self, number: int, _gradient: Tensor) -> None:
        """Reentrant checkpointing adds to a shared layer's gradient again, maybe while it is being sent."""
        if self._in_backward and number in self._bucket_of[number].added and number not in self._set_aside:
            self._set_aside[number] = self.parameters[number].grad
            self.parameters[number].grad = None

    def _ready(self, number: int, _parameter: Tensor) -> None:
        if not self._in_backward or self._uses[number]:
            return
        self._uses[number] = 1
        if not self._accumulates_once:
            return
        bucket = self._bucket_of[number]
        if self._awaited[bucket] > 1 and number not in self._large:
            self._awaited[bucket] -= 1  # A bucket's hooks all run on one thread.
            return
        with self._lock:
            self._awaited[bucket] -= 1
            if number in self._large:
                with torch.no_grad():
                    bucket.add([number])
            while self._overlaps and self._awaited[following := self._buckets[len(self._sent)]] == 0:
                # Only the thread of a bucket's device is on the stream that has written its gradients.
                if following.device != bucket.device:
                    break
                with torch.no_grad():
                    self._send(following)

    def _send(self, bucket: buckets.Bucket) -> None:
        self._sent.append(work := self._group.all_reduce_async(bucket.complete()))
        # Freed at once, or all such buckets together would be a second copy of the gradients.
        if bucket.device.type == "cuda" and bucket.is_copy:
            work.wait()
            bucket.hand_over(used=set(bucket.numbers), sparse=set())

    def _complete(self, loss: Tensor | None, again: bool) -> list[float]:
        mean, told = (self._bucket_of[n].place(n) for n in (self._loss_number, self._flags_number))
        mean.fill_(0 if loss is None else loss.reshape(()) / self._group.size)
        pairs = zip(self._uses, (parameter.grad for parameter in self.parameters), strict=True)
        local, self.has_local = self.has_local, False
        uses = [n if g is None else self._sparse_use if g.is_sparse else n | local for n, g in pairs]
        own = [0, again, 0, 0, 0, 0, self.position % POSITIONS, *uses]
        told.copy_(torch.tensor(own, dtype=torch.float32, device="cpu"))
        for bucket in self._buckets[len(self._sent) :]:
            self._send(bucket)
        # A finished all-reduce still holds its bucket.
        sent, self._sent = self._sent, []
        for work in sent:
            work.wait()
        flags: list[float] = told.tolist()
        self.mean_loss = mean.clone()
        used = {number for number, count in enumerate(flags[FIRST_USE:]) if count}
        sparse = {number for number in used if flags[FIRST_USE + number] >= self._sparse_use}
        for bucket in self._buckets:
            bucket.hand_over(used, sparse)
        return flags


def layout(parameters: list[Tensor]) -> list[tuple[object, ...]]:
    return [(id(p), p.dtype, p.device, p.shape, p.stride()) for p in parameters]
