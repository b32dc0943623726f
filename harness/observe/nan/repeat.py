"""Runs one recorded call again on this rank alone, and notes where its numbers stop being finite.

Uses torch's private `TorchDispatchMode`, `_pytree`, `_get_sequence_nr` and `Node._sequence_nr`.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from harness import frames, rng
from harness.observe.autograd_graph import nodes_behind
from harness.observe.nan.calls import Call, is_plain, tensors_in
from harness.observe.nan.names import unwrapped


class NeedsOtherRanks(Exception):
    """The model has called a collective, in which the other ranks would not take part."""


@dataclass(eq=False)
class Visit:
    """One call of a module. It made the graph's nodes from `begin` to `end`."""

    module: nn.Module
    has_bad_input: bool
    begin: int
    end: int = 1 << 62
    has_bad_output: bool = False
    has_nan: bool = False
    # Where the values of its inputs that are not finite came from.
    sources: "Sources" = field(default_factory=dict)
    # The operator that made those of its output from finite numbers, if that was seen.
    operator: str | None = None

    @property
    def may_be_mask(self) -> bool:
        """Its infinities were filled in, and not computed."""
        return not (self.has_nan or self.operator)


# An ordered set of the operators that made a tensor's bad values, and of the visits that returned them.
Sources = dict[Visit | str, None]


@dataclass(frozen=True)
class Fault:
    """The module at fault, and the operator that made the first such value if that was seen."""

    visit: Visit
    operator: str | None


def is_bad(tensor: Tensor) -> bool:
    """Minus infinity in a tensor that has no gradient is a mask."""
    if not is_plain(tensor):
        return False
    values = tensor.detach()
    return not (values.isfinite().all() if tensor.requires_grad else values.amax() < torch.inf)


def any_bad(value: Any) -> bool:
    return any(map(is_bad, tensors_in(value)))


def any_nonfinite(value: Any) -> bool:
    return any(is_plain(each) and not each.detach().isfinite().all() for each in tensors_in(value))


