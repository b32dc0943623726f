"""Finds and reads the runs that a query asks for, once."""

import math
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

from dmon import words
from dmon.catalog.query import DEFAULT_PATH, Query
from dmon.catalog.tasks import runs_by_task
from dmon.discovery.files import FoundRuns, RunFiles
from dmon.discovery.find import discover_all, discover_quickly
from dmon.discovery.labels import named_by_label
from dmon.errors import InputError
from dmon.model import headline
from dmon.model.joined_run import JoinedRun
from dmon.model.reading.log_file import ReadMode
from dmon.model.run import ReadState, Run
from dmon.model.run_at import RunAt
from dmon.model.timeline import LATEST
from dmon.snapshot.build import OpenRun

# A message lists this many runs by name.
MAX_NAMES = 8
_TRY_PATTERN = "Try --pattern; see docs/formats.md."
# A candidate is read in slices of this many seconds until it is known to be a run or not.
PEEK_S = 0.05
# A folder that may be a whole home folder is listed for this long at most.
SEARCH_S = 0.5


def find(query: Query, join_s: float = math.inf) -> FoundRuns:
    """The candidates under all paths that `--run` and `--job` allow, the most recently modified first.

    Raises `OutOfTime` if the files that may be joined cannot be looked into within `join_s`.
    """
    found = discover_all(query.all_paths)
    # A part of a joined run is picked by the name or the job id that it has alone.
    wanted = _named([run for each in found for run in each.runs], query) if query.run or query.job else []
    if not wanted and not query.job:
        wanted = _named([run for each in found for run in _joined(each, query, join_s)], query)
    if query.job:
        by_task = runs_by_task(query, wanted)
        wanted = [run for of_task in by_task.values() for run in _observed_first(of_task)]
        if len(by_task) == 1 and query.joins and not (query.run or query.experiment_in):
            wanted = _with_their_sources(
                wanted, found if query.paths else [_around(wanted[0], query)], query, join_s
            )
    if query.experiment_in and query.joins and wanted:
        joined = (run for run in search(query.experiment_in, query, join_s).runs if run.parts)
        whole = {file.path: run for run in joined for file in run.files}
        wanted = list({(each := whole.get(run.files[0].path, run)).path: each for run in wanted}.values())
    return FoundRuns(
        tuple(sorted(wanted, key=lambda run: -run.modified)),
        sum(each.files_seen for each in found),
        tuple(notice for each in found for notice in each.notices),
    )


def _around(run: RunFiles, query: Query) -> FoundRuns:
    """The runs in the folder in which a job ran, or else beside its log."""
    job, log = query.slurm_job, run.path.absolute()
    folder = (job.work_dir if job else None) or Path()
    return discover_quickly(folder if log.is_relative_to(folder.absolute()) else log.parent, SEARCH_S)


def _with_their_sources(
    runs: list[RunFiles], places: Sequence[FoundRuns], query: Query, limit_s: float
) -> list[RunFiles]:
    """A job's runs, each with the job's event files and the like, and without the rest of its chain."""
    joined = [run for found in places for run in _joined(found, query, limit_s, chains=False) if run.parts]
    whole = {file.path.absolute(): run for run in joined for file in run.files}
    result = {}
    for run in runs:
        # A job's .err may lie outside the folder, and must not be lost.
        found = [whole.get(file.path.absolute()) for file in run.files]
        each = found[0] if found[0] and all(other is found[0] for other in found) else run
        result[each.path] = each
    return list(result.values())


def search(folder: Path, query: Query, join_s: float = math.inf) -> FoundRuns:
    """The runs under a folder that the user has not named, and that may be a whole home folder."""
    found = discover_quickly(folder, SEARCH_S)
    return replace(found, runs=tuple(named_by_label(list(_joined(found, query, join_s)))))


def _named(found: list[RunFiles], query: Query) -> list[RunFiles]:
    """Those that `--run` allows, under the names that they are shown by."""
    runs = list({run.path.resolve(): run for run in found}.values())
    pairs = zip(runs, named_by_label(runs), strict=True)
    return [shown for run, shown in pairs if _is_wanted(run, shown.name, query)]


def _joined(
    found: FoundRuns, query: Query, limit_s: float = math.inf, chains: bool = True
) -> Sequence[RunFiles]:
    """Files that are named one by one stay apart."""
    has_evidence = any(file.role == "evidence" for run in found.runs for file in run.files)
    if not (query.joins and found.is_folder and (found.runs[1:] or has_evidence)):
        return found.runs
    # Imported here, since it would delay a single run's first frame.
    from dmon.discovery.joining.join import join, join_each_job

    return (join if chains else join_each_job)(found.runs, query.options, limit_s)


def open_run(files: RunFiles, query: Query, mode: ReadMode) -> OpenRun:
    return OpenRun(JoinedRun(files, query.options, mode), query.hang_after, query.metric)


