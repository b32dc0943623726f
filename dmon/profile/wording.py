"""Says in words where time goes."""

from pathlib import PurePath

from dmon.profile.values import PAUSES, Difference, Recompiled, SourceLine

_ACTIVITIES = {
    "data": "waiting for data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "eval": "evaluating",
    "checkpoint": "saving checkpoints",
    "compile": "compiling",
}


def place(line: SourceLine | Recompiled) -> str:
    """`decode_jpeg (data.py:40)`, or `train.py:12` outside any function."""
    where = f"{PurePath(line.file).name}:{line.line}"
    where = where if line.function == "<module>" else f"{line.function} ({where})"
    return f"code just before {where}" if isinstance(line, SourceLine) and line.is_before else where


def activity(phase: str | None, line: SourceLine | None) -> str:
    """What follows an amount of time: `in validate (train.py:12), evaluating`."""
    named = _ACTIVITIES.get(phase or "", "outside the model and the optimizer")
    return f"in {place(line)}" + f", {named}" * (phase in PAUSES) if line else named


def difference(found: Difference) -> str:
    who = f"In this time, rank {found.rank}" + (f" ({found.host})" if found.host else "")
    text = f"{who} works {found.lag:.0%} of a step longer than the others"
    if not (found.line or found.phase):
        return f"{text}, spread over several phases."
    share = found.line.share if found.line else found.phase[1] if found.phase else 0.0
    return f"{text}: it spends {share:.0%} more {activity(found.phase and found.phase[0], found.line)}."
