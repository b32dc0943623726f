"""The remedy for running out of GPU memory, from what a plain log prints."""

import random

import pytest

from dmon.health.failure.memory.growth import in_kept_memory
from tests.dmon.health.failure.printed import judge, raised, steps, summary
from tests.logs import GIB

HINT = (
    "If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
)


def error(asked, allocated, unused=0.1, context=0.6, others=(), own="this", limit="", within="forward"):
    """On a GPU of 80 GiB. `own` is "this", a pid for a container, or None for a torch without NVML."""
    held = allocated + unused + context
    who = "Including non-PyTorch memory, this process" if own == "this" else f"Process {own}"
    listed = [(f"Process {500 + index}", gib) for index, gib in enumerate(others, 1)] + [(who, held)]
    processes = "".join(f"{name} has {gib:.2f} GiB memory in use. " for name, gib in listed if own)
    return raised(
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 0 has a total "
        f"capacity of 80.00 GiB of which {80 - held - sum(others):.2f} GiB is free. {processes}{limit}Of the "
        f"allocated memory {allocated:.2f} GiB is allocated by PyTorch, and {unused:.2f} GiB is reserved by "
        f"PyTorch but unallocated. {HINT}",
        *("<module>", "main", within),
    )


def with_memory(gib_at):
    return "".join(f"step {n}/900 loss 2.0 memory: {gib_at(n):.2f}GiB\n" for n in range(1, 61))


TRAINED = steps(1, 9)
OLD = (
    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; 10.00 GiB "
    "already allocated; 0 bytes free; 15.00 GiB reserved in total by PyTorch) See PYTORCH_CUDA_ALLOC_CONF"
)
CASES = {
    "fragmentation": (TRAINED + error(2, 66, unused=12), "fragmentation", "expandable_segments:True"),
    "before torch 2.1": (TRAINED + raised(OLD, "<module>", "main"), "fragmentation", "max_split_size_mb"),
    "expandable already": (
        f"env: PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n{TRAINED}{error(2, 66, unused=12)}",
        "unknown",
        "cannot tell",
    ),
    "more than is unused": (TRAINED + error(30, 66, unused=12), "unknown", "cannot tell"),
    "little unused": (TRAINED + error(0.5, 78, unused=1.2), "unknown", "a leak from a long batch"),
    "a neighbour": (TRAINED + error(2, 38, others=[40]), "neighbour", "(pid 501) holds 40.0 GiB"),
    "one in a container": (TRAINED + error(2, 18, others=[60], own=77), "neighbour", "(pid 501)"),
    "one that no list shows": (TRAINED + error(2, 38, others=[40], own=None), "neighbour", "most likely"),
    "one that would not make room": (TRAINED + error(50, 60, others=[10]), "unknown", "cannot tell"),
    "itself in a container": (TRAINED + error(2, 75, context=4, own=77), "unknown", "cannot tell"),
    "its own context without NVML": (TRAINED + error(2, 75, context=4, own=None), "unknown", "cannot tell"),
    "another library": (TRAINED + error(2, 18, context=61), "outside_torch", "61.0 GiB"),
    "the ranks' contexts": (TRAINED + error(2, 75, others=[0.5] * 7), "shared_gpu", "set_device"),
    "a rank that the launcher names": (
        TRAINED + error(2, 39, others=[39.7]) + summary(1, -15) + summary(0, 1),
        "shared_gpu",
        "The job's other ranks",
    ),
    "a limit": (TRAINED + error(2, 19, limit="20.00 GiB allowed; "), "limit", "20.0 GiB"),
    "a neighbour beside a limit": (
        TRAINED + error(2, 19, others=[40], limit="20.00 GiB allowed; "),
        "limit",
        "",
    ),
    "room enough": (TRAINED + error(1, 30, unused=15), "unknown", "was free"),
    "one tensor": (TRAINED + error(256, 30), "one_tensor", "256.0 GiB"),
    "the weights": (error(1, 79, within="_apply"), "model", "FSDP"),
    "the optimizer's state": (error(1, 79, within="_init_group"), "model", "FSDP"),
    "the same after micro-batches": (TRAINED + error(1, 79, within="_init_group"), "model", "FSDP"),
    "some unused": (TRAINED + error(1, 74, unused=5), "fragmentation", "may be"),
    "the same before any step": (error(1, 74, unused=5), "unknown", "cannot tell"),
    "the first forward pass": (error(1, 79), "unknown", "a large model from a large batch"),
    "a leak": (with_memory(lambda n: 49 + n / 2) + error(1, 79), "leak", "512 MiB a step"),
    "a peak that levels off": (with_memory(lambda n: 79 - 40 / n) + error(1, 79), "unknown", "cannot tell"),
}


@pytest.mark.parametrize(("text", "reason", "words"), CASES.values(), ids=CASES)
def test_the_remedy(tmp_path, text, reason, words):
    found = judge(tmp_path, train_log=text).diagnosis
    assert (found.cause, found.memory.reason) == ("gpu_oom", reason), found.advice
    assert words in found.advice and found.memory.split.weights_bytes is None


def test_an_error_without_figures_gets_no_split(tmp_path):
    found = judge(
        tmp_path, train_log=TRAINED + raised("RuntimeError: CUDA error: out of memory", "<module>", "main")
    )
    assert found.diagnosis.memory is None and "does not say why" in found.diagnosis.advice


@pytest.mark.parametrize("count", [8, 20, 64])
def test_outputs_that_vary_in_size_are_no_leak(count):
    for seed in range(200):
        noise = random.Random(seed)
        kept = [(step, int((40 + noise.uniform(0, 10)) * GIB)) for step in range(count)]
        assert in_kept_memory(kept, 0) is None, seed


def test_growth_that_has_ended_or_is_the_models_own_is_no_leak():
    assert in_kept_memory([(step, min(step, 10) * GIB) for step in range(60)], 0) is None
    assert in_kept_memory([(step, step * GIB) for step in range(60)], 60 * GIB) is None
