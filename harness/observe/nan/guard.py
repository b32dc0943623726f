"""`--stop-on-nan`: looks at the gradients before each update, with one synchronisation.

Averaged gradients are the same on all ranks, so these decide alike with no collective. Only ranks that hold
shards of them reduce their answer. Uses torch's private `_current_graph_task_id`, a
GradScaler's `_found_inf_per_device`, and DeepSpeed's `_take_model_step`.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from harness import frames
from harness.imports import when_imported
from harness.observe.gpu.streams import is_capturing
from harness.observe.loss import LossPart
from harness.observe.nan import finite, report
from harness.observe.nan.calls import CallRecorder
from harness.observe.nan.samples import RECENT, Drawn
from harness.observe.nan.watch import NanWatch
from harness.observe.steps import StepTotals
from harness.patching import Function, around, probe, uncompiled, unless_forked
from harness.rank_config import EXIT_NAN
from harness.sharded import is_dtensor, is_fsdp1
from harness.tensors import first_parameter, parameters_of

# The batches that are kept after a sound step, which the next may train on.
READ_AHEAD = 2

_are_finite_safely = probe("--stop-on-nan")(finite.are_finite)


class Guard:
    """`on_stop` tells the launcher not to start the job again."""

    def __init__(self, watch: NanWatch, on_stop: Callable[[], object]) -> None:
        steps = watch.steps
        self._watch, self._steps, self._on_stop = watch, steps, on_stop
        self._held: deque[Drawn] = deque()
        self._calls = CallRecorder(lambda: (steps.totals, steps.totals.backwards))
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # The ids of the optimizers whose gradients have been looked at since the last backward pass.
        self._checked: set[int] = set()
        self._checked_in: Callable[[], StepTotals | None] = lambda: None
        self._has_backward = self._in_scaler = self._has_updated = self._is_stopping = False
        # The steps in a row that the scaler has skipped, and the losses of the latest of them.
        self._skipped, self._scaled_losses = 0, deque[list[LossPart]](maxlen=report.SCALED_STEPS)
        # An optimizer has stepped inside a CUDA graph's capture, and so may a replay.
        self._is_captured = False

    def install(self) -> None:
        """After the observer, whose plug-ins may average the gradients in their own hook."""
        self._watch.loaders.on_drawn, self._watch.on_unfinished = self._hold_batch, self._explain_unfinished
        self._calls.arm()
        around(Optimizer, "__init__")(self._optimizer_init)
        around(torch.autograd, "backward")(uncompiled(self._backward))
        around(torch.amp.GradScaler, "step")(self._scaled_step)
        when_imported({"deepspeed.runtime.engine": self._watch_deepspeed})
        register_optimizer_step_pre_hook(unless_forked(uncompiled(self._before_step)))

    def _hold_batch(self, batch: Any, *args: Any) -> Drawn | None:
        self._calls.pending.clear()
        if drawn := self._watch.samples.note(batch, *args):
            drawn.batch = batch
            self._held.append(drawn)
            self._release_batches(RECENT)
        return drawn

    def _release_batches(self, keep: int) -> None:
        while len(self._held) > keep:
            self._held.popleft().batch = None

    def _optimizer_init(self, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> None:
        self._has_backward, totals, done = True, self._steps.totals, self._watch.recorder.progress.step
        self._checked.clear()
        original(*args, **kwargs)
        # With no optimizer the script updates the weights by hand, and the pass has been logged as a step.
        if not self._optimizers and self._watch.recorder.progress.step > done and not is_capturing():
            calls = self._calls.peek()
            self._check([each for call in calls for each in call.module.parameters()], totals, done + 1)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self._optimizers.add(optimizer)
        self._has_updated = True
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._check_update(optimizer)

        def checked_closure() -> Any:
            """Lightning and LBFGS run the backward pass inside the step."""
            loss = closure()
            self._check_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": checked_closure}
        return (optimizer, checked_closure, *args[2:]), kwargs

    def _check_update(self, optimizer: Optimizer) -> None:
        if is_capturing():
            if not self._is_captured:
                around(torch.cuda.CUDAGraph, "replay")(uncompiled(self._replay))
            self._is_captured = True
            return
        # DeepSpeed gives its optimizer one group's gradients at a time. A hook may step in a backward pass.
        is_deepspeed = "deepspeed" in sys.modules and any(frames.callers_in("deepspeed.runtime.engine"))
        is_piecemeal = is_deepspeed or not self._has_backward or torch._C._current_graph_task_id() >= 0
        if self._steps.totals.backwards and self._steps.totals is not self._checked_in():
            self._checked.clear()  # A CUDA graph has replayed a backward pass.
        if self._in_scaler or (id(optimizer) in self._checked and not is_piecemeal):
            return
        # All at once, so that none has updated when another's gradients prove bad.
        optimizers = [optimizer] if is_piecemeal else [*self._optimizers]
        self._checked.update(map(id, optimizers))
        self._checked_in = weakref.ref(self._steps.totals)
        first = first_parameter(optimizer)
        # DeepSpeed also steps once on its own at the start, which not every rank need do.
        is_sharded = (is_deepspeed and self._has_backward) or is_dtensor(first) or is_fsdp1(first)
        shared_on = first.device if is_sharded and first is not None else None
        self._check(_parameters(optimizers), self._steps.totals, self._next_step(), shared_on)

    def _check(
        self, parameters: list[Tensor], totals: StepTotals, step: int, shared_on: torch.device | None = None
    ) -> None:
        gradients = [each.grad for each in parameters if each.grad is not None]
        # A collective's error is the script's to see, and a rank that left one out would hang the others.
        are_finite = finite.are_finite if shared_on else _are_finite_safely
        if are_finite(gradients, shared_on) is False:
            self._stop("the gradients are not finite", parameters, totals, step)
        self._forget()

    def _scaled_step(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """The scaler looks at the gradients itself, and skips the update if they are not finite."""
        if not scaler.is_enabled() or is_capturing() or self._in_scaler:
            return original(scaler, optimizer, *args, **kwargs)
        totals = self._steps.totals
        if ends_step := totals.backwards > 0:
            self._scaled_losses.append(totals.losses[totals.undone :])
            self._stop_if_stuck(lambda: _parameters([optimizer]), totals)
        self._in_scaler, self._has_updated = True, False
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._in_scaler = False
        if ends_step:
            # A fused optimizer is called either way, and skips on the GPU.
            is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
            found = scaler._found_inf_per_device(optimizer).values() if is_fused else ()
            is_skipped = not self._has_updated or any(each.item() for each in found)
            self._skipped = self._skipped + 1 if is_skipped else 0
            self._forget()
        return result

    def _watch_deepspeed(self, module: Any) -> None:
        around(module.DeepSpeedEngine, "_take_model_step")(self._deepspeed_step)

    def _deepspeed_step(self, original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        """It skips an update as a scaler does. The observer's step then takes in the next passes too."""
        if getattr(engine, "torch_autocast_z0_gradscaler", None):
            return original(engine, *args, **kwargs)
        totals, skipped = self._steps.totals, engine.skipped_steps
        self._scaled_losses.append(totals.losses[-engine.gradient_accumulation_steps() :])
        self._stop_if_stuck(lambda: [*engine.module.parameters()], totals)
        result = original(engine, *args, **kwargs)
        self._skipped = self._skipped + 1 if engine.skipped_steps > skipped else 0
        self._forget()
        return result

    def _stop_if_stuck(self, parameters: Callable[[], list[Tensor]], totals: StepTotals) -> None:
        """All ranks skip alike, but each knows only its own loss. So they meet after every few skips."""
        steps, number = self._skipped + 1, self._next_step()
        if steps % report.SCALED_STEPS or not hasattr(self._watch.recorder, "path"):
            return
        from harness.observe.nan.stop import ARRIVAL_S

        exchange, topic = self._watch.reporter.exchange, f"skipped{number}-{steps}"
        exchange.post(topic, *(int(not report.is_finite(_sum(parts))) for parts in self._scaled_losses))
        if all(map(any, zip(*exchange.wait(topic, exchange.size, ARRIVAL_S).values(), strict=False))):
            seen = f"the loss has not been finite for {report.SCALED_STEPS} steps"
        elif steps >= report.SCALER_STEPS:
            seen = f"the loss scaler has skipped {steps} updates in a row"
        else:
            return
        self._stop(seen, parameters(), totals, number)

    def _replay(self, original: Function, graph: Any) -> None:
        """Nothing can come between a graph's backward pass and its update, so the job ends after it."""
        totals, step = self._steps.totals, self._next_step()
        original(graph)
        parameters = _parameters(self._optimizers) if self._next_step() > step else []
        if not finite.are_finite(parameters, None):
            obstacle = "it is a CUDA graph, whose update has already spoiled the weights"
            self._stop("the weights are not finite", parameters, totals, step, obstacle)
        self._forget()

    def _next_step(self) -> int:
        return self._watch.recorder.progress.step + 1

    def _forget(self) -> None:
        """Frees a sound step's inputs and batches, but for those that a loader has read ahead."""
        self._calls.take()
        self._release_batches(READ_AHEAD)

    def _stop(
        self,
        seen: str,
        parameters: list[Tensor],
        totals: StepTotals,
        number: int,
        obstacle: str | None = None,
    ) -> NoReturn:
        """A script that catches the exit and steps again is stopped again."""
        if not self._is_stopping:
            self._is_stopping = True
            self._calls.disarm()
            self._watch.recorder.ensure_started()
            self._on_stop()
            if hasattr(self._watch.recorder, "path"):
                self._explain(seen, parameters, totals, number, obstacle)
            else:
                self._watch.say(f"--stop-on-nan: {seen} at step {number:,}.")
        sys.exit(EXIT_NAN)

    def _explain_unfinished(self, record: dict[str, Any], drawn: list[Drawn]) -> dict[str, Any]:
        """The script has ended the job by itself, perhaps on seeing its loss."""
        if self._is_stopping:
            return {"indices": None}
        from harness.observe.nan.stop import explain_unfinished

        self._calls.disarm()
        calls, parameters = [*self._calls.pending], _parameters(self._optimizers)
        return explain_unfinished(self._watch, record, drawn, calls, parameters) if calls else {}

    def _explain(
        self, seen: str, parameters: list[Tensor], totals: StepTotals, number: int, obstacle: str | None
    ) -> None:
        from harness.observe.nan.stop import BadStep, Stop

        # Not those of passes that `zero_grad` has undone, or that the script has dropped with their step.
        calls = [
            call
            for call in self._calls.take()
            if not self._has_backward or (call.reached_in[0] is totals and call.reached_in[1] > totals.undone)
        ]
        parts, drawn = (
            totals.losses[totals.undone :],
            self._watch.samples.of_step(totals, self._watch.loaders.current),
        )
        loss = _sum(parts)
        loss = loss if len(parts) == 1 or not report.is_finite(loss) else None
        step = number, loss, totals.grad_norm, parts, drawn
        Stop(self._watch, BadStep(step, calls, parameters, seen, obstacle)).run()


def _parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]


def _sum(parts: list[LossPart]) -> float | None:
    return sum(float(part.value) for part in parts) if parts else None
