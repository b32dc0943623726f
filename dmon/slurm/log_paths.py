"""Finds the logs of a Slurm job."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

from dmon.follow import read_at
from dmon.slurm.jobs import SlurmJob

# The harness prints this as it starts, after the batch script's lines. It is a fixed part of its output.
_HARNESS_FOLDER = re.compile(rb"harness: logging to (/[^\r\n]+)")
HEAD_BYTES = 1 << 20
# A file server's clock and Slurm's may differ by this much.
CLOCKS_DIFFER_S = 5.0
# A job's processes may go on writing for this long after Slurm has ended it, and after its own end.
LAST_WRITE_S, OWN_END_WRITE_S = 300.0, 30.0
# A shorter number in a file's name is as often a seed or a size.
SURE_ID_DIGITS = 4
MAX_ENTRIES, MAX_SUBFOLDERS = 50_000, 16
_OUTPUT_OPTION = re.compile(r"""(?:^|\s)(?:-[oe]\s*|--(?:output|error)[=\s]\s*)("[^"]+"|'[^']+'|\S+)""")
_LOG_DIR = re.compile(r"(?:--log-dir[= ]|\bDMON_LOG_DIR=) *([^\s;&|]+)")
_CD = re.compile(r"(?<![\w-])cd +([^\s;&|]+)")
_LOG_NAME = re.compile(r"\.(?:out|err|log|txt|stdout|stderr|[oe]\d+)$", re.IGNORECASE)
_LOG_FOLDER = re.compile(r"log|out|err|slurm|job", re.IGNORECASE)
_NUMBER = re.compile(r"(?<!\d)(?=(\d{1,10})(?!\d)(?:[_.-](\d{1,7})(?!\d))?)")


class Folders:
    """Finds files by the job id in their names, and lists each folder only once."""

    def __init__(self) -> None:
        self._listed: dict[Path, tuple[dict[str, list[str]], list[str]]] = {}

    def named_after(self, job_id: str, folder: Path) -> list[Path]:
        """In the folder, and in those directly below it that are named as folders of logs are."""
        places = [folder, *(folder / name for name in self._list(folder)[1])]
        return [place / name for place in places for name in self._list(place)[0].get(job_id, ())]

    def _list(self, folder: Path) -> tuple[dict[str, list[str]], list[str]]:
        if folder not in self._listed:
            by_id, inner = defaultdict(list), []
            with contextlib.suppress(OSError, ValueError), os.scandir(folder) as items:
                for item in islice(items, MAX_ENTRIES):
                    if _LOG_NAME.search(item.name):
                        for job_id in ids_in(item.name):
                            by_id[job_id].append(item.name)
                    elif _LOG_FOLDER.search(item.name) and item.is_dir():
                        inner.append(item.name)
            self._listed[folder] = by_id, sorted(inner)[:MAX_SUBFOLDERS]
        return self._listed[folder]


def log_paths(jobs: Sequence[SlurmJob]) -> tuple[Path, ...]:
    """Those that exist by now: their output files, and the folders in which the harness may have logged."""
    outputs = list(last_writers(jobs))
    usual = [folder for job in jobs for folder in log_dirs(job)]
    return readable([*outputs, *usual, *announced_in(outputs)])


def log_dirs(job: SlurmJob) -> list[Path]:
    """Where its --log-dir may be. `dmon run` prints nothing, so only the job's command lines tell."""
    if job.work_dir is None:
        return []
    script = _script(job)
    text = f"{job.submit_line or ''}\n{_head(script) if script else ''}"

    def paths(pattern: re.Pattern[str]) -> list[str]:
        words = (
            re.sub(r"\$\{?SLURM_JOB_?ID\}?", job.number, each.strip("\"'")) for each in pattern.findall(text)
        )
        return [re.sub(r"^~(?=/)", os.environ.get("HOME", "~"), os.path.expandvars(word)) for word in words]

    names = ["logs", *paths(_LOG_DIR), *filter(None, [os.environ.get("DMON_LOG_DIR")])]
    places = [job.work_dir, *(job.work_dir / each for each in paths(_CD))]
    return list(dict.fromkeys(place / name for place in places for name in names))[:MAX_SUBFOLDERS]


def last_writers(jobs: Sequence[SlurmJob]) -> dict[Path, SlurmJob]:
    """Slurm empties a file when the next job with the same --output starts."""
    folders = Folders()
    return {path: job for job in by_start(jobs) for path in own_outputs(job, folders)}


