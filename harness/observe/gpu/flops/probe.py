"""Logs a token's FLOPs and their precision, just before the first backward pass that has tokens."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from harness import tensors
from harness.observe.gpu.flops import from_graph, from_weights
from harness.observe.recorder import Recorder
from harness.observe.steps import StepTotals
from harness.patching import probe

# A frozen layer below all trained ones is not in the graph, and nor is one that never runs. They are taken
# to have run, as long as that is no more than this share of the result.
MAX_ASSUMED = 0.2
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class FlopsProbe:
    """Reads shapes only. It runs none of the script's code, and launches nothing."""

    def __init__(self, recorder: Recorder, model: Callable[[], nn.Module | None]) -> None:
        self._recorder, self._model, self.is_done = recorder, model, False

    @probe("GPU FLOPs")
    def before_backward(self, outputs: list[Tensor], totals: StepTotals) -> None:
        model, tokens = self._model(), totals.tokens()
        if model is None or not tokens or not outputs or totals.backwards != 1:
            return
        self.is_done = True
        graph = from_graph.read(outputs)
        gpus = {each for each in graph.devices if each.type == "cuda"}
        ids = next(filter(tensors.holds_tokens, totals.first_inputs), None)
        if len(gpus) == 1 and (fields := count(graph, model, tokens, None if ids is None else ids.shape[-1])):
            self._recorder.log.write("info", gpu_name=torch.cuda.get_device_name(*gpus), **fields)


def count(graph: from_graph.Graph, model: nn.Module, tokens: int, length: int | None) -> dict[str, object]:
    """The fields of the `info` record. There are none where the count or its precision would be a guess."""
    parts = list(model.modules())
    if not any(map(from_weights.is_embedding, parts)) or any(map(from_weights.may_use_fp8, parts)):
        return {}
    if graph.is_opaque:
        flops = from_weights.per_token(model, length)
        # An autocast region leaves the loss and the norms in 32 bits, and all large products in 16.
        dtype = min(graph.dtypes, key=lambda each: each.itemsize, default=torch.float64)
        flops = None if graph.hides_dtypes and dtype == torch.float32 else flops
    else:
        frozen = sum(each.size for each in from_weights.matrices(model) if not each.is_trained)
        assumed = 2 * max(frozen - graph.frozen_weights, 0)
        flops = graph.flops.total() / tokens + assumed
        flops = flops if assumed <= MAX_ASSUMED * flops else None
        dtype = max(graph.flops, key=graph.flops.__getitem__, default=torch.float64)
    if not flops or not (precision := _PRECISIONS.get(dtype)):
        return {}
    is_whole = graph.is_opaque and any(hasattr(each, "device_mesh") for each in model.parameters())
    return {
        "flops_per_token": flops,
        "flops_scope": "model" if is_whole else "rank",
        "precision": "tf32" if precision == "fp32" and _allows_tf32() else precision,
    }


def _allows_tf32() -> bool:
    """Since torch 2.9 there is a newer setting, and reading the older one fails once that has been used."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)
