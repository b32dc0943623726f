"""A line or a traceback that bears on why a job failed."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from parsers.failures.signatures import FindingRole

# How far an error rose, by its traceback's first frame. A script's top level may or may not have caught it.
Reach: TypeAlias = Literal["caught", "unknown", "uncaught"]


@dataclass
class Finding:
    """What one error, traceback or exit report says, and of which process."""

    role: FindingRole
    cause: str
    line: int
    # The line that says what went wrong, and all the lines that belong to it.
    summary: str
    text: str
    # The process, as far as the text tells. A task or a local rank is not yet a global rank.
    rank: int | None = None
    task: int | None = None
    local_rank: int | None = None
    host: str | None = None
    pid: int | None = None
    # An exit's code, with a signal as its negative.
    code: int | None = None
    # True where the process certainly died of it. A traceback alone may be of an error that was caught.
    fatal: bool = False
    reach: Reach = "unknown"
    # True where one process printed another's error. The fields above are then of the one that had it.
    relayed: bool = False
    # For the root of a chain of errors: the one that the chain ended in, or that carried it from a worker.
    chained: "Finding | None" = None
    time: float | None = None
    # The other named groups of its signature.
    facts: dict[str, str] = field(default_factory=dict)
    file: str = ""
