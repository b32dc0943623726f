"""The results of judging a run: verdicts, diagnoses and alerts."""

from dataclasses import dataclass, field
from typing import Literal

from dmon.model.reading.memory import MemorySplit

RunState = Literal["queued", "starting", "running", "hung", "finished", "failed", "stopped", "silent"]
# Why a remark is a warning: the job has long ended no step, some ranks log nothing, or the disk is full.
Concern = Literal["no_steps", "silent_ranks", "disk_full"]
MemoryReason = Literal[
    "model", "activations", "long_batch", "leak", "fragmentation", "neighbour", "shared_gpu", "outside_torch",
    "one_tensor", "loading", "limit", "unknown",
]  # fmt: skip
ENDED = ("finished", "failed", "stopped")


@dataclass(frozen=True)
class Evidence:
    """The part of a log on which a diagnosis rests."""

    file: str
    line: int | None
    # One line of the log, or several, such as a traceback.
    text: str


@dataclass(frozen=True)
class MemoryFinding:
    """Why a GPU ran out of memory, and what filled it then. Of several ranks that did, it is the first's."""

    reason: MemoryReason
    rank: int | None
    split: MemorySplit


@dataclass(frozen=True)
class Diagnosis:
    """Why a run failed, was stopped, hangs or has diverged."""

    cause: str
    # The culprit's global rank and its host. None where the log cannot tell, or no one rank is at fault.
    rank: int | None
    host: str | None
    # One sentence each: what happened, and what to do next.
    message: str
    advice: str
    evidence: tuple[Evidence, ...] = ()
    # The job saved its last step and asked to be started again, which is no failure.
    planned: bool = False
    # The first whose output or gradient was not finite, by its name in the model's `named_modules()`.
    module: str | None = None
    memory: MemoryFinding | None = None


@dataclass(frozen=True)
class SoundCheckpoint:
    """The last checkpoint that was saved while training was sound."""

    step: int
    path: str


@dataclass(frozen=True)
class NanOrigin:
    """Where a NaN began, and what led up to it."""

    step: int
    # Empty where the log cannot tell. The samples are the data set's indices, for a single rank.
    ranks: tuple[int, ...]
    samples: tuple[int | str, ...] | None
    # Steps and their values, up to that step.
    grad_norm: tuple[tuple[int, float], ...]
    loss_scale: tuple[tuple[int, float], ...]
    # The observer saw it, and `--stop-on-nan` ended the job there.
    is_observed: bool = False
    is_stop: bool = False
    module: str | None = None
    # The file with the batch and the weights, and whether running them again gave the fault.
    saved: str | None = None
    is_repeated: bool = False
    # Those of the step before, where its update may be at fault instead.
    samples_before: tuple[int | str, ...] | None = None
    # The step since which the loss had been blowing up.
    blow_up_step: int | None = None


@dataclass(frozen=True)
class Verdict:
    """A run's state, with the reason for it."""

    state: RunState
    diagnosis: Diagnosis | None = None
    # The state of each rank that differs from the run's.
    rank_states: dict[int, str] = field(default_factory=dict)
    # Why a run is silent, or what it is busy with.
    remark: str | None = None
    concern: Concern | None = None


@dataclass(frozen=True)
class Alert:
    """A problem in a run that is still training, such as a straggler or a loss spike."""

    kind: str
    rank: int | None
    # The steps at which it began, was first detected, and ended.
    step: int
    seen_step: int
    end_step: int | None
    message: str
    attempt: int = 0
    # For memory that grows: the step at which the GPU will be full, where its size is known.
    full_step: int | None = None
    # For `nan_loss`: the reading that shows it.
    metric: str | None = None
    # It ended because the new level has become the usual one, and not because the old one came back.
    lasting: bool = False
    # For `straggler`: the message without its guess that the compute is slow, which a profile may overrule.
    without_guess: str | None = None

    @property
    def history(self) -> str:
        """The message, and when the trouble ended if it has."""
        has_passed = self.end_step is not None and not self.lasting
        return f"{self.message} Ended at step {self.end_step:,}." if has_passed else self.message

    @property
    def key(self) -> tuple[str, int | None, int, int]:
        """Stays the same while the alert lasts."""
        return self.kind, self.rank, self.attempt, self.seen_step
