"""Finds where a step's NaN arose on this rank, by running its calls again, and says that in a sentence."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from harness.observe.nan.calls import Call
from harness.observe.nan.names import Models, plain_name, size_of, unwrapped, variable_of
from harness.observe.nan.repeat import Fault, NeedsOtherRanks, Repetition, any_bad, any_nonfinite
from harness.sharded import is_fsdp1, is_sharded

NOT_REPEATED = "The step was not run again, since {}."
UNSEEN = "no call of a module was seen, as in a compiled function or a CUDA graph"


@dataclass(frozen=True)
class Finding:
    """What one rank has found."""

    detail: str
    # It arose on this rank, as opposed to reaching it through a collective.
    is_own: bool = False
    module: str | None = None
    call: Call | None = None
    # Running the call again gave the fault, or else showed that the batch does not.
    is_repeated: bool = False
    clears_batch: bool = False


class Search:
    """`batches` are the loader's, whose labels no module need have seen."""

    def __init__(self, models: Models, batches: list[Any], on_work: Callable[[], None]) -> None:
        self._models, self._batches, self._on_work = models, batches, on_work
        self._used: list[nn.Module] = []

    def find(self, calls: list[Call], loss_is_finite: bool, has_loss: bool) -> Finding:
        """A pipeline's earlier stages have no loss."""
        if not calls:
            return self.not_repeated(UNSEEN, loss_is_finite)
        if any(holds_shards(call.module) for call in calls):
            return self.not_repeated("the model is sharded", loss_is_finite)
        self._used = self._models.of_calls(call.module for call in calls)
        try:
            found = self._in_forward(calls, loss_is_finite)
            found = found or (self._in_backward(calls, has_loss) if loss_is_finite else self._in_loss(calls))
        except NeedsOtherRanks:
            return self.not_repeated("the model's layers call collectives", loss_is_finite)
        except Exception as error:  # It is the script's code that runs, and that may raise anything.
            reason = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".: ")
            return self.not_repeated(f"that raised {reason}", loss_is_finite)
        if found is None and any(any_bad(call.peaks) for call in calls):
            return Finding("The model's output was not finite, but was finite when the batch was run again.")
        if found:
            return found
        detail = "Running the model again did not repeat it: look for a loss term or a hook that uses"
        only = self._only_gradient()
        return Finding(f"{only}{detail} {'that' if only else 'a'} weight directly.", clears_batch=True)

    def find_unfinished(self, calls: list[Call]) -> Finding | None:
        """Neither the loss nor a gradient is known, so only NaN and computed infinities count."""
        self._used = self._models.of_calls(call.module for call in calls)
        with suppress(Exception):  # As in `find`.
            if not any(holds_shards(call.module) for call in calls):
                found = self._in_forward(calls, loss_is_finite=False, blames_masks=False)
                return found or (Finding("The batch is not finite.") if any_bad(self._batches) else None)
        return None

    def not_repeated(self, reason: str, loss_is_finite: bool) -> Finding:
        if loss_is_finite:
            return Finding(self._only_gradient() + NOT_REPEATED.format(reason))
        known = "The batch" if any_bad(self._batches) else "The loss"
        return Finding(f"{known} was not finite. {NOT_REPEATED.format(reason)}", any_bad(self._batches))

    def _only_gradient(self) -> str:
        """A hook or the script may spoil one layer's gradient, which then reaches no other."""
        model = self._models.trained()
        named = () if model is None or holds_shards(model) else model.named_parameters()
        bad = [plain_name(name) for name, each in named if any_nonfinite(each.grad)]
        owners = {name.rpartition(".")[0] for name in bad}
        if (
            model is None
            or len(owners) != 1
            or len(bad) == sum(each.grad is not None for each in model.parameters())
        ):
            return ""
        return f"Only the gradient of {' and '.join(bad)} is not finite. "

    def _in_forward(
        self, calls: list[Call], loss_is_finite: bool, blames_masks: bool = True
    ) -> Finding | None:
        """What may be a mask is at fault only if no operator is."""
        mask = None
        for call in calls:
            (repetition := Repetition(call, self._on_work)).run(with_backward=False)
            for fault in repetition.forward_faults(loss_is_finite):
                if fault.operator or not (mask or fault.visit.may_be_mask):
                    return self._in_output(fault, call)
                mask = mask or (self._in_output(fault, call) if blames_masks else None)
        return mask

    def _in_output(self, fault: Fault, call: Call) -> Finding:
        name, module = self._named(fault, call)
        detail = f"{name} gave the first output that is not finite{self._why(fault, call)}."
        # An input that no loader gave may come from a pipeline's earlier stage.
        is_own = bool(fault.operator) or any_bad(self._batches) or not any_bad((call.args, call.kwargs))
        return Finding(detail[0].upper() + detail[1:], is_own, module, call, is_repeated=True)

    def _why(self, fault: Fault, call: Call) -> str:
        own = fault.visit.module.named_parameters(recurse=False)
        if spoiled := next((name for name, each in own if any_bad(each.detach())), None):
            return f": its {spoiled} was not finite before this step"
        if fault.operator:
            return f"{': its input came' if fault.visit.has_bad_input else ','} from {fault.operator}"
        if any_bad((call.args, call.kwargs)):
            is_loaded = any_bad(self._batches)
            return f": {'the batch itself' if is_loaded else 'the input of the model'} was not finite"
        return ": its input was not finite" if fault.visit.has_bad_input else ""

    def _in_loss(self, calls: list[Call]) -> Finding | None:
        if any(any_bad(call.peaks) for call in calls):
            return None  # An output was not finite in the step itself, and is now.
        why = ": the batch itself is not finite" if any_bad(self._batches) else ""
        return Finding(f"The model's output is finite, and the loss computed from it is not{why}.", True)

    def _in_backward(self, calls: list[Call], has_loss: bool) -> Finding | None:
        for call in reversed(calls):
            if any_nonfinite(call.gradients):
                if not has_loss:
                    return Finding("The gradient that this rank was given is not finite.", False, None, call)
                detail = "The loss is finite, and its gradient stops being so in code outside any module."
                return Finding(detail, True, None, call)
            (repetition := Repetition(call, self._on_work)).run(with_backward=True)
            if fault := repetition.backward_fault:
                if hidden := repetition.hidden_nan(fault.visit):
                    return self._in_output(hidden, call)
                name, module = self._named(fault, call)
                detail = f"The forward pass is finite, and {name} gave the first gradient that is not"
                return Finding(f"{detail}, from {fault.operator}.", True, module, call, is_repeated=True)
        return None

    def _named(self, fault: Fault, call: Call) -> tuple[str, str | None]:
        """The module for a sentence, and its name. Outside the largest model, that begins with a variable."""
        model, kind = self._models.around(call.module), type(unwrapped(fault.visit.module)).__name__
        name, variable = self._models.name_of(fault.visit.module, call.module), variable_of(model)
        if name is None:
            return f"a {kind} outside the model", None
        if self._used and model is self._used[0]:
            of = f" of {variable}" if self._used[1:] else ""
            return f"module {name} ({kind}){of}" if name else f"the model's own forward ({kind})", name
        path = f"{variable}.{name}".rstrip(".")
        return f"the separate module {path} ({kind})", path if size_of(model) else None


def holds_shards(model: nn.Module) -> bool:
    """DeepSpeed leaves each rank the whole model, except in ZeRO-3, which marks the parameters."""
    is_partitioned = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    return is_partitioned or is_fsdp1(model) or is_sharded(unwrapped(model))
