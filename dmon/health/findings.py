"""What dmon concludes about a run."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

RunState: TypeAlias = Literal[
    "queued", "starting", "running", "hung", "finished", "failed", "stopped", "silent"
]
ENDED = ("finished", "failed", "stopped")


@dataclass(frozen=True)
class Evidence:
    file: str
    line: int | None
    # One line of the log, or several, such as a traceback.
    text: str


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    # The culprit's global rank and its host. None where the log cannot tell, or no one rank is at fault.
    rank: int | None
    host: str | None
    # One sentence each: what happened, and what to do next.
    message: str
    advice: str
    evidence: tuple[Evidence, ...] = ()


@dataclass(frozen=True)
class Verdict:
    state: RunState
    diagnosis: Diagnosis | None = None
    # A word for each rank whose state is not simply the run's.
    rank_states: dict[int, str] = field(default_factory=dict)
    # Why a run is silent, or what it is busy with.
    remark: str | None = None


@dataclass(frozen=True)
class Alert:
    kind: str
    rank: int | None
    # Where it began, where dmon could first tell, and where it passed.
    step: int
    seen_step: int
    end_step: int | None
    message: str
    attempt: int = 0
    # For memory that grows: the step at which the GPU will be full, where its size is known.
    full_step: int | None = None

    @property
    def key(self) -> tuple[str, int | None, int, int]:
        """Stays the same while the alert lasts."""
        return self.kind, self.rank, self.attempt, self.seen_step
