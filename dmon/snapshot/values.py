"""The values of which a snapshot is made."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from dmon.health.results import Alert, Concern, Diagnosis, NanOrigin, RunState, SoundCheckpoint
from dmon.model.curve import EMPTY_CURVE, Curve
from dmon.model.headline import Headline
from dmon.model.mfu import Mfu
from dmon.model.pace import Throughput
from dmon.model.reading.memory import MemorySplit
from dmon.model.reading.table import Derived, Metric
from dmon.profile.values import Profile
from parsers import names
from parsers.events import Gpu

# A metric and a rank, with None for the curve over all ranks.
CurveKey: TypeAlias = tuple[Metric, int | None]
TOKENS_SEEN = Derived.TOKENS_SEEN


class RankView(NamedTuple):
    """One rank's row: its state, its latest readings and its GPU."""

    rank: int
    host: str | None
    state: str
    step: int | None
    loss: float | None
    headline: float | None
    tokens_per_s: float | None
    samples_per_s: float | None
    # As the job's log gives it. The driver's figure is in `gpu`.
    logged_vram_bytes: float | None
    vram_total_bytes: float | None
    ram_bytes: float | None
    # The shares of a step that go to waiting for data and for other ranks.
    data_share: float | None
    wait_share: float | None
    gpu: Gpu | None
    pid: int | None
    phase: str | None
    stack: str | None
    # What its GPU does, in words. None on a CPU, and where the GPU has no work left.
    gpu_activity: str | None
    # What filled its GPU at the error that ended it, or else after its first step.
    memory: MemorySplit | None

    @property
    def vram_bytes(self) -> float | None:
        """The log's figure, or else the driver's."""
        return self.gpu.used_bytes if self.logged_vram_bytes is None and self.gpu else self.logged_vram_bytes

    @staticmethod
    def of_gpu(gpu: Gpu) -> "RankView":
        """A row for a GPU that no rank is known to use."""
        unknown = RankView._make([None] * len(RankView._fields))
        return unknown._replace(
            rank=-1, host=gpu.host, state="", gpu=gpu, vram_total_bytes=gpu.total_bytes or None
        )


@dataclass(frozen=True)
class RunEvent:
    """Something that happened, to which a replay can jump."""

    # start, restart, checkpoint, note, alert, failure, planned (a stop) or end.
    kind: str
    step: int | None
    # Its place on the run's timeline.
    position: float
    text: str


@dataclass(frozen=True)
class RunPart:
    """A job or a source of a joined run, which `--run` picks by this name."""

    name: str
    path: Path
    # observer, printed, tensorboard, table or trainer_state.
    kind: str
    job_id: str | None
    # Why it was joined, as a sentence. None for the first job.
    evidence: str | None


@dataclass(frozen=True)
class TimelineSpan:
    """The ends of the run's `Timeline`, and the snapshot's position on it."""

    timed: bool
    start: float
    end: float
    position: float


@dataclass(frozen=True)
class Snapshot:
    """All that the screen and the reports show of a run at one moment."""

    name: str
    path: Path
    format: str | None
    state: RunState
    # Why the run is silent, or what keeps it from its next step.
    remark: str | None
    concern: Concern | None
    job_id: str | None
    argv: tuple[str, ...] | None
    config: dict[str, Any] | None
    world_size: int | None
    step: int | None
    # "step", "epoch", or "reading" for a log that has no counter.
    step_unit: str
    total_steps: int | None
    eta_s: float | None
    started: float | None
    # How long nothing has been written.
    quiet_s: float
    # How long ago the last step came. None where other output follows it in a plain log that was just opened.
    step_age_s: float | None
    # For each kind of trouble, whether this log can show it.
    can_show: dict[str, bool]
    attempts: int
    steps_lost: int
    goodput: float | None
    # Every step that has a reading, with its time.
    progress: Curve
    loss: Curve
    eval_loss: Curve
    headline: Headline | None
    # Such as `val_acc`, where there is no evaluation loss.
    other_evaluation: Headline | None
    tokens: Throughput | None
    # Tokens a second, or else samples, or else steps.
    throughput: Throughput | None
    mfu: Mfu | None
    # VRAM where there is a GPU, and otherwise the processes' RAM.
    memory: Curve
    memory_is_vram: bool
    ranks: tuple[RankView, ...]
    # Those that no rank is known to use, such as the ones that `dmon record` reads.
    other_gpus: tuple[Gpu, ...]
    alerts: tuple[Alert, ...]
    diagnosis: Diagnosis | None
    nan: NanOrigin | None
    checkpoint: SoundCheckpoint | None
    bad_lines: int
    notices: tuple[str, ...]
    span: TimelineSpan
    events: tuple[RunEvent, ...]
    metric_names: tuple[str, ...]
    # The curves that a view has asked for.
    curves: dict[CurveKey, Curve]
    # A sentence on a line that takes much of the time outside training.
    hotspot: str | None = None
    # Only if a view has asked for it.
    profile: Profile | None = None
    # Empty unless the run was joined.
    parts: tuple[RunPart, ...] = ()
    # A sentence on an earlier attempt that failed, after which training began again from the start.
    abandoned: str | None = None

    @property
    def own_headline(self) -> Headline | None:
        """The headline where it is not the training loss, which has its own place on the screen."""
        return None if self.headline is None or self.headline.is_loss else self.headline

    def ranked_curve(self, name: str) -> Curve:
        """That of any metric by which runs can be ranked. Empty where this run lacks it."""
        own = (self.other_evaluation, self.headline and self.headline.default, self.headline)
        curves = {names.LOSS: self.loss, names.EVAL_LOSS: self.eval_loss}
        return (curves | {each.name: each.curve for each in own if each}).get(name, EMPTY_CURVE)

    @property
    def failed_without_cause(self) -> bool:
        return self.state == "failed" and self.diagnosis is None

    @property
    def open_alerts(self) -> list[Alert]:
        return [alert for alert in self.alerts if alert.end_step is None]

    @property
    def notes(self) -> list[RunEvent]:
        """How the job differs from one process, and what was joined. They say nothing of its health."""
        return [event for event in self.events if event.kind == "note"]
