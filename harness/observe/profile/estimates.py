"""Divides the time that no mark tells apart by its samples: a loss from what surrounds it, and saves."""

from collections import Counter

from harness.observe.profile.lines import Sample

# The time from the model's return to `backward()`. It is the loss's, or any other code's.
AFTER_MODEL = "after_model"


def phase_of(marked: str, sample: Sample) -> str:
    if marked in (AFTER_MODEL, "other") and sample.saves:
        return "checkpoint"
    if marked == AFTER_MODEL:
        return "forward" if sample.gpu_is_busy or sample.in_torch_nn else "other"
    return marked


def moves(host_s: dict[str, float], samples: list[tuple[str, Sample]]) -> dict[tuple[str, str], float]:
    """The seconds of each marked phase that belong to another."""
    found, marked_s = Counter[tuple[str, str]](), Counter[str]()
    for marked, sample in samples:
        found[marked, phase_of(marked, sample)] += round(1000 * sample.seconds)
        marked_s[marked] += round(1000 * sample.seconds)
    return {
        (a, b): host_s.get(a, 0.0) * ms / marked_s[a]
        for (a, b), ms in found.items()
        if b not in (a, "forward")
    }


def moved(seconds: dict[str, float], to_move: dict[tuple[str, str], float]) -> dict[str, float]:
    """Of the host's time, or of the GPU's. What is left after the model is the loss, and so forward."""
    left = dict(seconds)
    for (marked, phase), most in [*to_move.items(), ((AFTER_MODEL, "forward"), float("inf"))]:
        amount = min(most, left.get(marked, 0.0))
        left[marked], left[phase] = left.get(marked, 0.0) - amount, left.get(phase, 0.0) + amount
    return {phase: rounded for phase, amount in left.items() if (rounded := round(amount, 6))}
