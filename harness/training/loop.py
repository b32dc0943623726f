"""Follows the training loop through its backward passes and optimizer steps.

Leans on `torch._disable_dynamo`, which keeps torch.compile out of the hooks without importing it early.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness.context import Context
from harness.training import waiting
from harness.training.inputs import Inputs
from harness.training.loaders import Feed, Loaders
from harness.training.losses import Losses, Part
from harness.training.models import Models
from harness.training.opening import Opening
from harness.training.parallel import Parallel
from harness.training.patching import Function, around, forked
from harness.training.readings import Waits, keep
from harness.training.steps import Steps, Tally


def _uncompiled(method: Function) -> Function:
    disabled = torch._disable_dynamo(lambda *a, **kw: method(*a, **kw))  # type: ignore[attr-defined]
    is_compiling = torch.compiler.is_dynamo_compiling
    # The detour takes as long as the rest of a hook, so only compiled code makes it.
    return lambda *args, **kwargs: (disabled if is_compiling() else method)(*args, **kwargs)


@dataclass
class Loop:
    context: Context
    models: Models
    loaders: Loaders
    # None on one rank and under --observe.
    parallel: Parallel | None

    def __post_init__(self) -> None:
        self._progress = self.context.progress
        self._has_peers = self.context.placement.world_size > 1
        self._waits, self._losses = Waits(), Losses()
        self._steps = Steps(self.context, self._losses, self._waits)
        self._inputs = Inputs(self._progress, self.loaders.busy)
        self._opening: Opening | None = Opening(self.context, self.models, self.loaders, self._inputs)
        self._in_backward = self._has_seen_backward = False
        self._stepping: Optimizer | None = None

    def install(self) -> None:
        # Tensor.backward ends here too, and pipeline schedules call nothing else.
        around(torch.autograd, "backward")(_uncompiled(self._backward))
        around(Optimizer, "__init__")(self._new_optimizer)
        register_optimizer_step_pre_hook(_uncompiled(self._before_step))
        register_optimizer_step_post_hook(_uncompiled(self._after_step))
        around(torch.amp.GradScaler, "step")(self._scaled_step)
        torch.nn.utils.clip_grad_norm_ = around(torch.nn.utils.clip_grad, "clip_grad_norm_")(self._clip)
        self._losses.install()
        if self._has_peers:
            waiting.install(self._waits, self._progress)
        self.loaders.on_fetch = self._inputs.arm
        self.loaders.on_idle_pass = self._drop_idle_pass
        self._inputs.arm()

    def _averaging(self) -> Parallel | None:
        return self.parallel if self.parallel and self.parallel.role.averages else None

    def _new_optimizer(self, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._register(optimizer)
        if self._opening and not self._steps.tally.backwards:
            self._inputs.take()
            self._inputs.arm()
            self._steps.start_clock()

    def _register(self, optimizer: Optimizer) -> None:
        if not self.models.has_had_optimizer and self._progress.steps_this_attempt:
            # The backward passes so far were a trial, not weights updated by hand.
            self._progress.step -= self._progress.steps_this_attempt
            self._progress.steps_this_attempt = 0
            self._opening = Opening(self.context, self.models, self.loaders, self._inputs)
        self.models.add(optimizer)
        if parallel := self._averaging():
            parallel.replicas.adopt(optimizer)

    def _backward(
        self, original: Function, tensors: Any, grad_tensors: Any = None, *args: Any, **kw: Any
    ) -> None:
        # Reentrant checkpointing runs a backward pass inside another.
        if self._in_backward:
            original(tensors, grad_tensors, *args, **kw)
            return
        given = tensors if isinstance(tensors, (tuple, list)) else [tensors]
        outputs = [output for output in given if isinstance(output, Tensor) and output.requires_grad]
        # With a gradient given, this is a pipeline's earlier stage, which has no loss.
        seeds = grad_tensors if isinstance(grad_tensors, (tuple, list)) else [grad_tensors]
        is_loss = len(given) == len(outputs) == 1 and outputs[0].numel() == 1 and seeds[0] is None
        loss = outputs[0] if is_loss else None
        part, weight = self._note_backward(loss, outputs)
        self._in_backward, self._progress.phase = True, "backward"
        try:
            if parallel := self._averaging():
                if loss is not None and weight != 1:
                    grad_tensors = torch.full_like(loss, weight)
                keeps_graph = any(args[:2]) or kw.get("retain_graph") or kw.get("create_graph")
                with parallel.averaged(outputs, loss, weight, bool(keeps_graph), self._waits):
                    original(tensors, grad_tensors, *args, **kw)
                parallel.check_batches(self._steps.tally, part, fed=bool(self.loaders.current))
            elif self._has_peers and outputs:
                hook = waiting.start_when_gradients_are_ready(outputs[0], self._waits, self._progress)
                try:
                    original(tensors, grad_tensors, *args, **kw)
                finally:
                    self._waits.stop()
                    hook.remove()
            else:
                original(tensors, grad_tensors, *args, **kw)
        finally:
            self._in_backward = False
        self._inputs.arm()
        if not self.models.has_had_optimizer:
            self._end_step(None)

    def _note_backward(self, loss: Tensor | None, outputs: list[Tensor]) -> tuple[Part | None, float]:
        self._inputs.disarm()
        self._has_seen_backward = True
        calls = self._inputs.take()
        fetched = self.loaders.consume(max(1, len(calls)))
        part = None if loss is None else self._losses.capture(loss, self._steps.tally.backwards)
        self._steps.tally.add(part, calls, fetched)
        if self._opening and outputs:
            self._waits.gpu = outputs[0].device if outputs[0].is_cuda else None
            self._opening.at_backward(outputs[0].device, has_loss=loss is not None)
        if self.parallel and self.parallel.role.manages:
            self.parallel.before_backward()
        return part, fetched[-1].weight if fetched else 1.0

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if forked():
            return None
        self._progress.phase = "optimizer"
        # A subclass that calls super().step(), or a wrapper of another optimizer, comes here twice.
        again, self._stepping = self._stepping is not None, optimizer
        if self._opening:
            self._opening.before_step(optimizer)
        if not again and (parallel := self._averaging()):
            # One that was unpickled or copied has never passed through __init__.
            if not self.models.knows(optimizer):
                self.models.add(optimizer)
                parallel.replicas.average_assigned()
            return parallel.before_step(optimizer, args, kwargs)
        return None

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        outermost, self._stepping = self._stepping is not None, None
        if forked():
            return
        if self.parallel:
            self.parallel.after_step(optimizer)
        # DeepSpeed steps once for each parameter group, so only a step with a backward before it counts.
        if self._steps.tally.backwards:
            if self._steps.ends_step(optimizer):
                self._end_step(optimizer)
            else:
                self._steps.end_aside(optimizer)
        elif outermost and not self._has_seen_backward and self._steps.ends_step(optimizer):
            # The script assigns gradients from torch.autograd.grad, so there is no loss to see.
            calls = self._inputs.take()
            self._steps.tally.add(None, calls, self.loaders.consume(max(1, len(calls))))
            self._inputs.arm()
            self._end_step(optimizer)

    def _end_step(self, optimizer: Optimizer | None) -> None:
        # With no optimizer, a backward pass in eval mode is an attack or a saliency map.
        data_s = self.loaders.end_step(trained=optimizer is not None or self._model_is_training())
        if self._opening:
            shared_out = bool(self._averaging())
            if self.parallel and self.parallel.role.manages:
                self.parallel.announce(self._steps.tally, self.loaders.current)
            self._opening.at_first_step(shared_out)
            self._opening = None
        self._progress.phase = "data"
        self._steps.end(optimizer, data_s, self._has_peers)

    def _drop_idle_pass(self, feed: Feed) -> None:
        """Evaluation with gradients enabled is no part of the next step."""
        if feed.used and self._model_is_training():
            return  # One step for the whole epoch.
        self.loaders.current.remove(feed)
        self._inputs.take()
        if feed.used:
            self._steps.tally = Tally()

    def _model_is_training(self) -> bool:
        root = self._inputs.root()
        return root is None or root.training

    def _scaled_step(
        self, original: Function, scaler: Any, optimizer: Optimizer, *args: Any, **kw: Any
    ) -> Any:
        if self._opening and isinstance(optimizer, Optimizer):
            self._opening.before_step(optimizer)
        result = original(scaler, optimizer, *args, **kw)
        # After an overflow the optimizer is not called, but the script's loop has gone round.
        if self._steps.tally.backwards and isinstance(optimizer, Optimizer):
            self._after_step(optimizer)
        return result

    def _clip(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and self._steps.tally.backwards:
            # Under FSDP2 the norm may be this rank's part only, and completing it would be a collective.
            whole = all(placement.is_replicate() for placement in getattr(norm, "placements", ()))
            self._steps.tally.grad_norm = keep(norm) if whole else None
        return norm
