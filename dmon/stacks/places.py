"""Judges one rank from its stacks: whether it moves, and whether it waits for others or for itself."""

import re
from itertools import groupby

from dmon.health import stacks
from dmon.probes.synchronising import MAY_WAIT, READS_BACK
from dmon.profile.values import Wait
from dmon.stacks.values import DISK_WAIT, STOPPED, Motion, Place, Stack

# A GPU that waits in a collective shows as fully busy, since NCCL's kernels spin.
IDLE_PCT, BUSY_PCT = 1.0, 95.0
# The share of looks that must show one stack, for a rank that stays on one line to count as standing still.
STILL = 0.95
LOADER_FILE = "torch/utils/data/"

_STANDARD_LIBRARY = re.compile(r"/python3\.\d+t?/(?!(?:site|dist)-packages/)|^<frozen ")
# A rank in one of these does work of its own. Others, such as `logging`, may be reading a tensor's value.
_HOST_MODULES = re.compile(
    r"/python3\.\d+t?/(?:threading|queue|subprocess|socket|ssl|selectors|shutil|pathlib|multiprocessing|asyncio)\b"
    r"|^<frozen "
)
_BLOCKS_HOST = re.compile(r"barrier|object|_group|rendezvous")
# Calls into native code leave no frame, so only the line's text shows them.
_WAITS_FOR_WORK = re.compile(r"\b(?:work|handle|req|request|fut|future)\w*\.wait\(\)")
_SYNCHRONISES = re.compile(rf"\.(?:{MAY_WAIT}|copy_)\(")
_READS_BACK = re.compile(rf"\.(?:{READS_BACK})\(")
_COLLECTIVES_FILE = "torch/distributed/distributed_c10d.py"
_SLEEPS = re.compile(r"\bsleep\(|\.acquire\(")


def motion_of(looks: list[Stack]) -> Motion:
    if len(looks) < 2:
        return "unknown"
    distinct = set(looks)
    if len(distinct) == 1:
        return "still"
    # A rank that only passes through a function never comes back to a line, and one that works calls torch.
    comes_back = len(list(groupby(looks))) > len(distinct)
    inner: set[stacks.Frame] = set()
    callers = set()
    for stack in distinct:
        at = stack.index(stacks.own_frame(stack))
        inner.update(stack[:at])
        callers.add((stack[at].file, stack[at].function, stack[at + 1 :]))
    calls_torch = any(stacks.is_torch(frame.file) and LOADER_FILE not in frame.file for frame in inner)
    if len(callers) > 1 or calls_torch:
        return "moves"
    # A wait with a timeout, such as the loader's, wakes now and then below one line of the script.
    if len(set(map(stacks.own_frame, distinct))) == 1 and max(map(looks.count, distinct)) > STILL * len(
        looks
    ):
        return "still"
    return "loops" if comes_back else "moves"


def place_of(
    stack: Stack, line: str, state: str | None, gpu_pct: float | None, on_gpu: bool | None, holds_gil: bool
) -> Place:
    """`line` is the text of the innermost frame's line. `on_gpu` is None where nothing shows the device."""
    if state in (STOPPED, DISK_WAIT):
        return "host"
    caller = next((frame for frame in stack if not _STANDARD_LIBRARY.search(frame.file)), None)
    is_idle = gpu_pct is not None and gpu_pct < IDLE_PCT
    if (caller and stacks.is_collective(caller)) or _WAITS_FOR_WORK.search(line):
        # Most of NCCL's collectives return at once, so a rank in one has only found its launch queue full.
        blocks = any(stacks.is_collective(frame) and _BLOCKS_HOST.search(frame.function) for frame in stack)
        return "gpu" if on_gpu and not (blocks or is_idle) else "collective"
    if is_idle:
        return "host"
    if not stack:
        return "gpu" if gpu_pct is not None and gpu_pct >= BUSY_PCT else "unclear"
    if on_gpu is False or _HOST_MODULES.search(stack[0].file) or _SLEEPS.search(line):
        return "host"
    if any(LOADER_FILE in frame.file for frame in stack) and not _SYNCHRONISES.search(line):
        return "host"
    # Any operator waits once CUDA's launch queue is full.
    if _SYNCHRONISES.search(line) or stacks.is_torch(stack[0].file):
        return "gpu"
    if holds_gil or not on_gpu:
        return "host"
    return "gpu" if gpu_pct is not None and gpu_pct >= BUSY_PCT else "unclear"


def wait_of(stack: Stack, line: str, on_gpu: bool | None) -> Wait | None:
    """Only where the stack leaves no doubt. `backward()` may work or wait, as may any GPU operator."""
    called = stack[: stack.index(stacks.own_frame(stack))]
    if any(frame.file.endswith(_COLLECTIVES_FILE) for frame in called) or _WAITS_FOR_WORK.search(line):
        return "ranks" if place_of(stack, line, None, None, on_gpu, False) == "collective" else None
    reads_back = stack[0].function == "synchronize" if called else _READS_BACK.search(line)
    return "gpu" if on_gpu and reads_back else None
