"""Reads the figures in the out-of-memory message of torch's allocator, on CUDA and ROCm."""

import re
from dataclasses import dataclass

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_SIZE = r"(\d{1,12}(?:\.\d{1,2})? (?:bytes|[KMG]iB))"
_REQUEST = re.compile(rf"(?:CUDA|HIP) out of memory\. Tried to allocate {_SIZE}")
# The message is over by then, even with dozens of processes on the GPU.
MAX_CHARACTERS = 4000


@dataclass(frozen=True)
class OomMessage:
    """Bytes, to the two decimals that torch prints."""

    requested: int
    total: int
    free: int
    allocated: int
    unused: int
    # Of the unused memory, what CUDA graphs hold and nothing else may use.
    in_graphs: int
    # The limit of `set_per_process_memory_fraction`.
    allowed: int | None
    # As NVML counts: this process, where its pid is the host's, and each of the others by pid.
    own: int | None
    others: dict[int, int]
    # The variable that holds the allocator's settings, and whether this torch has expandable segments.
    variable: str | None
    can_expand: bool


def read_oom_message(text: str) -> OomMessage | None:
    """The first one in the text. None if there is none, or if it is cut off before its last figure."""
    # A terminal or a logger may have wrapped it, and Rich draws a box around it.
    text = " ".join(text.replace("│", " ").split())
    if not (request := _REQUEST.search(text)):
        return None
    text = _REQUEST.split(text[request.end() :][:MAX_CHARACTERS])[0]

    def size(*patterns: str) -> int | None:
        matches = (re.search(pattern.replace("#", _SIZE), text) for pattern in patterns)
        return next((_bytes(found[1]) for found in matches if found), None)

    # Each has the wording of torch 2.1 and later, and then the earlier one. 2.1 and 2.2 misspell "capacity".
    total = size("total capaci?ty of #", "# total capacity")
    free = size("of which # is free", "# free")
    allocated = size("# is allocated by PyTorch", "# already allocated")
    # Until 1.3, "cached" is what is reserved and not allocated.
    unused = size("# is reserved by PyTorch but unallocated", r"# cached\)")
    if allocated is not None and (reserved := size("# reserved in total")) is not None:
        unused = max(reserved - allocated, 0)
    if not total or free is None or allocated is None or unused is None:
        return None
    # torch adds the unused blocks of graphs to what it calls allocated.
    in_graphs = min(size("with # allocated in private pools") or 0, allocated)
    others = re.findall(rf"Process (\d{{1,10}}) has {_SIZE} memory in use", text)
    own = size("this process has # memory in use")
    variable = re.search(r"PYTORCH_(?:CUDA_|HIP_)?ALLOC_CONF", text)
    return OomMessage(
        requested=_bytes(request[1]),
        total=total,
        free=free,
        allocated=allocated - in_graphs,
        unused=unused + in_graphs,
        in_graphs=in_graphs,
        allowed=size("# allowed;"),
        # For a figure that it lacks, as under WSL, NVML gives the largest number.
        own=own if own and own <= total else None,
        others={int(pid): _bytes(held) for pid, held in others if _bytes(held) <= total},
        variable=variable[0] if variable else None,
        can_expand="already allocated" not in text,
    )


def _bytes(size: str) -> int:
    number, unit = size.split()
    return round(float(number) * _UNITS[unit])
