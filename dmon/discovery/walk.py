"""Lists the files under a folder that could be logs, by their names alone and within limits."""

import math
import os
import re
import time
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

# Three files for each rank of a 16,384-rank job still fit in one folder.
MAX_ENTRIES_PER_FOLDER = 50_000
# A large folder that has not changed is listed again at this many of its entries a second.
LISTED_PER_S = 20
MAX_ENTRIES = 200_000
MAX_FOLDERS = 10_000
# Hydra, Lightning and torchrun nest their logs five or six folders deep.
MAX_DEPTH = 10

_LOG_NAME = re.compile(
    r"""
    (?:\.(?:log|out|err|stdout|stderr|output|error|txt|jsonl|ndjson|csv|tsv|[oe]\d+)(?:[.-][\d-][\d_-]*)?
      |^(?:log|out|err|std(?:out|err)|workerlog|slurm)[\w-]*\.[\w-]*\d
      |^[^.]+
      |(?:state|error|history|metrics|log|logs)\.json
    )(?:\.gz)?$
    |tfevents
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NEVER_LOGS = {"__pycache__", "node_modules", "site-packages", "conda-meta", "latest-run"}


class FileEntry(NamedTuple):
    """A regular file, as it was when its folder was listed."""

    path: Path
    name: str
    size: int
    modified: float
    inode: int


@dataclass
class Listing:
    """The files that could be logs, by folder, and warnings about what could not be listed."""

    folders: dict[Path, list[FileEntry]] = field(default_factory=dict)
    files_seen: int = 0
    notices: list[str] = field(default_factory=list)


def entry_at(path: Path) -> FileEntry | None:
    """The regular file at a path, if there is one."""
    try:
        return _entry(path, path.stat()) if path.is_file() else None
    except (OSError, ValueError):
        return None


def _entry(path: Path, status: os.stat_result) -> FileEntry:
    return FileEntry(path, path.name, status.st_size, status.st_mtime, status.st_ino)


def walk(root: Path, limit_s: float = math.inf) -> Listing:
    """Shallow folders first, so that a limit cuts off data sets rather than logs."""
    listing = Listing()
    waiting = deque([(root, 0)])
    visited: set[tuple[int, int]] = set()
    entries, deadline = 0, time.monotonic() + limit_s
    while waiting:
        if time.monotonic() > deadline and visited:
            listing.notices.append("This folder is too large to search whole. Name a run's own folder.")
            break
        if entries >= MAX_ENTRIES or len(visited) >= MAX_FOLDERS:
            listing.notices.append(
                f"{root} holds more than {MAX_ENTRIES:,} files or {MAX_FOLDERS:,} folders, and the deeper"
                " ones were not searched. Name the run's own folder."
            )
            break
        folder, depth = waiting.popleft()
        try:
            status = folder.stat()
            if (status.st_dev, status.st_ino) not in visited:
                visited.add((status.st_dev, status.st_ino))
                count, inner = _list_folder(folder, listing)
                entries += count
                waiting.extend((each, depth + 1) for each in inner if depth < MAX_DEPTH)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            listing.notices.append(f"{folder} cannot be listed: {error.strerror}.")
    return listing


@lru_cache(maxsize=1 << 16)
def _path_in(folder: Path, name: str) -> Path:
    """A live monitor lists the same files again and again, and making a Path costs more than a stat."""
    return folder / name


def _list_folder(folder: Path, listing: Listing) -> tuple[int, list[Path]]:
    files: list[FileEntry] = []
    inner: list[tuple[bool, str]] = []
    count = 0
    with os.scandir(folder) as items:
        for count, item in enumerate(items, 1):
            if count > MAX_ENTRIES_PER_FOLDER:
                listing.notices.append(
                    f"{folder} holds more than {MAX_ENTRIES_PER_FOLDER:,} files, and the rest were not"
                    " looked at. Name the log itself."
                )
                break
            name = item.name
            if name == "pyvenv.cfg" and listing.folders:
                return count, []
            try:
                if name.startswith(".") or name in _NEVER_LOGS:
                    continue
                if item.is_dir():
                    inner.append((item.is_symlink(), name))
                elif item.is_file():
                    listing.files_seen += 1
                    if _LOG_NAME.search(name):
                        files.append(_entry(_path_in(folder, name), item.stat()))
            except OSError:
                # Gone since it was listed, or a link that leads nowhere.
                continue
    listing.folders[folder] = files
    # Real folders before links, so that a run is found under its own name and not as `latest`.
    return count, [folder / name for _, name in sorted(inner)]
