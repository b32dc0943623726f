"""One line, or one traceback, that bears on a job's death."""

from dataclasses import dataclass, field

from parsers.clues.signatures import Role


@dataclass
class Clue:
    role: Role
    cause: str
    line: int
    # The line that says what went wrong, and all that belongs to it.
    summary: str
    text: str
    # Whom it is about, as far as it says. A task or a local rank is not a rank until something ties it to
    # one.
    rank: int | None = None
    task: int | None = None
    local_rank: int | None = None
    host: str | None = None
    pid: int | None = None
    # An exit's code, with a signal as its negative.
    code: int | None = None
    # True where the process certainly died of it. A traceback alone may be of an error that was caught.
    fatal: bool = False
    time: float | None = None
    # The other named groups of its signature.
    facts: dict[str, str] = field(default_factory=dict)
    file: str = ""


@dataclass(frozen=True)
class Place:
    """What one line says of where a process runs."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    address: str | None = None
    world_size: int | None = None
