"""Follows the training loop through its backward passes and optimizer steps, and calls the plug-ins.

Plug-ins are never called from inside a probe, which would hide their errors. Uses torch's private
`cuda._lazy_call`, which runs a function when the script first uses a GPU.
"""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness import frames
from harness.errors import Refusal
from harness.observe import saves, steps, total_steps, trackers
from harness.observe.loader import LoaderProbe
from harness.observe.loss import LossPart, LossProbe
from harness.observe.nan.watch import NanWatch
from harness.observe.passes import Backward, BatchSize, Epoch, ModelCall
from harness.observe.profile.probe import ProfileProbe
from harness.observe.recorder import Recorder
from harness.observe.tokens import TokenProbe
from harness.observe.topology import TopologyProbe
from harness.observe.waits import WaitProbe
from harness.patching import Function, around, on_probe_failure, probe, uncompiled, unless_forked
from harness.tensors import first_parameter


class TrainingLoop:
    """Connects the probes to torch. Until the script has an optimizer, each backward pass is a step."""

    def __init__(self, recorder: Recorder, ranks_per_batch: int | None, find_total: bool) -> None:
        self._recorder, self._progress, self._find_total = recorder, recorder.progress, find_total
        self._topology, self.waits = TopologyProbe(recorder, ranks_per_batch), WaitProbe(self._progress)
        self._losses, self._tokens = LossProbe(), TokenProbe(self._progress, self._topology.before_forward)
        self.loaders = LoaderProbe(self._progress, self._tokens.note_batch, self._drop_epoch)
        self.plugins = self.loaders.plugins
        self._steps = steps.StepWriter(recorder, self._losses, self.waits)
        self.nan = NanWatch(recorder, self.loaders, self._steps)
        self._profile = ProfileProbe(recorder)
        self.has_optimizer = self._has_backward = self._has_read_step = False
        self._in_backward = self._in_step = False
        self._updates, self._skipped_at = 0, -2
        self._gpu: Any = None

    @probe("step")
    def install(self) -> None:
        on_probe_failure.append(self._check_plugins)
        # Tensor.backward ends here too, and pipeline schedules call nothing else.
        around(torch.autograd, "backward")(uncompiled(self._backward))
        around(Optimizer, "__init__")(self._optimizer_init)
        register_optimizer_step_pre_hook(unless_forked(uncompiled(self._before_step)))
        register_optimizer_step_post_hook(unless_forked(uncompiled(self._after_step)))
        around(torch.amp.GradScaler, "step")(self._scaled_step)
        for owner in (Optimizer, torch.nn.Module):
            around(owner, "zero_grad")(uncompiled(self._zero_grad))
        for each in (self.loaders, self.waits, self._losses, self._steps, self.nan.samples):
            each.install()
        saves.install(self._recorder)
        trackers.install(self._recorder, self._find_total)
        self._tokens.arm()
        torch.cuda._lazy_call(unless_forked(self._observe_gpu))

    @probe("GPU clock")
    def _observe_gpu(self) -> None:
        from harness.observe.gpu.observer import GpuObserver

        self._gpu = GpuObserver(self._recorder, self._steps, self.loaders, self._tokens, self._profile)

    def model(self) -> torch.nn.Module | None:
        """The outermost module with trained parameters that was last seen in a forward pass."""
        return self._tokens.model()

    def is_between_steps(self) -> bool:
        """No backward pass has run since an optimizer last stepped."""
        return not self._steps.totals.backwards

    def _check_plugins(self, failed_probe: str) -> None:
        if failed_probe == "step" and self.plugins:
            raise Refusal("the step probe failed, and averaging gradients and harness.resume depend on it.")

    def _optimizer_init(self, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        for plugin in self.plugins:
            plugin.after_optimizer_init(optimizer)
        self._note_optimizer()

    @probe("step")
    def _note_optimizer(self) -> None:
        if not self.has_optimizer:
            # Any backward passes so far were a trial, not weights updated by hand.
            self._progress.step -= self._progress.steps_this_attempt
            self._progress.steps_this_attempt, self.has_optimizer = 0, True
        self._steps.primary = None  # The new one may replace it.
        if not (self._progress.steps_this_attempt or self._steps.totals.backwards):
            self._tokens.calls.clear()
            self._steps.start_clock()

    def _backward(
        self, original: Function, tensors: Any, grad_tensors: Any = None, *args: Any, **kw: Any
    ) -> None:
        def run(gradient: Any = grad_tensors) -> None:
            original(tensors, gradient, *args, **kw)

        # Reentrant checkpointing runs a backward pass inside another.
        backward = None if self._in_backward else self._note_backward(tensors, grad_tensors)
        if backward is None:
            return run()
        keeps_graph = bool(any(args[:2]) or kw.get("retain_graph") or kw.get("create_graph"))
        self._in_backward, _, hook = True, self._progress.enter("backward"), None
        try:
            if not (self.plugins and any(p.run_backward(backward, run, keeps_graph) for p in self.plugins)):
                if backward.outputs and self._recorder.rank.world_size > 1:
                    hook = self.waits.start_after_gradients(backward.outputs[0])
                run()
        finally:
            self._in_backward = False
            if hook:
                self.waits.stop()
                hook.remove()
            self._progress.clock.mark()
            self._progress.phase = "optimizer" if self._in_step else "other"
        self._tokens.arm()
        return None if self.has_optimizer else self._count_step(None, True)

    @probe("step")
    def _note_backward(self, tensors: Any, grad_tensors: Any) -> Backward:
        given = tensors if isinstance(tensors, (tuple, list)) else [tensors]
        outputs = [output for output in given if isinstance(output, Tensor) and output.requires_grad]
        # With a gradient given, this is a pipeline's earlier stage, which has no loss.
        gradients = grad_tensors if isinstance(grad_tensors, (tuple, list)) else [grad_tensors]
        is_loss = len(given) == len(outputs) == 1 and outputs[0].numel() == 1 and gradients[0] is None
        loss, totals = outputs[0] if is_loss else None, self._steps.totals
        self._tokens.disarm()
        self._has_backward, self._progress.thread = True, threading.get_ident()
        part = None if loss is None else self._losses.capture(loss, totals.backwards)
        self.nan.note_loss(loss, part)
        batches = self._add_pass(part, calls := self._tokens.take(outputs) or [])
        if batches and not calls and self._progress.phase == "other":
            self._progress.phase = "forward"  # A compiled function calls no module that can be seen.
        if totals.backwards == 1 and not self._progress.steps_this_attempt:
            self._recorder.ensure_started()
            if outputs:  # A pipeline's stage may give edges of the graph instead.
                self._recorder.log.write("info", device=str(outputs[0].device))
            self._topology.before_backward(has_loss=is_loss)
        if self._gpu:
            self._gpu.before_backward(outputs, calls)
        weight = batches[-1].weight if batches else 1.0
        return Backward(outputs, loss, None if part is None else part.value, totals.first_inputs, weight)

    def _add_pass(self, loss: LossPart | None, calls: list[ModelCall]) -> list[BatchSize]:
        batches = self.loaders.take_batches(calls)
        for batch in batches:
            if calls and batch.samples != calls[0].samples and any(trained := {c.samples for c in calls}):
                batch.is_evaluated = batch.samples in self._tokens.seen_rows and batch.samples not in trained
        self._steps.totals.add(loss, calls, batches)
        return batches

    def _zero_grad(self, original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if self._steps.totals.backwards and (model := self.model()) is not None:
            self._steps.totals.is_cleared |= id(first_parameter(owner)) in map(id, model.parameters())
        return original(owner, *args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._gpu:
            self._gpu.before_step(optimizer)
        # A subclass that calls super().step(), or a wrapper of another optimizer, comes here twice.
        is_nested, self._in_step, _ = self._in_step, True, self._progress.enter("optimizer")
        self._note_first_step(optimizer)
        changed = None
        for plugin in () if is_nested else self.plugins:
            changed = plugin.before_step(optimizer, args, kwargs) or changed
        return changed

    def _note_first_step(self, optimizer: Optimizer) -> None:
        # One that was unpickled or copied has never passed through __init__.
        self.has_optimizer, progress = True, self._progress
        if not (progress.steps_this_attempt or (self._gpu and self._gpu.graphs.is_capturing)):
            self._recorder.ensure_started()
            # A script that resumes by itself goes on from its optimizer's count.
            if not (progress.step_is_known or self._has_read_step):
                progress.step = steps.steps_taken(optimizer) or progress.step
            self._has_read_step = True

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        is_outermost, self._in_step, self._updates = self._in_step, False, self._updates + 1
        for plugin in self.plugins:
            plugin.after_step(optimizer)
        self._count_step(optimizer, is_outermost)
        self._progress.enter("other")

    @probe("step")
    def _completes_step(self, optimizer: Optimizer, is_outermost: bool) -> bool:
        # DeepSpeed steps once for each parameter group, so only a step with a backward before it counts.
        if self._steps.totals.backwards:
            if self._steps.ends_step(optimizer):
                return True
            self._steps.write_other_loss(optimizer)
        elif is_outermost and not self._has_backward and self._steps.ends_step(optimizer):
            # The script assigns gradients from torch.autograd.grad, so there is no loss to see.
            calls = self._tokens.take([]) or []
            # DeepSpeed and DCP step once before any batch or forward pass, to create the optimizer's state.
            caller = next(f for f in frames.callers() if "/torch/optim/" not in f.f_code.co_filename)
            if calls or self.loaders.current or frames.is_script(caller.f_code.co_filename):
                self._add_pass(None, calls)
                return True
        return False

    def _count_step(self, optimizer: Optimizer | None, is_outermost: bool) -> None:
        if self._gpu and self._gpu.graphs.defer(partial(self._count_step, optimizer, is_outermost)):
            return
        is_step = optimizer is None or self._completes_step(optimizer, is_outermost)
        if is_step and (totals := self._write_step(optimizer)):
            for plugin in self.plugins:
                plugin.after_step_record(totals.samples(), totals.batches)

    @probe("step")
    def _write_step(self, optimizer: Optimizer | None) -> steps.StepTotals:
        # With no optimizer, a backward pass in eval mode is an attack or a saliency map.
        waited = self.loaders.end_step(trained=optimizer is not None or self._tokens.model_is_training())
        if not self._progress.steps_this_attempt:
            is_data_parallel = any(plugin.is_data_parallel() for plugin in self.plugins)
            self._topology.log(self._tokens.model(), optimizer, self.loaders.current, is_data_parallel)
            if self._find_total:
                total_steps.log(self._recorder, lambda state: any(p.resumes(state) for p in self.plugins))
        self._tokens.calls.clear()
        totals = self._steps.write(optimizer, waited)
        self._profile.end_step()
        return totals

    @probe("step")
    def _drop_epoch(self, epoch: Epoch) -> None:
        """Evaluation with gradients enabled is no part of the next step."""
        if epoch.has_backward and self._tokens.model_is_training():
            return  # One step for the whole epoch.
        self.loaders.current.remove(epoch)
        if not self._has_backward:  # Then no graph tells which calls are trained on.
            self._tokens.calls.clear()
        if epoch.has_backward:
            self._steps.totals = steps.StepTotals()

    def _scaled_step(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kw: Any) -> Any:
        if isinstance(optimizer, Optimizer):
            self._note_first_step(optimizer)
        updates, result = self._updates, original(scaler, optimizer, *args, **kw)
        # After an overflow the optimizer is not called, but the script's loop has gone round.
        if self._steps.totals.backwards and isinstance(optimizer, Optimizer):
            is_skipped = self._steps.totals.is_skipped = updates == self._updates
            self._after_step(optimizer)
            self._skipped_at = self._progress.step if is_skipped else self._skipped_at
        if (since := self._progress.step - self._skipped_at) in (0, 1):
            self._recorder.log.write(
                "metrics", step=self._progress.step, metrics={"update_skipped": 1 - since}
            )
        return result
