"""`harness.resume`: the one edit that lets a script go on where it was killed."""

import os
from pathlib import Path
from typing import Any

from harness.checkpoint.state import Policy, State
from harness.errors import notify
from harness.rank import main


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
            raise TypeError(f"{name}= lacks state_dict or load_state_dict. Plain values go in extra={{...}}.")
    if keep < 1 or (every is not None and every < 1):
        raise ValueError("every= and keep= must be 1 or more")
    state = State({} if extra is None else extra)
    if main.current is None:
        notify("this script does not run under `python -m harness`, so nothing is saved or restored")
        return state

    from harness.checkpoint.checkpointer import Checkpointer  # Loads torch.
    from harness.checkpoint.votes import votes_of
    from harness.rank import unfinished

    def home(run: Path) -> Path:
        return run / "checkpoints" if folder is None else Path(folder).expanduser().absolute() / run.name

    context = main.current.context
    if context.config.observe:
        main.current.finish = votes_of(context).leave
    run_dir = Path(context.config.run_dir)
    Checkpointer(context, state, parts, Policy(home(run_dir), every, keep)).install()
    if context.config.rank.rank == 0 and not state.step and (notice := unfinished.notice(run_dir, home)):
        context.note(notice)
    return state
