"""Gives a rank its random numbers after the number of ranks has changed."""

from typing import Any

import torch

from harness import rng
from harness.context import RankContext


def for_new_ranks(context: RankContext, saved: list[rng.States], fresh: rng.States) -> rng.States:
    """Generators that were equal on all ranks stay so, and the others differ between ranks again.

    `fresh` is what the script has made of them at this start. Ranks that it seeded alike stay alike, as those
    of one tensor-parallel group must. Where the harness seeds the ranks, it derives theirs from rank 0's.
    """
    states = dict(saved[0])
    if context.is_parallel() or context.config.rank.world_size == 1:
        return states
    for name, state in saved[0].items():
        was_common = len(saved) > 1 and len({rng.digest(each.get(name)) for each in saved}) == 1
        if name in fresh and not was_common:
            states[name] = _seeded(name, rng.digest((rng.digest(state), rng.digest(fresh[name]))))
    return states


def _seeded(name: str, seed: int) -> Any:
    # torch.manual_seed would seed the GPUs as well.
    if name in ("torch", "cuda"):
        return torch.Generator("cuda" if name == "cuda" else "cpu").manual_seed(seed).get_state()
    with rng.drawing_from({}):
        rng.GENERATORS[name].seed(seed)
        return rng.GENERATORS[name].get()
