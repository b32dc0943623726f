"""`harness.resume`: the one edit that lets a script go on where it was killed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import context as contexts
from harness.errors import say

if TYPE_CHECKING:
    from harness.keeper import Keeper


class State:
    """Where the loop stands: at its beginning in a new run, and at the last checkpoint after a restart."""

    def __init__(self, extra: dict[str, Any]) -> None:
        # The script's own values, saved and restored for each rank.
        self.extra = extra
        # The epoch and the optimizer steps done, as they were when `resume` returned.
        self.epoch = 0
        self.step = 0
        # What `epochs` and `steps` last gave, or are to give first.
        self._loops: dict[str, int] = {}
        self._keeper: Keeper | None = None

    def epochs(self, total: int) -> Iterator[int]:
        """`range(total)`, from the epoch that was under way."""
        for epoch in range(self.epoch, total):
            self._loops["epoch"] = epoch
            yield epoch

    def steps(self, total: int) -> Iterator[int]:
        """`range(total)`, from the first turn not done. For a loop that is not over a DataLoader."""
        for turn in range(self._loops.get("turn", 0), total):
            self._loops["turn"] = turn
            if self._keeper:
                self._keeper.between_steps()
            yield turn
        self._loops["turn"] = 0


def resume(
    *,
    extra: dict[str, Any] | None = None,
    every: int | None = None,
    keep: int = 3,
    folder: str | os.PathLike[str] | None = None,
    **parts: Any,
) -> State:
    """Restore `parts` from this run's last checkpoint, and save them from now on.

    `parts` are named objects with `state_dict` and `load_state_dict`, such as `model=`, `optimizer=` and
    `scheduler=`. A checkpoint is written every `every` steps (default: every ten minutes) and after SIGUSR1
    or SIGTERM. The last `keep` are kept, in `folder/<run name>` (default: the run's `checkpoints`).
    """
    parts = {name: part for name, part in parts.items() if part is not None}
    for name, part in parts.items():
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise TypeError(
                f"{name}= has no state_dict and load_state_dict. Plain values go in extra={{...}}."
            )
    if keep < 1 or (every is not None and every < 1):
        raise ValueError("every= and keep= must be 1 or more")
    state, context = State({} if extra is None else extra), contexts.current
    if context is None:
        say("this script does not run under `python -m harness`, so nothing is saved or restored")
        return state

    from harness.keeper import Keeper  # Loads torch.

    run_dir = context.run_dir
    home = run_dir / "checkpoints" if folder is None else Path(folder).expanduser().absolute() / run_dir.name
    state._keeper = Keeper(context, state, parts, home, every, keep)
    return state
