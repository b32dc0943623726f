"""The files of one run, while discovery is still adding to them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, get_args

from dmon.discovery.files import FileRole, RunFile, RunFiles, SourceKind
from dmon.discovery.labels import label_among
from dmon.discovery.walk import FileEntry
from parsers.detect import TagContext


class GroupedFile(NamedTuple):
    """A file's place in its run: its role, its rank and attempt, and its order among the rank's files."""

    entry: FileEntry
    role: FileRole = "log"
    rank: int | None = None
    attempt: int = 0
    is_stderr: bool = False
    order: tuple[int, ...] = ()
    purge_step: float | None = None
    tags: TagContext | None = None


@dataclass(eq=False)
class FileGroup:
    """The files that seem to be one run. `as_run` names the run and puts its files in reading order."""

    folder: Path
    # Empty where the run is the folder's.
    stem: str
    members: list[GroupedFile] = field(default_factory=list)
    job_ids: tuple[str, ...] = ()
    # Printed output, as opposed to the harness's records, a table or TensorBoard's events.
    is_text: bool = True
    is_harness: bool = False
    notices: tuple[str, ...] = ()

    @property
    def job_logs(self) -> list[GroupedFile]:
        """The logs that the job wrote. Those of `dmon record`, which may outlive it, count only alone."""
        logs = [member for member in self.members if member.role != "evidence"]
        return [member for member in logs if not member.entry.name.startswith("gpus-")] or logs

    @property
    def modified(self) -> float:
        return max(member.entry.modified for member in self.job_logs)

    def add_evidence(self, entries: list[FileEntry]) -> None:
        self.members += [GroupedFile(entry, "evidence") for entry in entries]

    def as_run(self, root: Path) -> RunFiles:
        members = sorted(self.members, key=_reading_order)
        logs = sorted((each for each in self.job_logs if each.role == "log"), key=_reading_order)
        has_subfolders = any(each.entry.path.parent != self.folder for each in logs)
        owns_folder = not self.stem and (has_subfolders or not self.is_text)
        # Standard output of the lowest rank, which is nearly always there from the start.
        first = min(logs, key=lambda f: (f.attempt, f.is_stderr, f.rank or 0, [-n for n in f.order]))
        path = self.folder if owns_folder else first.entry.path
        if owns_folder or (not self.stem and first.rank is not None):
            name = _run_name(self.folder, root)
        elif len({member.rank for member in logs}) > 1 and self.stem:
            name = _run_name(self.folder / self.stem, root)
        else:
            name = _run_name(path, root)
        files = tuple(RunFile(f.entry.path, f.role, f.rank, f.attempt, f.purge_step, f.tags) for f in members)
        ranks = [member.entry for member in logs if member.rank is not None]
        label = label_among(ranks) if self.is_harness else None
        job_id = self.job_ids[-1] if self.job_ids else None
        job_ids, entries = tuple(dict.fromkeys(self.job_ids)), tuple(member.entry for member in members)
        kind = "observer" if self.is_harness else kind_of(first.entry.name, not self.is_text)
        return RunFiles(path, name, files, self.modified, job_id, self.notices, label, job_ids, kind, entries)


def kind_of(name: str, is_table: bool) -> SourceKind:
    """For a log that is not an observer's."""
    if "tfevents" in name or name == "trainer_state.json":
        return "tensorboard" if "tfevents" in name else "trainer_state"
    return "table" if is_table else "printed"


def _reading_order(member: GroupedFile) -> tuple[object, ...]:
    role, rank = get_args(FileRole).index(member.role), -1 if member.rank is None else member.rank
    return role, member.attempt, rank, not member.is_stderr, member.order, member.entry.name


def _run_name(path: Path, root: Path) -> str:
    """A name that tells a run from the others under the root, however many are called `metrics.csv`."""
    return root.resolve().name if path == root else str(path.relative_to(root))