def by_start(jobs: Iterable[SlurmJob]) -> list[SlurmJob]:
    return sorted(jobs, key=lambda job: (job.started or 0, int(job.number)))


def readable(paths: list[Path]) -> tuple[Path, ...]:
    return tuple(path for path in dict.fromkeys(paths) if os.access(path, os.R_OK))


def readable_outputs(job: SlurmJob) -> list[Path]:
    """An interactive job has none, and a batch job's may be /dev/null."""
    return _files(list(job.outputs))


def own_outputs(job: SlurmJob, folders: Folders) -> list[Path]:
    """Its output files, without any that an earlier job has left or a later one has taken over."""
    if job.outputs:
        return [path for path in readable_outputs(job) if _is_own(job, path, _is_named_after(job, path))]
    if not (job.work_dir and job.is_batch and job.has_started):
        return []
    script = _script(job)
    # What follows the script's name or --wrap may be an option of the job's own program.
    line = job.submit_line or ""
    options = re.split(rf" --wrap|{re.escape(script.name)}" if script else " --wrap", line)[0]
    patterns = [each for each in _OUTPUT_OPTION.findall(line) if "%" in each or each in options]
    patterns += _patterns_in(script) if script else []
    likely = _files([*(job.output_path(each.strip("\"'")) for each in patterns), job.default_output])
    if own := [path for path in likely if _is_own(job, path, _is_named_after(job, path))]:
        return own
    # The last task's number is also the array's, which the names of all the tasks' files may hold.
    ids = dict.fromkeys((job.id, job.id if job.number == job.array else job.number))
    places = dict.fromkeys((job.work_dir, script.parent if script else job.work_dir))
    named = _files([path for each in ids for place in places for path in folders.named_after(each, place)])
    return [path for path in named if _is_own(job, path, len(job.number) >= SURE_ID_DIGITS)]


def announced_folders(job: SlurmJob) -> list[Path]:
    return announced_in(readable_outputs(job))


def announced_in(outputs: list[Path]) -> list[Path]:
    folders: list[Path] = []
    for output in outputs:
        with contextlib.suppress(OSError):
            status = output.stat()
            folders += _announced(output, status.st_size, status.st_mtime)
    return folders


@lru_cache(maxsize=1 << 13)
def _announced(output: Path, size: int, modified: float) -> list[Path]:
    head = read_at(output, 0, min(size, HEAD_BYTES))
    return [Path(os.fsdecode(found)) for found in _HARNESS_FOLDER.findall(head) if b"\0" not in found]


def _files(paths: list[Path]) -> list[Path]:
    return [path for path in readable(paths) if path.is_file()]


def ids_in(name: str) -> set[str]:
    """Each number, and each pair that may be an array's id and a task's index, without padding."""
    found = _NUMBER.findall(name)
    return {str(int(number)) for number, _ in found} | {f"{int(a)}_{int(b)}" for a, b in found if b}


def _is_named_after(job: SlurmJob, path: Path) -> bool:
    return not ids_in("/".join(path.parts[-2:])).isdisjoint((job.id, job.number))


def _is_own(job: SlurmJob, path: Path, is_named: bool) -> bool:
    """Any job may write to a name that holds no id, so such a file must be of this job's time."""
    try:
        modified = path.stat().st_mtime
    except OSError:
        return False
    if not job.has_started:
        # It may have started since Slurm was asked.
        return is_named and job.active and modified > job.asked
    if is_named:
        return True
    is_earlier = not job.restarts and modified < (job.started or 0) - CLOCKS_DIFFER_S
    last_write_s = OWN_END_WRITE_S if job.state in ("COMPLETED", "FAILED") else LAST_WRITE_S
    return not is_earlier and (job.ended is None or modified <= job.ended + last_write_s)


def _script(job: SlurmJob) -> Path | None:
    """The batch script. The accounting keeps the command line without its quotes, so any word may be it."""
    words = [word for word in (job.submit_line or "").split()[1:] if not word.startswith("-")]
    paths = _files([Path(job.work_dir or "", word) for word in words[:32]])
    return next((path for path in paths if _head(path).startswith("#!")), None)


def _patterns_in(script: Path) -> list[str]:
    directives = re.findall(r"(?m)^#SBATCH(.*)", _head(script))
    return [pattern for line in directives for pattern in _OUTPUT_OPTION.findall(line.partition(" #")[0])]


def _head(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(read_at(path, 0, 1 << 13)).replace("\0", "")
    return ""
