"""torch's out-of-memory message, in the wording of each release."""

import textwrap

import pytest

from parsers.failures.oom_message import read_oom_message

GIB = 2**30
ASKED = "CUDA out of memory. Tried to allocate 2.00 GiB"
EARLY = f"{ASKED} (GPU 0; 16.00 GiB total capacity; 10.00 GiB already allocated; 512.00 MiB free; "
SIZE = f"{ASKED}. GPU 3 has a total capacity of 16.00 GiB of which 512.00 MiB is free. "
HELD = (
    "Of the allocated memory 10.00 GiB is allocated by PyTorch, "
    "and 4.00 GiB is reserved by PyTorch but unallocated."
)
OWN = "Including non-PyTorch memory, this process has 14.50 GiB memory in use. "
HINT = " If reserved but unallocated memory is large try setting {}=expandable_segments:True"
RESERVED = "14.00 GiB reserved in total by PyTorch)"
SPLIT_HINT = (
    " If reserved memory is >> allocated memory try setting max_split_size_mb. See PYTORCH_CUDA_ALLOC_CONF"
)
FORMS = {
    "1.0": (f"{EARLY}4.00 GiB cached)", {"can_expand": False, "variable": None}),
    "1.4": (EARLY + RESERVED, {"can_expand": False, "allowed": None}),
    "1.8 with a limit": (f"{EARLY}15.00 GiB allowed; {RESERVED}", {"allowed": 15 * GIB}),
    "1.10": (EARLY + RESERVED + SPLIT_HINT, {"can_expand": False, "variable": "PYTORCH_CUDA_ALLOC_CONF"}),
    "2.1": (SIZE.replace("capacity", "capacty") + OWN + HELD, {"can_expand": True, "own": 14.5 * GIB}),
    "2.3, whose GPU number is a character": (SIZE.replace("3", "\x03") + OWN + HELD, {}),
    "a container": (
        f"{SIZE}Process 7 has 1.00 GiB memory in use. Process 9 has 14.50 GiB memory in use. {HELD}",
        {"own": None, "others": {7: GIB, 9: 14.5 * GIB}},
    ),
    "WSL": (SIZE + OWN.replace("14.50", "17179869184.00") + HELD, {"own": None}),
    "graphs": (
        f"{SIZE}Of the allocated memory 13.00 GiB is allocated by PyTorch, with 3.00 GiB allocated in "
        "private pools (e.g., CUDA Graphs), and 1.00 GiB is reserved by PyTorch but unallocated.",
        {"in_graphs": 3 * GIB},
    ),
    "ROCm": (
        SIZE.replace("CUDA", "HIP") + "15.00 GiB allowed; " + HELD + HINT.format("PYTORCH_HIP_ALLOC_CONF"),
        {"own": None, "others": {}, "allowed": 15 * GIB, "variable": "PYTORCH_HIP_ALLOC_CONF"},
    ),
    "the newer variable": (
        SIZE + HELD + HINT.format("PYTORCH_ALLOC_CONF"),
        {"variable": "PYTORCH_ALLOC_CONF"},
    ),
    "wrapped": (textwrap.fill(SIZE + OWN + HELD, 60), {"own": 14.5 * GIB}),
}


@pytest.mark.parametrize(("text", "expected"), FORMS.values(), ids=FORMS)
def test_each_form_gives_the_same_figures(text, expected):
    expected |= {
        "requested": 2 * GIB,
        "total": 16 * GIB,
        "free": GIB / 2,
        "allocated": 10 * GIB,
        "unused": 4 * GIB,
    }
    message = read_oom_message(f"torch.OutOfMemoryError: {text}")
    assert {name: getattr(message, name) for name in expected} == expected


@pytest.mark.parametrize(
    "text", [SIZE, f"{ASKED}. GPU ", "CUDA error: out of memory", "Tried to allocate more than 1EB memory."]
)
def test_one_that_lacks_a_figure_gives_none(text):
    assert read_oom_message(text) is None
