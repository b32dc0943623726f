"""A profile as plain values, whether it comes from a log or from sampling live processes."""

from dataclasses import dataclass
from typing import Literal

# These add up to a step.
PHASES = ("data", "forward", "backward", "sync", "optimizer", "other")
# These are part of `other`.
PAUSES = ("eval", "checkpoint", "compile")

# What the training thread mostly does at a line, where that is not its own work on which the step depends.
Wait = Literal[
    "gpu",  # It only waits for the GPU.
    "overlaps_gpu",  # It works while the GPU is busy, which makes the step no longer.
    "ranks",  # It waits for other ranks.
    "worker",  # It waits for a DataLoader's workers, and this is the workers' line.
]


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's code, and the share of the time that goes to it and to the libraries it calls."""

    file: str
    line: int
    function: str
    share: float
    text: str | None = None
    # None also where no one phase has most of its time.
    phase: str | None = None
    wait: Wait | None = None
    # Most of the time is that of an operator that keeps the GIL, which ran just before this line.
    is_before: bool = False


@dataclass(frozen=True)
class Difference:
    """How the slowest rank differs from the others. Shares are of a whole step."""

    rank: int
    host: str | None
    # How much more it works than the other ranks.
    lag: float
    # The phase and the line that account for most of that. Each has its extra share.
    phase: tuple[str, float] | None = None
    line: SourceLine | None = None


@dataclass(frozen=True)
class Period:
    """The split of some consecutive steps."""

    first_step: int
    last_step: int
    step_s: float
    # Shares by the names in PHASES and PAUSES.
    phases: dict[str, float]


@dataclass(frozen=True)
class Recompiled:
    """A function that torch.compile has compiled more than once."""

    file: str
    line: int
    function: str
    times: int
    last_step: int
    reason: str | None = None


@dataclass(frozen=True)
class Profile:
    """Shares are from 0 to 1, and are the mean over the ranks unless `lines_of_rank` says otherwise."""

    # "log" for the observer's records, or "processes" for a few seconds of sampling from outside.
    source: Literal["log", "processes"]
    ranks: int
    # The time that it covers on one rank, and the stack samples of all ranks.
    seconds: float
    samples: int
    # Largest first.
    lines: tuple[SourceLine, ...]
    # The slowest rank, if the lines are that rank's alone, or the rank that was asked for.
    lines_of_rank: int | None = None
    # The rank that was asked for, if the phases are its own.
    phases_of_rank: int | None = None
    difference: Difference | None = None
    # Shares by the names in PHASES and PAUSES. None where the steps cannot be split.
    phases: dict[str, float] | None = None
    first_step: int | None = None
    last_step: int | None = None
    step_s: float | None = None
    # The share of the time for which the GPU had no work. None on a CPU.
    gpu_idle: float | None = None
    # By the names in PAUSES, on the rank where each is longest, since the others wait for it.
    lost: dict[str, float] | None = None
    periods: tuple[Period, ...] = ()
    # The first step is left out of all the above. This is what it spent compiling.
    first_compile_s: float = 0.0
    recompiled: tuple[Recompiled, ...] = ()
    # Sentences on what the profile cannot show.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ProfileRequest:
    """Which profile the screen shows: that of the last minute or of the whole run, and of one rank or all."""

    recent: bool = False
    rank: int | None = None