class Repetition(TorchDispatchMode):
    """The parameters are new leaves, so no hook of DDP's or the script's sees their gradients."""

    def __init__(self, call: Call, on_work: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call, self._on_work, self._module = call, on_work, unwrapped(call.module)
        # In the order in which they returned, and those that have not yet.
        self._visits: list[Visit] = []
        self._open: list[Visit] = []
        # By storage, which a tensor shares with its views.
        self._sources: weakref.WeakKeyDictionary[Any, Sources] = weakref.WeakKeyDictionary()
        # Those of the outputs that the loss depends on.
        self._lasting: Sources = {}
        self._is_forward = False
        self.backward_fault: Fault | None = None

    def run(self, with_backward: bool) -> None:
        holder = _Holder(self._module, partial(self._run, with_backward))
        state: dict[str, Tensor] = {
            name: nn.Parameter(each.detach(), each.requires_grad) for name, each in holder.named_parameters()
        }
        buffers = dict(holder.named_buffers())
        state |= {
            name: each.clone() for name, each in buffers_before(self._call, holder).items() if name in buffers
        }
        with self._as_it_was(), self:
            torch.func.functional_call(holder, state, ())

    def forward_faults(self, loss_is_finite: bool) -> list[Fault]:
        """The bad outputs that nothing makes finite again, as softmax does to masked scores."""
        bad = (visit for visit in self._visits if visit.has_nan or not loss_is_finite)
        return [Fault(visit, visit.operator) for visit in bad if visit in self._lasting]

    def hidden_nan(self, visit: Visit) -> Fault | None:
        """A NaN among a module's inputs spoils its gradient, even if the loss leaves that output out."""
        first = next((each for each in self._visits if each.has_nan and each in visit.sources), None)
        return None if first is None else Fault(first, first.operator)

    def _sources_of(self, value: Any) -> Sources:
        bad = filter(any_nonfinite, tensors_in(value))
        return {source: None for each in bad for source in self._sources.get(each.untyped_storage(), ())}

    def _mark(self, value: Any, sources: Sources) -> None:
        for tensor in filter(any_nonfinite, tensors_in(value)) if sources else ():
            self._sources.setdefault(tensor.untyped_storage(), {}).update(sources)

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(rng.drawing_from(self._call.random))
            # SyncBatchNorm then uses this rank's statistics, and a checkpointed layer shows its own nodes.
            stack.enter_context(patch.object(torch.distributed, "is_initialized", bool))
            stack.enter_context(patch.object(CheckpointFunction, "apply", lambda run, _, *args: run(*args)))
            for owner, attributes in self._call.attributes:
                numbers = {
                    name: each for name, each in attributes.items() if type(each) in (bool, int, float)
                }
                vars(owner).update(numbers)
            if self._call.forward:
                stack.enter_context(patch.object(self._module, "forward", self._call.forward))
            if self._call.gpu_random is not None:
                torch.cuda.set_rng_state(self._call.gpu_random)
            if self._module.training != self._call.is_training:
                self._module.train(self._call.is_training)
            yield

    def _run(self, with_backward: bool) -> None:
        call, needs_grad = self._call, iter(self._call.needs_grad)
        # DDP moves the inputs to its GPU.
        device = next(self._module.parameters()).device if getattr(call.module, "device_ids", None) else None

        def as_given(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device).requires_grad_(next(needs_grad)).clone()

        args, kwargs = tree_map_only(Tensor, as_given, (call.args, call.kwargs))
        with ExitStack() as stack:
            for kind in ("cpu", "cuda") if torch.cuda.is_initialized() else ("cpu",):
                stack.enter_context(torch.autocast(kind, call.autocast.get(kind), kind in call.autocast))
            stack.enter_context(register_module_forward_pre_hook(partial(self._enter, stack, set())))
            self._is_forward = True
            outputs = [*tensors_in(self._module(*args, **kwargs))]
            self._is_forward = False
        used = [each for place, each in enumerate(outputs) if _reaches_loss(each, call, place)]
        self._lasting = self._sources_of(used)
        if with_backward:
            self._backward({place: outputs[place] for place in call.gradients if outputs[place].grad_fn})

    def _backward(self, outputs: dict[int, Tensor]) -> None:
        for node in nodes_behind(outputs.values()):
            if not hasattr(node, "variable"):
                node.register_hook(partial(self._after_node, node.name(), node._sequence_nr()))
        gradients = [self._call.gradients[place].expand_as(output) for place, output in outputs.items()]
        # The observer's own `backward` would take this pass for a part of the step.
        torch.autograd.graph._engine_run_backward(
            (*outputs.values(),),
            (*gradients,),
            False,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )

    def _after_node(self, name: str, number: int, given: Any, _taken: Any) -> None:
        self._on_work()
        if self.backward_fault is None and any_nonfinite(given):
            # Inner calls return first.
            visit = next((each for each in self._visits if each.begin <= number < each.end), self._visits[-1])
            self.backward_fault = Fault(visit, name)

    def _enter(self, stack: ExitStack, hooked: set[int], module: nn.Module, args: Any) -> None:
        if id(module) not in hooked:
            # A global hook would run before the script's own, which may change the output.
            stack.enter_context(module.register_forward_hook(self._leave))
            hooked.add(id(module))
        self._on_work()
        begin = torch._C._autograd._get_sequence_nr()
        self._open.append(Visit(module, any_bad(args), begin, sources=self._sources_of(args)))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._visits.append(visit := self._open.pop())
        visit.end, visit.has_bad_output = torch._C._autograd._get_sequence_nr(), any_bad(output)
        if visit.has_bad_output:
            visit.has_nan = any(each.detach().isnan().any() for each in tensors_in(output) if is_plain(each))
            visit.operator = next((each for each in self._sources_of(output) if isinstance(each, str)), None)
            self._mark(output, {visit: None})

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in function.namespace:
            raise NeedsOtherRanks
        name = function.overloadpacket.__name__
        # Fresh memory holds anything, and a mask is filled with infinity on purpose.
        is_fresh = any(word in name for word in ("empty", "full", "scalar_tensor"))
        if is_fresh or not self._is_forward:
            return function(*args, **(kwargs or {}))
        was_finite = not any_nonfinite((args, kwargs))
        sources = {} if was_finite else self._sources_of((args, kwargs))
        result = function(*args, **(kwargs or {}))
        # Of attention's and a norm's results, only the first is the output.
        if was_finite and "fill" not in name and any_nonfinite([*tensors_in(result)][:1]):
            sources = {name + _script_line(): None}
        self._mark(result, sources)
        return result


def _reaches_loss(output: Tensor, call: Call, place: int) -> bool:
    """Infinities whose gradient is 0 were absorbed outside the model, as masked logits are."""
    if (gradient := call.gradients.get(place)) is None:
        return not call.gradients or not output.requires_grad
    if gradient.shape != output.shape or output.isnan().any():
        return True
    return bool(gradient[output.isinf()].ne(0).any())


class _Holder(nn.Module):
    """Keeps `functional_call`'s parameters through the backward pass, which may call layers again."""

    def __init__(self, module: nn.Module, run: Callable[[], None]) -> None:
        super().__init__()
        self.module, self.forward = module, run


def buffers_before(call: Call, model: nn.Module) -> dict[str, Tensor]:
    """Those that were copied when the call began, by their names in a model."""
    return {
        f"{prefix}.{name}".lstrip("."): call.buffers[id(owner), name]
        for prefix, owner in model.named_modules()
        for name in owner._buffers
        if (id(owner), name) in call.buffers
    }


def _script_line() -> str:
    """The user's own line inside the model, if there is one."""
    for frame in frames.callers():
        if frame.f_code.co_name == "functional_call":
            break
        if frames.is_script(frame.f_code.co_filename):
            return f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return ""
