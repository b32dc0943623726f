"""Compares the settings of two jobs, without those that change from one job of a chain to the next."""

import posixpath
import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from dmon.discovery.joining.ends import read_head
from dmon.discovery.joining.job_names import undated
from dmon.discovery.joining.sources import Job, Source
from dmon.discovery.walk import FileEntry
from parsers.events import Unreadable
from parsers.settings.command_line import from_command_line
from parsers.settings.printed import printed_settings
from parsers.settings.trainer import event_file_settings
from parsers.settings.values import LEFT_OUT

# A head with this many mentions of a loss reaches past the settings, of which some have the word too.
_READINGS, _MAX_DEPTH = 48, 8
_COMMAND_LINE = "command line"
# These say where a job begins and stops, when and on what it runs, and how it logs in.
_OF_ONE_JOB = re.compile(
    r"""
    resum|restor|restart|requeue|continue|slurm|deadline|timeout|wall_?time|overwrite
    |(?:^|[._])(?:
       (?:ckpt|checkpoint)(?:_?(?:path|file|name|step))?|load(?:_(?:from|path|dir|step|ckpt|checkpoint)\w*)?|(?:init|start)_from\w*
      |(?:start|first|initial|last|current|stop|exit|end|until)(?:_at|_after)?_(?:step|iter|iteration|epoch)s?
      |(?:start|stop|exit)_(?:at|after|interval)
      |(?:max|stop|exit|start|end|run|job)_(?:run_?)?(?:time|duration|hours|minutes|seconds)\w*
      |time_(?:limit|budget)\w*|hours|minutes|date|time|timestamp|now|uuid|pid|(?:job|array_task)_?(?:id|name)
      |port|host(?:name)?s?|addr(?:ess)?|ip|node_?(?:list|name)|dist_url|init_method|rdzv\w*
      |rank|process_index|device|gpu(?:_ids?)?|world_size|n(?:um)?_?(?:nodes|gpus?|workers)
      |token|key|secret|password
    )$
    |(?:^|\.)(?:start|stop|until)$|^wandb[._]
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Sweeps vary these. A batch size is not among them, since it is lowered after running out of memory.
_OF_AN_EXPERIMENT = re.compile(
    r"(?:^|[._])(?:seed|fold|lr|learning_rate|wd|weight_decay|dropout|momentum|optimizer|arch|env_id"
    r"|(?:lora|adapter)[._]r(?:ank)?|(?:model|data|dataset)(?:[._]name\w*)?|hidden\w*|layers?|depth|width)$",
    re.IGNORECASE,
)


class Settings(Enum):
    """How the settings that two jobs both state compare."""

    UNKNOWN = auto()
    EQUAL = auto()
    # In something that a user may change on resuming.
    CHANGED = auto()
    OF_ANOTHER_EXPERIMENT = auto()

    def allow_a_join(self, is_certain: bool) -> bool:
        return self is not Settings.OF_ANOTHER_EXPERIMENT and (is_certain or self is not Settings.CHANGED)


def compare_settings(earlier: Job, later: Job) -> Settings:
    ours, theirs = _of_job(earlier), _of_job(later)
    shared = [key for key in ours.keys() & theirs.keys() if _is_compared(key[1])]
    resumes = (source.excerpt.resume for job in (earlier, later) for source in job.sources)
    loaded = {posixpath.normpath(each.path) for each in resumes if each and each.path}
    changed = [
        name
        for origin, name in shared
        if (value := theirs[origin, name]) != ours[origin, name] and posixpath.normpath(value) not in loaded
    ]
    if changed:
        return (
            Settings.OF_ANOTHER_EXPERIMENT
            if any(map(_OF_AN_EXPERIMENT.search, changed))
            else Settings.CHANGED
        )
    # An array's tasks often have one command line, and take their settings from a variable.
    return Settings.EQUAL if any(origin != _COMMAND_LINE for origin, _ in shared) else Settings.UNKNOWN


@lru_cache(maxsize=1 << 12)
def _is_compared(name: str) -> bool:
    return bool(_OF_AN_EXPERIMENT.search(name)) or not _OF_ONE_JOB.search(name)


def _of_job(job: Job) -> dict[tuple[str, str], str]:
    """By where each is stated and by its name, since two sources may write one value differently."""
    job_ids = "|".join(re.escape(each) for source in job.sources for each in source.files.job_ids)
    own_id = re.compile(rf"(?<![\w.])(?:[a-z]+_)*(?:{job_ids})(?![\da-z]|\.\d)" if job_ids else "(?!)")
    return {
        (origin, name): own_id.sub("#", undated(value)) if isinstance(value, str) else repr(value)
        for source in job.sources
        for origin, settings in _stated_by(source)
        for name, value in _flat(settings, "", _MAX_DEPTH)
    }


def _stated_by(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    if source.files.kind == "observer":
        for ends in source.excerpt.ends[:1]:
            yield "observer", ends.config
            yield from ((_COMMAND_LINE, from_command_line(each.argv or ())) for each in ends.starts[:1])
        yield from [("printed", _in_head(source.output))] if source.output else []
    elif source.files.kind in ("printed", "tensorboard"):
        yield from ((source.files.kind, _in_head(entry)) for entry, _, _ in reversed(source.logs))


@lru_cache(maxsize=1 << 10)
def _in_head(entry: FileEntry) -> dict[str, Any]:
    try:
        head = read_head(entry, _READINGS)
        return event_file_settings(head) if "tfevents" in entry.name else printed_settings(head)
    except (OSError, Unreadable):
        return {}


def _flat(settings: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = prefix + str(key).replace("-", "_")
        if isinstance(value, dict):
            yield from _flat(value, f"{name}.", depth - 1) if depth else ()
        elif value is not LEFT_OUT:
            yield name, value
