"""What stays the same in the names of a chain's logs, from one job to the next."""

import re
from functools import lru_cache
from typing import NamedTuple

_DATE = re.compile(
    # TensorBoard's default folder, which ends with the host.
    r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_[^/]*"
    r"|(?<!\d)20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:[-_T/ ]?\d\d[-_:.]?\d\d(?:[-_:.]?\d\d)?)?(?!\d)"
)
# The number of a setting, which tells a sweep's jobs apart.
_SETTING = re.compile(
    r"(?:seed|lr|fold|bs|batch|size|wd|trial|rank|task|gpus?|nodes?|dim|layers?|\de|\d\.|=)[_=-]?$",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?P<job>\d+)(?:_(?P<task>\d{1,5}))?(?![\da-z])", re.IGNORECASE)
_CONTINUED = re.compile(
    r"[._-]?(?:resumed?|restart(?:ed)?|cont(?:inued?)?|part(?=[._-]?\d))[._-]?(\d*)", re.IGNORECASE
)
_ENDING = re.compile(r"\.(?:out|err|log|txt)(?:\.gz)?$")
_CHECKPOINT_NAME = re.compile(r"(?:checkpoint|ckpt|step|iter|epoch)[_=-]?\d+|[^/]*\.[a-z]+$")
# A number of this many digits is a job's, wherever it stands.
_JOB_DIGITS = 4


class JobName(NamedTuple):
    """A run's name, taken apart."""

    # The name without its job id, its date or its running number.
    family: str
    # That number, and the task of an array.
    number: int | None
    task: int | None


def undated(text: str) -> str:
    return _DATE.sub("#", text)


@lru_cache(maxsize=1 << 14)
def job_name(name: str) -> JobName:
    parts = [int(each[1][:18]) for each in _CONTINUED.finditer(name) if each[1]]
    name = _CONTINUED.sub("", _ENDING.sub("", name))
    bare = undated(name)
    numbers = [each for each in _NUMBER.finditer(bare) if not _SETTING.search(bare[: each.start()])]
    long = [each for each in numbers if len(each["job"]) >= _JOB_DIGITS]
    if not (numbers := long or (numbers if bare == name else [])):
        return JobName(bare, parts[-1] if parts else None, None)
    found = numbers[-1]
    # A job's folder and its file may both have the id.
    family = (
        re.sub(rf"(?<!\d){found[0]}(?!\d)", "#", bare[: found.start()]) if long else bare[: found.start()]
    )
    task = int(found["task"]) if found["task"] else None
    return JobName(f"{family}#{bare[found.end() :]}", int(found["job"][:18]), task)


def is_in_folders(number: int | None, path: str) -> bool:
    """Whether a folder of the path has a job's number, as `runs/2` has and `gpt-2b/step_2` has not."""
    folders = _CHECKPOINT_NAME.sub("", path)
    return bool(re.search(rf"(?:(?<![a-z\d.])|run|exp|job|task|trial)0*{number}(?![\da-z]|\.\d)", folders))
