"""The files of one run, while discovery is still adding to them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dmon.discovery.files import FileRole, RunFile, RunFiles
from dmon.discovery.walk import FileEntry


class GroupedFile(NamedTuple):
    entry: FileEntry
    role: FileRole = "log"
    rank: int | None = None
    attempt: int = 0
    is_stderr: bool = False
    order: tuple[int, ...] = ()


@dataclass(eq=False)
class FileGroup:
    folder: Path
    # Empty where the run is the folder's.
    stem: str
    members: list[GroupedFile] = field(default_factory=list)
    job_ids: tuple[str, ...] = ()
    # Printed output, as opposed to the harness's records, a table or TensorBoard's events.
    is_text: bool = True
    is_harness: bool = False

    @property
    def modified(self) -> float:
        """When the job last wrote. `dmon record` may write for longer, and counts only alone."""
        logs = [member.entry for member in self.members if member.role != "evidence"]
        own = [entry for entry in logs if not entry.name.startswith("gpus-")]
        return max(entry.modified for entry in own or logs)

    def add_evidence(self, entries: list[FileEntry]) -> None:
        self.members += [GroupedFile(entry, "evidence") for entry in entries]

    def as_run(self, root: Path) -> RunFiles:
        members = sorted(self.members, key=_reading_order)
        logs = [
            each for each in members if each.role == "log" and not each.entry.name.startswith("gpus-")
        ] or members
        owns_folder = not self.stem and (
            not self.is_text or len({each.entry.path.parent for each in logs} - {self.folder}) > 0
        )
        # Standard output of the lowest rank, which is nearly always there from the start.
        first = min(
            logs, key=lambda each: (each.attempt, each.is_stderr, each.rank or 0, [-n for n in each.order])
        )
        path = self.folder if owns_folder else first.entry.path
        if owns_folder or (not self.stem and first.rank is not None):
            name = _shown(self.folder, root)
        elif len({member.rank for member in logs}) > 1 and self.stem:
            name = _shown(self.folder / self.stem, root)
        else:
            name = _shown(path, root)
        files = tuple(RunFile(each.entry.path, each.role, each.rank, each.attempt) for each in members)
        return RunFiles(path, name, files, self.modified, self.job_ids[-1] if self.job_ids else None)


def _reading_order(member: GroupedFile) -> tuple[object, ...]:
    rank = -1 if member.rank is None else member.rank
    roles = ("log", "output", "evidence")
    return (
        roles.index(member.role),
        member.attempt,
        rank,
        not member.is_stderr,
        member.order,
        member.entry.name,
    )


def _shown(path: Path, root: Path) -> str:
    """A name that tells a run from the others under the root, however many are called `metrics.csv`."""
    return root.resolve().name if path == root else str(path.relative_to(root))
