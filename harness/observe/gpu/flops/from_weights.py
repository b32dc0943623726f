"""Counts a token's FLOPs from a model's layers, for a graph that hides its products, as a compiled one does.

That holds only where each matrix is applied once to each token, so a model that may differ gets no count.
Sizes come from a layer's attributes where it has them, since a sharded or quantized weight has another shape.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

# In the names and class names of layers that only some tokens pass, or that other inputs pass.
_IRREGULAR = re.compile(
    r"(?i)expert|moe(?![a-z]*mb)|router|cross_?att|encoder_attn|encdec|multihead_attn|adaptive|embeddingbag"
    r"|rnn|lstm|\bgru|mamba|vision|visual|audio|albert"
)
_QUERY = re.compile(r"(?:^|\.)(?:q|wq|w_q|c_q|to_q|q_proj|q_b_proj|q_lin|query|W_query)(?:\.base_layer)?$")
_FUSED_QUERY = re.compile(r"(?i)(?:qkv\w*|c_attn|query_key_value|in_proj)(?:\.base_layer)?$")
_ATTENTION = re.compile(r"(?i)attention|attn")
_FP8 = re.compile(r"(?i)float8|fp8|transformer_engine")


class Matrix(NamedTuple):
    """A weight that tokens are multiplied by."""

    name: str
    inputs: int
    outputs: int
    is_trained: bool

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


def per_token(model: nn.Module, length: int | None) -> float | None:
    """6 for each trained weight, 4 for each frozen one, and 12 × `length` for each column of the queries."""
    found = list(matrices(model))
    tables = [table for part in model.modules() if (table := _table_size(part))]
    if not (found and tables and length) or _is_irregular(model):
        return None
    (words, width), queries = tables[0], _query_columns(found)
    predicts_words = found[-1].outputs >= words or any(each.outputs == words for each in found)
    # With no such layer, the script may multiply by the embedding's own weight, which cannot be seen.
    has_head = predicts_words or found[-1].outputs < width
    # With no attention, the layers of a model that gives one result for each row may see each row once.
    attends = any(_ATTENTION.search(type(part).__name__) for part in model.modules())
    is_per_token = any(each.inputs == width for each in found) and (
        queries or (predicts_words and not attends)
    )
    weights = sum((6 if each.is_trained else 4) * each.size for each in found)
    attention = 12 * queries * length
    # Rows that long are often many texts, of which a fused kernel attends to each alone.
    return weights + attention if has_head and is_per_token and attention <= weights else None


def matrices(model: nn.Module) -> Iterator[Matrix]:
    """An embedding is looked up and is none. A head that shares its weight is one."""
    for name, part in model.named_modules():
        own = dict(part.named_parameters(recurse=False))
        is_trained = getattr(next(iter(own.values()), vars(part).get("weight")), "requires_grad", True)
        if sizes := _sizes(part, "in_features", "out_features") or _sizes(part, "nx", "nf"):
            yield Matrix(name, *sizes, is_trained)
        elif isinstance(part, nn.MultiheadAttention):
            yield Matrix(
                f"{name}.in_proj", part.embed_dim, part.embed_dim + part.kdim + part.vdim, is_trained
            )
        elif not is_embedding(part):
            for key, weight in own.items():
                if len(shape := getattr(weight, "ds_shape", weight.shape)) == 2 and "pos" not in key:
                    yield Matrix(name, shape[1], shape[0], weight.requires_grad)


def is_embedding(part: nn.Module) -> bool:
    return isinstance(part, nn.Embedding) or type(part).__name__.endswith("Embedding")


def may_use_fp8(part: nn.Module) -> bool:
    return bool(_FP8.search(f"{type(part).__module__}.{type(part).__name__}"))


def _sizes(part: nn.Module, first: str, second: str) -> tuple[int, int] | None:
    """Of a layer with no layers inside. An adapter repeats the sizes of the layer that it wraps."""
    sizes = vars(part).get(first), vars(part).get(second)
    is_leaf = all(name == "parametrizations" for name, _ in part.named_children())
    return (
        (sizes[0], sizes[1]) if is_leaf and isinstance(sizes[0], int) and isinstance(sizes[1], int) else None
    )


def _table_size(part: nn.Module) -> tuple[int, int] | None:
    return _sizes(part, "num_embeddings", "embedding_dim")


def _query_columns(found: list[Matrix]) -> int:
    """Heads times their size, summed over the layers."""
    fused = sum(each.inputs for each in found if _FUSED_QUERY.search(each.name))
    return fused + sum(each.outputs for each in found if _QUERY.search(each.name))


def _is_irregular(model: nn.Module) -> bool:
    parts = list(model.named_modules(remove_duplicate=False))
    linears = [part for _, part in parts if isinstance(part, nn.Linear)]
    return (
        len(linears) != len(set(linears))
        or any(_IRREGULAR.search(f"{name} {type(part).__name__}") for name, part in parts)
        # The rows' length is then unknown.
        or any(isinstance(part, nn.MultiheadAttention) and not part.batch_first for _, part in parts)
        # Convolutions, and stacked experts.
        or any(hasattr(part, "kernel_size") for _, part in parts)
        or any(weight.ndim > 2 and weight.shape[0] > 1 for weight in model.parameters())
    )
