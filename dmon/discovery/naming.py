"""What a log's name and folders say: its job, its rank, its attempt, and which files it belongs with."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from parsers.events import MAX_RANKS

_ENDING = re.compile(
    r"(?:\.(?P<kind>log|out|err|stdout|stderr|output|error|txt|jsonl|ndjson|csv|tsv|json)(?:[.-](?P<rotation>[\d-][\d_-]*))?"
    r"|\.(?P<pbs>[oe])(?P<job>\d+))?(?:\.gz)?$",
    re.IGNORECASE,
)
# loguru rotates `train.log` to `train.2024-05-01_10-00-00_123456.log`, with a count if that name is taken.
_DATE_BEFORE_ENDING = re.compile(
    r"(?<=.)\.(?P<date>\d{4}-\d\d-\d\d(?:[_T-]\d[\d_.-]*)?)(?P<ending>\.(?:log|out|err|txt|jsonl))(?:\.gz)?$",
    re.IGNORECASE,
)
_STREAM = re.compile(r"(?:^|[._-])(?:std)?(?P<stream>out|err)(?:put|or)?(?=$|[._-])", re.IGNORECASE)
_RANK = re.compile(
    r"(?:^|[._-])(?<!lora.)(?:(?:global_?)?rank|proc|task|workerlog)[._=-]?(?P<rank>\d+)(?:[._-]?of[._-]?\d+)?(?=$|[._-])"
    r"|(?<=@\d)\.(?P<mpi>\d+)$"
    r"|(?<=^\d{4})\d*(?:_\d+)?(?:_(?P<submitit>\d+)_log)$",
    re.IGNORECASE,
)
_POD = re.compile(
    r"(?:^|[._-])(?:(?P<master>master|launcher|chief)(?:[._-]?\d+)?|worker[._-]?\d+)(?=$|[._-])"
)
_SLURM_JOB = re.compile(r"slurm[._-](\d+(?:_\d+)?)(?![a-z\d])", re.IGNORECASE)
_JOB_NUMBER = re.compile(
    r"(?:^|[._-])(?!20\d\d[01]\d[0-3]\d)(?<!20\d{6}.)([1-9]\d{3,9}(?:_\d{1,5})?)(?=$|[._]|-(?!\d\d-))"
)
_RANK_FOLDER = re.compile(r"rank[._-]?(\d+)", re.IGNORECASE)
_ATTEMPT_FOLDER = re.compile(r"attempt_(\d{1,6})")
_STREAM_FOLDER = re.compile(r"(?:std)?(?P<stream>out|err)(?:put|or)?s?", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r"checkpoint-\d+")
_TABLE_KINDS = ("jsonl", "ndjson", "csv", "tsv", "json")


@dataclass(frozen=True)
class NameParts:
    """A log's path, taken apart. Files with the same folder, stem (maybe empty) and table kind are a run."""

    folder: Path
    stem: str
    # Set for a structured file, such as a CSV, which is kept apart from the same job's printed output.
    table_kind: str = ""
    job_id: str | None = None
    rank: int | None = None
    attempt: int = 0
    is_stderr: bool = False
    # Sorts the files of one rank and stream, oldest first.
    order: tuple[int, ...] = (0,)


@lru_cache(maxsize=1 << 16)
def read_name(path: Path, root: Path) -> NameParts:
    """`root` is the folder being searched; no run reaches above it."""
    folder = path.parent
    if path.name == "trainer_state.json":
        saved = _CHECKPOINT_FOLDER.fullmatch(folder.name) and folder != root
        step = int(folder.name.partition("-")[2][:18]) if saved else 1 << 62
        return NameParts(folder.parent if saved else folder, "", "trainer_state", order=(step,))
    ending = _ENDING.search(path.name)
    assert ending
    kind = (ending["kind"] or ending["pbs"] or "").lower()
    stem = path.name[: ending.start()] + (f".{ending['job']}" if ending["job"] else "")
    stream = _STREAM.search(stem)
    is_stderr = kind in ("e", "err", "stderr", "error") or bool(stream and stream["stream"].lower() == "err")
    stem = _STREAM.sub("", stem)
    rank = None
    if found := _RANK.search(stem):
        rank = int(found["rank"] or found["mpi"] or found["submitit"])
        stem = stem[: found.start("submitit") - 1] if found["submitit"] else _RANK.sub("", stem, 1)
    # The master comes last, so that its readings win where the pods' lines carry no rank.
    pod = _POD.search(stem)
    stem = _POD.sub("", stem, 1).strip("._-")
    folder, rank, attempt = _read_folders(folder, root, rank)
    if folder != root and (place := _STREAM_FOLDER.fullmatch(folder.name)) and _job_id(stem, "out"):
        folder, is_stderr = folder.parent, is_stderr or place["stream"].lower() == "err"
    digits = re.sub(r"\D", "", ending["rotation"] or "")
    rotation = digits[:18]
    # logrotate counts back from the newest file, while dates count forward.
    age = 0 if not rotation else -int(rotation) if len(rotation) < 6 else int(rotation) - 10**18
    return NameParts(
        folder=folder,
        stem=stem,
        table_kind=kind if kind in _TABLE_KINDS else "",
        job_id=ending["job"] or _job_id(stem, kind),
        rank=rank if rank is None or rank < MAX_RANKS else None,
        attempt=attempt,
        is_stderr=is_stderr,
        order=(bool(pod and pod["master"]), age, int(digits[18:] or 0)),
    )


@lru_cache(maxsize=1 << 16)
def unrotated(path: Path) -> Path:
    """The name under which a log was written: `train.log` for `train.log.2.gz`."""
    name = with_date_last(path).name
    ending = _ENDING.search(name)
    return path.with_name(name[: ending.end("kind")]) if ending and ending["rotation"] else path


def with_date_last(path: Path) -> Path:
    """`train.log.20240501` for `train.2024-05-01.log`, as logrotate would have named it."""
    if not (found := _DATE_BEFORE_ENDING.search(path.name)):
        return path
    digits = re.sub(r"\D", "", found["date"])
    return path.with_name(f"{path.name[: found.start()]}{found['ending']}.{digits}")


def _read_folders(folder: Path, root: Path, rank: int | None) -> tuple[Path, int | None, int]:
    """The run's folder, the rank and the attempt, for the trees that torchrun and mpirun write."""
    attempt = _ATTEMPT_FOLDER.fullmatch(folder.parent.name)
    if attempt and folder.name.isdecimal() and folder != root:
        return root if folder.parent == root else folder.parent.parent, int(folder.name), int(attempt[1])
    if (found := _RANK_FOLDER.fullmatch(folder.name)) and folder != root:
        above = folder.parent
        return above.parent if above.name == "1" and above != root else above, int(found[1]), 0
    return folder, rank, 0


def _job_id(stem: str, kind: str) -> str | None:
    if found := _SLURM_JOB.search(stem):
        return found[1]
    # Only a scheduler's files: in other names a number is as often a seed or a size.
    numbers = _JOB_NUMBER.findall(stem) if kind in ("out", "err", "stdout", "stderr") else []
    return str(max(reversed(numbers), key=len)) if numbers else None