def read_runs(query: Query, notices: list[str] | None = None) -> Generator[OpenRun, None, None]:
    """Each run, read whole, one at a time. Refuses if there is none. Files' problems join `notices`."""
    require_paths(query)
    problems: list[str] = []
    unread: list[Path] = []
    read: list[RunFiles] = []
    check = headline.ChoiceCheck(query.metric)
    with query.progress.looking_in(query.where):
        found = find(query)
        for number, files in enumerate(found.runs, 1):
            opened = open_run(files, query, "once")
            query.progress.show_run(opened.run, number, len(found.runs))
            opened.run.refresh(time.time())
            if opened.run.has_training:
                read.append(files)
                check.add(RunAt(opened.run, LATEST, time.time()))
                yield opened
            else:
                problems += opened.run.problems
                if files.path in query.paths and not opened.run.problems:
                    unread.append(files.path)
    if not read:
        raise InputError(problems[0] if problems else nothing_found(query, found))
    check.require()
    if notices is not None:
        notices += _tasks_without_run(query, read)
        notices += [*found.notices, *problems[:MAX_NAMES]]
        notices += [f"{path} has no training lines, and is left out." for path in unread[:MAX_NAMES]]


def _tasks_without_run(query: Query, runs: list[RunFiles]) -> list[str]:
    """A task may have died before it printed anything."""
    tasks, logged = query.tasks_for(runs), runs_by_task(query, runs) if query.tasks else {}
    lost = [job for job in tasks if not job.active and job.state != "COMPLETED" and job.id not in logged]
    more = [f"{words.counted(len(lost) - MAX_NAMES, 'more task')} ended like these."] * (
        len(lost) > MAX_NAMES
    )
    return [*(f"{job.summary} It has no training lines." for job in lost[:MAX_NAMES]), *more]


def read_in_order(query: Query, notices: list[str]) -> Iterator[OpenRun]:
    """Path by path, and a folder's runs by name. One run with the metric of `--metric` is enough."""
    check = headline.ChoiceCheck(query.metric)
    query = replace(query, metric=query.metric and replace(query.metric, is_required=False))
    for one in [replace(query, paths=(path,)) for path in query.paths] or [query]:
        for opened in sorted(read_runs(one, notices), key=lambda each: each.run.files.name):
            check.add(RunAt(opened.run, LATEST, time.time()))
            yield opened
    check.require()


def has_run(query: Query) -> bool:
    with query.progress.looking_in(query.where):
        return any(
            holds_training(JoinedRun(files, query.options, "once"), query) for files in find(query).runs
        )


def holds_training(run: Run, query: Query) -> bool:
    """Reads no further than it takes to tell."""
    query.progress.show_run(run)
    while run.state is ReadState.UNDECIDED:
        run.refresh(time.time(), PEEK_S)
    return run.has_training


def read_one_run(query: Query) -> OpenRun:
    """For a command that must not guess among several runs."""
    with closing(read_runs(query)) as every:
        runs = list(islice(every, 2))
    if len(runs) > 1:
        raise several_runs(query, [opened.run.files.name for opened in runs])
    return runs[0]


def several_runs(query: Query, names: list[str]) -> InputError:
    listed = ", ".join(names[:MAX_NAMES])
    how = "--run NAME" if query.job else "--run NAME or --job ID"
    return InputError(f"{query.where} holds several runs, such as {listed}. Pick one with {how}.")


def require_paths(query: Query) -> None:
    for path in query.paths:
        try:
            path.stat()
        except FileNotFoundError:
            raise InputError(f"{path} does not exist.") from None
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is neither a file nor a folder. To read a pipe, pass it to `dmon -`.")


def nothing_found(query: Query, found: FoundRuns) -> str:
    if query.slurm_job:
        return f"{query.slurm_job.summary} It has printed no training lines."
    if not query.paths:
        return (
            f"Slurm does not answer for job {query.job}, and neither this folder nor {DEFAULT_PATH}/ "
            "holds its run. Pass the log's path."
        )
    if query.run or query.job:
        wanted = f"run named {query.run}" if query.run else f"run of job {query.job}"
        return f"{query.where} holds no {wanted}. `dmon status` without that option lists what is there."
    if query.input_ended.is_set():
        return f"Standard input has no training lines. {_TRY_PATTERN}"
    if not found.files_seen:
        return f"{query.where} holds no files."
    files = words.counted(found.files_seen, "file")
    what = "has no" if query.paths[0].is_file() else f"holds {files}, none with"
    return " ".join([f"{query.where} {what} training lines. {_TRY_PATTERN}", *found.notices])


def _is_wanted(run: RunFiles, shown_as: str, query: Query) -> bool:
    return query.run in (None, shown_as, run.label, run.name, run.path.name, run.path.stem)


def _observed_first(runs: list[RunFiles]) -> list[RunFiles]:
    """Of one job's runs. Slurm's own file repeats what the harness has logged."""
    return [run for run in runs if any(file.role == "output" for file in run.files)] or runs
