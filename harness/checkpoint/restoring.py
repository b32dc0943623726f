"""Loads the newest checkpoint that is intact and finite into the parts, on all ranks."""

from pathlib import Path
from typing import Any

from harness.checkpoint import files, shards
from harness.checkpoint.finite import FiniteCheck
from harness.checkpoint.layout import Layout
from harness.checkpoint.state_dicts import Parts
from harness.checkpoint.votes import votes_of
from harness.context import RankContext
from harness.errors import Refusal, notify

# By the suffix that a checkpoint gets when it is passed over.
FAULTS = {"damaged": "is damaged", "nonfinite": "holds weights that are not finite"}


def restore(context: RankContext, parts: Parts, folder: Path) -> dict[str, Any] | None:
    """The checkpoint's content, or None in a new run. If none is sound, the user decides what to do."""
    votes, rank = votes_of(context), context.config.rank
    names = votes.exchange(None, lambda _: [path.name for path in files.newest_first(folder)])
    finite, passed_over = FiniteCheck(parts) if names else None, {}
    for path in (folder / name for name in names):
        if (content := _read_if_intact(context, path)) is None:
            passed_over[path] = "damaged"
            continue
        _require_fit(path, content, parts, rank.world_size)
        shards.load(path, content, parts, rank.rank)
        # Release 0.1.0 saved whatever there was.
        if finite and not content.get("finite") and votes.exchange(finite.flaw({}), any):
            passed_over[path] = "nonfinite"
            continue
        if rank.rank == 0:
            _announce(context, path, content, passed_over)
        return content
    if passed_over:
        newest, why = next(iter(passed_over.items()))
        raise Refusal(
            f"{newest} {FAULTS[why]}, and no earlier checkpoint is sound. Move them away to start afresh."
        )
    return None


def _read_if_intact(context: RankContext, path: Path) -> dict[str, Any] | None:
    """Rank 0 checks the main file, and then the ranks divide the shards among them."""
    votes, rank = votes_of(context), context.config.rank
    if not votes.exchange(None, lambda _: files.is_intact(path)):
        return None
    if not path.exists():
        raise Refusal(f"rank {rank.rank} cannot see {path}. Give folder= a disk that all nodes share.")
    content = files.read(path)
    own = list(content.get("shards", {}).items())[rank.rank :: rank.world_size]
    are_intact = all(files.has_checksum(files.shards_of(path) / name, value) for name, value in own)
    return content if votes.exchange(are_intact, all) else None


def _require_fit(path: Path, content: dict[str, Any], parts: Parts, ranks: int) -> None:
    if content["parts"].keys() != parts.objects.keys():
        raise Refusal(
            f"{path} holds {', '.join(content['parts'])}, but harness.resume was given "
            f"{', '.join(parts.objects)}. Give it the same, or start a run with another --name."
        )
    if content.get("layout") == Layout.PER_RANK.value and (saved := len(content["ranks"])) != ranks:
        raise Refusal(
            f"{path} was saved by {saved} ranks that each hold other weights, as a pipeline's stages do, and "
            f"nothing says how to divide them among {ranks}. Run on {saved} ranks, or use another --name."
        )


def _announce(
    context: RankContext, path: Path, content: dict[str, Any], passed_over: dict[Path, str]
) -> None:
    context.recorder.progress.step = step = content["step"]
    for bad, why in passed_over.items():
        context.note(f"{bad} {FAULTS[why]}; going back to {path.name}")
        files.set_aside(bad, why)
    notify(f"resuming from step {step} ({path})")
    if (before := len(content["ranks"])) != (now := context.config.rank.world_size):
        batch = "" if context.config.split_batch else "the global batch size, unless the script keeps it; "
        context.note(
            f"the number of ranks went from {before} to {now} at step {step}. Exact: the weights, the "
            f"optimizer and the step. Not exact: {batch}random numbers; the place in the epoch; totals in "
            "`extra`. See docs/checkpoints.md."
        )
