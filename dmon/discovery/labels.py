"""Finds the name that a script gave its run, before the run is read, so that `--run` can pick by it."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from dmon.discovery.files import JOINED_MARK, RunFiles
from dmon.discovery.peek import END_BYTES, read_ends
from dmon.discovery.walk import FileEntry
from dmon.follow import is_gzip, open_regular
from parsers.harness_log.label import has_step, last_label

# A script names its run as it starts. This holds the heartbeats of a start that takes hours.
MAX_START_BYTES = 4 << 20


def label_among(ranks: list[FileEntry]) -> str | None:
    """Scripts log on the first rank, or on the last under pipeline parallelism."""
    for entry in ranks[:1] + ranks[1:][-1:]:
        with suppress(OSError):  # The model's reader reports why it cannot be read.
            if label := _label_in(entry):
                return label
    return None


def named_by_label(runs: list[RunFiles]) -> list[RunFiles]:
    """Each run under its label. Where several have that name, the folder's follows it."""
    labels = [run.label and run.label + JOINED_MARK * bool(run.jobs) for run in runs]
    uses = Counter(label or run.name for run, label in zip(runs, labels, strict=True))
    return [
        replace(run, name=label if uses[label] == 1 else f"{label} ({run.name})") if label else run
        for run, label in zip(runs, labels, strict=True)
    ]


@lru_cache(maxsize=1 << 14)
def _label_in(entry: FileEntry) -> str | None:
    """Reads up to the first step and a little further, so the answer stays the same as the file grows."""
    if is_gzip(entry.path):
        return last_label(read_ends(entry)[0])
    with os.fdopen(open_regular(entry.path), "rb") as file:
        pieces = [file.read(END_BYTES)]
        while pieces[-1] and not has_step(pieces[-1]) and file.tell() < MAX_START_BYTES:
            pieces.append(file.read(END_BYTES))
        return last_label(b"".join([*pieces, file.read(END_BYTES)]))
