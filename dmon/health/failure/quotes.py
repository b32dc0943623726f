"""Puts what an error did into words, with a quote of it."""

import re

from dmon.health.failure.causes import HAPPENED
from dmon.health.stacks import code_location
from parsers.failures.finding import Finding

_BEFORE_MESSAGE = re.compile(
    r"^.{0,200}(?:with exception|what\(\)|ProcessGroup abort): +|^(?:\w+\.)+(?=[A-Z]\w+(?:: |$))"
)
# NCCL's first line is its own source file and version. The reason comes later, if at all.
_NCCL_REASON = re.compile(r"NCCL error(?s:.*?)\nLast error:\n(.+)")
# The error's own text adds nothing to these causes.
_NOT_QUOTED = ("gpu_oom", "host_oom", "loss_scale_collapse")
# The message quotes this much of an error's line, and half as much of the error that it led to.
QUOTED_CHARACTERS = 140


def what_happened(error: Finding, with_place: bool) -> str:
    """The rest of a sentence that begins with the rank."""
    place = f" {location}" if with_place and (location := code_location(error.text)) else ""
    if "in_loader" in error.facts and error.cause == "dataloader":
        return f"raised {quoted(error)}{place}, in a worker of its data loader"
    if error.cause == "exception":
        led_to = error.chained if error.facts.get("led_to") else None
        then = f", and then {quoted(led_to, QUOTED_CHARACTERS // 2)}" if led_to else ""
        return f"raised {quoted(error)}{place}{then}"
    if error.cause == "segfault" and place:
        return HAPPENED[error.cause] + place
    return with_detail(error.cause, quoted(error))


def with_detail(cause: str, detail: str) -> str:
    return HAPPENED[cause] + ("" if cause in _NOT_QUOTED else f" ({detail})")


def quoted(error: Finding, characters: int = QUOTED_CHARACTERS) -> str:
    text = re.sub(_BEFORE_MESSAGE, "", error.summary)
    if reason := _NCCL_REASON.search(error.text):
        text = f"an NCCL error: {reason[1].removeprefix('Error: ')}"
    text = re.sub(r"^Message: +", "", text)
    return text[:characters].rstrip(". ") + "…" * (len(text) > characters)
