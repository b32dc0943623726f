"""What fills a GPU, in words, for the screen and for printed reports."""

from dmon import words
from dmon.snapshot import MemorySplit, Snapshot
from tui.text import numbers

# A name and its bytes.
Part = tuple[str, int]


def parts(split: MemorySplit) -> list[Part]:
    """They add up to the GPU's size. Where a log does not tell parts apart, their sum stands for them."""
    tensors = {
        "weights": split.weights_bytes,
        "gradients": split.gradients_bytes,
        "optimizer state": split.optimizer_bytes,
        "activations, rest": split.rest_bytes,
    }
    outside = {"context, NCCL": split.context_bytes, "other processes": split.others_bytes}
    return [
        *(_known(tensors) or [("all tensors", split.allocated_bytes)]),
        ("reserved, unused", split.unused_bytes),
        *(_known(outside) or [("outside torch", split.outside_bytes)]),
        ("free", split.free_bytes),
    ]


def title(split: MemorySplit, rank: int | None = None) -> str:
    whose = "GPU memory" if rank is None else f"rank {rank}'s GPU memory"
    return f"{whose} " + ("at the error" if split.requested_bytes else f"after step {split.step:,}")


def remark(split: MemorySplit) -> str:
    """The GPU's size, and what was asked of it."""
    facts = {
        "asked for {}": split.requested_bytes,
        "activations reached {}": split.activations_bytes,
        "limit {}": split.allowed_bytes,
        "size {}": split.total_bytes,
    }
    return ", ".join(text.format(words.size(count)) for text, count in facts.items() if count)


def shown_rank(run: Snapshot, rank: int | None) -> int | None:
    """A job of one rank needs no number."""
    return rank if (run.world_size or len(run.ranks)) > 1 or rank else None


def report_lines(run: Snapshot) -> list[str]:
    """For the GPU that ran out, or else for the one with the least free memory."""
    if run.diagnosis and (found := run.diagnosis.memory):
        rank, split = found.rank, found.split
    elif known := [(each.rank, each.memory) for each in run.ranks if each.memory]:
        rank, split = min(known, key=lambda each: each[1].free_bytes)
    else:
        return []
    rows = [
        f"  {name:<17} {words.size(count):>9} {numbers.percent(count / split.total_bytes):>4}"
        for name, count in parts(split)
    ]
    return [f"{words.sentence(title(split, shown_rank(run, rank)))} ({remark(split)}):", *rows]


def _known(named: dict[str, int | None]) -> list[Part]:
    return [(name, count) for name, count in named.items() if count is not None]
