"""The names of runs' folders."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

TIME_FORMAT = "%Y%m%d-%H%M%S"


def is_valid(name: str) -> bool:
    return "/" not in name and name not in ("", ".", "..")


def numbered(folder: Path) -> Iterator[Path]:
    """The folder, and then those of further runs of the same name: `train-2`, `train-3` and so on."""
    return (folder.with_name(f"{folder.name}-{number}") if number > 1 else folder for number in count(1))
