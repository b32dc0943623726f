"""Finds the files of settings that belong to a run."""

import os
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from dmon.discovery.peek import peek
from dmon.discovery.walk import FileEntry, entry_at

HPARAMS, OVERRIDES, HYDRA_CONFIG = "hparams.yaml", "overrides.yaml", "config.yaml"
TRAINING_ARGS, MODEL_CONFIG = "training_args.bin", "config.json"
# Loggers write this far below Hydra's output folder, as in `tensorboard/name/version_0`.
MAX_FOLDERS_UP = 3
# A job may have a folder for each of thousands of ranks.
MAX_KINDS = 8
# A folder's modification time may miss a change, so no listing is kept for longer.
_LISTING_KEPT_S = 10.0
# The process that Lightning starts for each further rank has a log of its own in Hydra's folder.
_OTHER_RANK = re.compile(r"_ddp_process_\d+\.log$")


def settings_files(logs: list[Path]) -> list[FileEntry]:
    """For a run with these logs, the most telling file first."""
    paths = [Path(os.path.abspath(log)) for log in logs]  # noqa: PTH100
    own = set(paths)
    # One log of each kind in a folder is enough. Later logs are those of later attempts.
    kinds = {(log.parent, _pattern(log)): log for log in reversed(paths)}
    found: dict[str, FileEntry] = {}
    for log in list(kinds.values())[:MAX_KINDS]:
        for folder, named in _candidates(log):
            entries = [entry for entry in map(entry_at, named) if entry and entry.name not in found]
            if entries and not _has_other_runs(folder, log, own):
                found |= {entry.name: entry for entry in entries}
    order = (OVERRIDES, HYDRA_CONFIG, HPARAMS, TRAINING_ARGS, MODEL_CONFIG)
    return [found[name] for name in order if name in found]


def _candidates(log: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder that may be the run's own, with the files that would then be the run's."""
    folder = log.parent
    yield folder, [folder / HPARAMS]
    saved = [folder] if entry_at(folder / TRAINING_ARGS) else _checkpoints_in(folder)
    with_arguments = (each for each in saved if entry_at(each / TRAINING_ARGS))
    if newest := max(with_arguments, key=lambda each: (len(each.name), each.name), default=None):
        yield folder, [newest / TRAINING_ARGS, newest / MODEL_CONFIG]
    for above in log.parents[: MAX_FOLDERS_UP + 1]:
        if entry_at(above / ".hydra" / HYDRA_CONFIG):
            yield above, [above / ".hydra" / OVERRIDES, above / ".hydra" / HYDRA_CONFIG]
            return


def _checkpoints_in(folder: Path) -> tuple[Path, ...]:
    """Hundreds of jobs may log into one folder, so they share a listing while it is fresh."""
    try:
        return _listed(folder, folder.stat().st_mtime_ns, time.monotonic() // _LISTING_KEPT_S)
    except OSError:
        return ()


@lru_cache(maxsize=256)
def _listed(folder: Path, modified_ns: int, period: float) -> tuple[Path, ...]:
    return tuple(folder.glob("checkpoint-*"))


def _has_other_runs(folder: Path, log: Path, own: set[Path]) -> bool:
    """Whether a log of the same kind lies as deep in the folder, so that its settings may be either's."""
    depth = len(log.relative_to(folder).parts) - 1
    is_events = "tfevents" in log.name
    folders = {each.parent for each in own}
    for other in folder.glob("*/" * depth + _pattern(log)):
        is_checkpoint = (
            other.parent.name.startswith("checkpoint-") and other.parent.parent == log.parent.parent
        )
        if other in own or is_checkpoint or _OTHER_RANK.search(other.name):
            continue
        if is_events:
            if other.parent not in folders:
                return True
        elif other.name == log.name or ((entry := entry_at(other)) and peek(entry).has_loss):
            return True
    return False


def _pattern(log: Path) -> str:
    if "tfevents" in log.name:
        return "*tfevents*"
    return f"*{log.suffix}" if log.suffix[1:].isalpha() else "*"
