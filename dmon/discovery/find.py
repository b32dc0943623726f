"""Groups the files under a path into runs."""

import re
from pathlib import Path

from dmon.discovery.files import Found, RunFile, RunFiles

_RANK_FILE = re.compile(r"rank(\d{1,6})\.(jsonl|out)")


def discover(path: Path) -> Found:
    """The runs at or under a path, which need not exist."""
    files = [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.is_file())
    folders = {file.parent for file in files if _RANK_FILE.fullmatch(file.name) and file.suffix == ".jsonl"}
    groups: dict[Path, list[RunFile]] = {}
    for file in files:
        if file.parent in folders and file != path:
            rank = _RANK_FILE.fullmatch(file.name)
            if rank or file.suffix == ".jsonl":
                role = "output" if file.suffix == ".out" else "log"
                groups.setdefault(file.parent, []).append(RunFile(file, role, int(rank[1]) if rank else None))  # type: ignore[arg-type]
        else:
            groups[file] = [RunFile(file)]
    runs = [
        RunFiles(key, key.resolve().name, tuple(group), max(file.path.stat().st_mtime for file in group))
        for key, group in groups.items()
    ]
    return Found(tuple(sorted(runs, key=lambda run: -run.modified)), len(files))
