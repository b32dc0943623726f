"""A token's FLOPs are those that torch's own counter finds, or else unknown."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from harness.observe.gpu.flops import from_graph, from_weights
from harness.observe.gpu.flops.probe import count
from tests.harness.token_models import GPT_FLOPS, LENGTH, ROWS, WIDTH, WORDS, Gpt, ids


def true_flops(loss):
    """With attention as plain products, which the counter knows on a CPU."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        loss().backward()
    return counter.get_total_flops() / (ROWS * LENGTH)


def counted(model, loss):
    return count(from_graph.read([loss]), model, ROWS * LENGTH, LENGTH)


def assert_both_ways(model, loss, is_plain_stack, rel=0.01):
    true = true_flops(loss)
    assert counted(model, loss())["flops_per_token"] == pytest.approx(true, rel=rel)
    assert from_weights.per_token(model, LENGTH) == (
        pytest.approx(true, rel=0.06) if is_plain_stack else None
    )


def frozen_but_biases():
    model = Gpt()
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("bias"))
    return model


def embedded(*layers):
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers)


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True)
    return embedded(nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, WORDS))


MODELS = {
    "tied head": (Gpt, True),
    "torch's layers": (encoder, True),
    "no attention": (lambda: embedded(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)), True),
    "bare product as head": (lambda: Gpt(has_head=False), False),
    "experts": (lambda: Gpt(experts=4), False),
    "recommender": (
        lambda: embedded(nn.Flatten(), nn.Linear(LENGTH * WIDTH, WIDTH), nn.Linear(WIDTH, 1)),
        False,
    ),
    "convolution": (lambda: embedded(nn.Conv1d(LENGTH, 8, 3, padding=1), nn.Linear(WIDTH, WORDS)), False),
    "one layer twice": (lambda: embedded(*[nn.Linear(WIDTH, WIDTH)] * 2, nn.Linear(WIDTH, WORDS)), False),
}


@pytest.mark.parametrize(("build", "is_plain_stack"), MODELS.values(), ids=MODELS)
def test_the_graph_gives_the_true_count_and_the_weights_give_it_or_none(build, is_plain_stack):
    model = build()
    assert_both_ways(model, lambda: model(ids()).sum(), is_plain_stack)


def test_the_documented_formula_is_the_true_count():
    assert true_flops(lambda: Gpt()(ids())) == GPT_FLOPS


def test_a_frozen_weight_costs_two_thirds():
    model = frozen_but_biases()
    assert_both_ways(model, lambda: model(ids()), True)


SIZES = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"intermediate_size": 128, "num_key_value_heads": 2}
HUGGING_FACE = [
    ("gpt2", "CausalLM", {}, True),
    ("llama", "CausalLM", LLAMA, True),
    ("gemma", "CausalLM", LLAMA | {"head_dim": 32}, True),
    ("gpt_neox", "CausalLM", {"intermediate_size": 128}, True),
    ("bert", "MaskedLM", {"intermediate_size": 128}, True),
    ("mixtral", "CausalLM", LLAMA | {"experts_implementation": "eager"}, False),
    ("albert", "MaskedLM", {"intermediate_size": 128}, False),
    ("t5", "Seq2SeqLM", {"d_ff": 128, "d_kv": 16, "decoder_start_token_id": 0}, False),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "task", "more", "is_plain_stack"), HUGGING_FACE)
def test_hugging_faces_models(kind, task, more, is_plain_stack):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES, **more)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    assert_both_ways(model, lambda: model(input_ids=ids(), labels=ids()).loss, is_plain_stack)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_adds_nothing_and_is_not_set_off(reentrant):
    model, calls = Gpt(), []
    blocks = model.blocks.forward
    model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    model.blocks.forward = lambda x: torch.utils.checkpoint.checkpoint(blocks, x, use_reentrant=reentrant)
    assert (counted(model, model(ids()))["flops_per_token"], len(calls)) == (GPT_FLOPS, 1)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_autocast_gives_the_precision(compiled):
    model = torch.compile(Gpt(), backend="aot_eager") if compiled else Gpt()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids())
    is_hidden = compiled and not hasattr(torch._C._autograd.SavedTensor, "data")
    known = {"flops_per_token": GPT_FLOPS, "flops_scope": "rank", "precision": "bf16"}
    assert counted(model, loss) == ({} if is_hidden else known)


@pytest.mark.slow
def test_a_compiled_model_whose_saved_tensors_are_packed_is_not_called_fp32():
    model = torch.compile(Gpt(), backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.save_on_cpu():
        loss = model(ids())
    assert counted(model, loss) == {}


def test_the_weights_type_and_tf32_give_the_precision():
    def precision(model):
        return counted(model, model(ids())).get("precision")

    assert [precision(each) for each in (Gpt(), Gpt().half(), Gpt().double())] == ["fp32", "fp16", None]
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert precision(Gpt()) == "tf32"
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_a_model_that_embeds_nothing_or_is_mostly_below_the_graph_has_no_count():
    pixels = nn.Linear(LENGTH, 10)
    assert counted(pixels, pixels(ids().float()).sum()) == {}
    probed = Gpt().requires_grad_(False)
    probed.blocks[-1].down.requires_grad_(True)
    assert counted(probed, probed(ids())) == {}
