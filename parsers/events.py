"""What a log can say, whatever its format. Parsers make these events and `dmon` builds a run from them."""

from typing import Annotated, Any, Literal, Protocol, TypeAlias

import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Count: TypeAlias = Annotated[int, Meta(ge=0, lt=1 << 62)]
# A length of time. The bounds keep NaN and damaged numbers out of sums.
Amount: TypeAlias = Annotated[float, Meta(ge=0, le=1e15)]

# The columns that every row of readings opens with. A time or a line that the log does not give is NaN.
STEP, TIME, LINE = 0, 1, 2
FIRST_VALUE = 3

# Larger than any job yet run, and small enough that a damaged rank number cannot exhaust memory.
MAX_RANKS = 1 << 20

StepUnit: TypeAlias = Literal["step", "epoch", "sample", "reading"]
Outcome: TypeAlias = Literal["finished", "failed", "stopped"]


class Readings(Struct, frozen=True):
    """Numbers as columns: each row holds step, Unix time, line number, then one value for each name.

    A row has a value for every name, so NaN among the values is a NaN that the job really logged.
    Within an attempt, the last row for a step and a name wins. See `parsers.names` for the names
    that have a meaning.
    """

    rank: int | None
    names: tuple[str, ...]
    rows: Floats


class Facts(Struct, frozen=True, kw_only=True):
    """What a log says of the whole job. A field that is set replaces the earlier value."""

    format: str | None = None
    world_size: int | None = None
    total_steps: int | None = None
    # True where that may be the length of one epoch, so that reaching it does not end the job.
    total_is_doubtful: bool | None = None
    job_id: str | None = None
    # What the STEP column counts. With "reading", the log has no counter and rows are only numbered.
    step_unit: StepUnit | None = None
    outcome: Outcome | None = None
    # The line of a text log that states the outcome: its number, and its text.
    outcome_line: int | None = None
    outcome_text: str | None = None
    # True where the program stopped itself as it was told to at its start, as after a set time.
    outcome_is_planned: bool | None = None
    # The readings that are printed with a percent sign.
    in_percent: frozenset[str] | None = None
    # Those that a Trainer's state holds.
    settings: dict[str, Any] | None = None


def stated(record: Struct) -> dict[str, Any]:
    """The fields that are set."""
    return {name: value for name, value in structs.asdict(record).items() if value is not None}


class RankSeen(Struct, frozen=True):
    """A text log shows that a rank exists, and perhaps where."""

    rank: int
    host: str | None = None


class Resumed(Struct, frozen=True):
    """A text log starts a new attempt, which replaces earlier readings from its first step on."""

    line: int | None = None
    # That of the checkpoint, if the log says where it resumes.
    step: int | None = None


class PrintedSave(Struct, frozen=True):
    """A text log says that the job has saved a checkpoint, or has begun to."""

    step: int
    path: str
    is_done: bool
    line: int


class Reparse(Struct, frozen=True):
    """What earlier lines mean has changed: drop their events, rewind the parser and feed it again."""


class Damaged(Struct, frozen=True):
    """Records of a structured log that could not be read."""

    count: int


class Notice(Struct, frozen=True):
    """A warning about how the log was read, worded to follow the file's name. A parser may repeat it."""

    text: str


class Record(Struct, tag_field="event", kw_only=True):
    """One line of the harness's format. The fields are those of docs/log-format.md."""

    time: float
    # Not part of the format: the parser fills it in, for evidence.
    line: int = 0


class Start(Record, tag="start", kw_only=True):
    """A rank begins an attempt."""

    v: int
    rank: int
    world_size: int
    host: str
    pid: int
    attempt: int | None = None
    local_rank: int | None = None
    dp_rank: int | None = None
    device: str | None = None
    gpu_uuid: str | None = None
    launcher: str | None = None
    job_id: str | int | None = None
    argv: list[str] | None = None
    total_steps: int | None = None
    # It keeps one step's record in this many, and may leave this long between two readings of its GPU.
    log_every: int | None = None
    gpu_every_s: float | None = None
    # How long the process ran before it was known to be a rank.
    waited_s: float | None = None
    # torchrun starts the ranks again if this attempt fails.
    may_restart: bool | None = None
    # It takes the place of the file's last start, in the same attempt.
    supersedes: bool | None = None


class Info(Record, tag="info", kw_only=True):
    """What a rank learns only once its script runs."""

    total_steps: int | None = None
    dp_rank: int | None = None
    # False where the harness cannot tell which ranks share a batch.
    dp_known: bool | None = None
    device: str | None = None
    gpu_uuid: str | None = None
    # The size of its GPU, as torch gives it.
    gpu_total_bytes: float | None = None
    # For the MFU. The FLOPs are this rank's own, or with the scope "model", those of all that share a batch.
    gpu_name: str | None = None
    flops_per_token: float | None = None
    flops_scope: str | None = None
    precision: str | None = None
    # Before a thinned log's first step record: when the first step ended, and how long the latest took.
    first_step_at: float | None = None
    step_s: float | None = None
    # Settings that are new or have changed.
    config: dict[str, Any] | None = None


class Gpu(Record, tag="gpu", kw_only=True):
    """One reading of a GPU."""

    index: int
    host: str | None = None
    uuid: str | None = None
    name: str | None = None
    used_bytes: float | None = None
    total_bytes: float | None = None
    util_pct: float | None = None
    temp_c: float | None = None
    power_w: float | None = None
    ecc_errors: float | None = None
    throttle: list[str] | None = None
    partition: str | None = None


class OutOfMemory(Struct, frozen=True, kw_only=True):
    """An allocation that failed, and how the steps before it went."""

    requested_bytes: Count
    allowed_bytes: Count | None = None
    # Unused, in segments that are partly in use. Expandable segments have none of it.
    fragmented_bytes: Count | None = None
    # Before the first step: what weights, gradients and optimizer state would come to.
    full_state_bytes: Count | None = None
    phase: str | None = None
    # How many steps this process has done, and the bytes allocated at the ends of some.
    steps: Count = 0
    kept: tuple[tuple[Count, Count], ...] = ()
    # The tokens or elements in the model's input: now, as a median, and in the largest that was trained on.
    batch: Count | None = None
    usual_batch: Count | None = None
    largest_batch: Count | None = None
    # The forward passes that wait for a backward pass, and the most that one has reached.
    passes: Count = 0
    most_passes: Count = 0


class Memory(Record, tag="memory", kw_only=True):
    """What fills a rank's GPU, after a step or at an error."""

    step: int
    total_bytes: Annotated[int, Meta(gt=0, lt=1 << 62)]
    free_bytes: Count
    weights_bytes: Count
    gradients_bytes: Count
    optimizer_bytes: Count
    rest_bytes: Count
    unused_bytes: Count
    context_bytes: Count | None = None
    others_bytes: Count | None = None
    # The pid and the bytes of each other process.
    others: tuple[tuple[int, Count], ...] = ()
    activations_bytes: Count | None = None
    error: OutOfMemory | None = None


class Beat(Record, tag="beat", kw_only=True):
    """A rank's heartbeat, which is written also while no step ends."""

    step: int
    phase: str | None = None
    collectives: int | None = None
    stack: str | None = None
    out_bytes: int | None = None
    # Whether the rank has done work since its last beat, though no step may have ended.
    moving: bool | None = None
    # What it was last seen doing while training stood still: "output", "disk", "network" or "child".
    activity: str | None = None
    # "busy", "waiting" or "idle". For a GPU that waits for other ranks: where that collective was launched.
    gpu_state: str | None = None
    wait_stack: str | None = None
    # In a thinned log: the next beat may take this long, or all other fields are those of the beat before.
    next_s: float | None = None
    same: bool | None = None


class ProfiledSource(Struct, array_like=True, frozen=True, gc=False):
    """A line of the user's code, and the number by which this process's `profile` records name it."""

    number: int
    file: str
    line: int
    function: str
    text: str = ""
    in_worker: bool = False
    # The time is that of an operator which ran just before this line.
    is_before: bool = False


class ProfiledLine(Struct, array_like=True, frozen=True, gc=False):
    """The samples of one line in one phase. With no source, those of all the lines that are not listed."""

    source: int | None
    phase: str
    ms: Amount
    gpu_busy_ms: Amount = 0
    gpu_wait_ms: Amount = 0


class Recompile(Struct, array_like=True, frozen=True, gc=False):
    """A function that torch.compile has compiled this many times so far."""

    file: str
    line: int
    function: str
    times: int
    reason: str | None = None


class ProfileRecord(Record, tag="profile", kw_only=True):
    """Where the time of the `steps` steps up to `step` went."""

    step: int
    steps: Annotated[int, Meta(ge=1, le=1 << 53)]
    # Seconds by phase, on the host's clock and on the GPU's.
    host_s: dict[str, Amount]
    gpu_s: dict[str, Amount] | None = None
    gpu_idle: Annotated[float, Meta(ge=0, le=1)] | None = None
    # It is the process's first step. A CUDA graph has run forward or backward passes.
    first: bool = False
    graphs: bool = False
    samples: int = 0
    sources: tuple[ProfiledSource, ...] = ()
    lines: tuple[ProfiledLine, ...] = ()
    recompiled: tuple[Recompile, ...] = ()


class Checkpoint(Record, tag="checkpoint", kw_only=True):
    """A checkpoint was saved."""

    step: int
    path: str
    # Whether it holds a model's weights, and whether its tensors are finite.
    weights: bool | None = None
    finite: bool | None = None
    # The file's, where the writer has seen it on its disk.
    inode: int | None = None
    mtime: float | None = None


class CheckpointMoved(Record, tag="checkpoint_moved", kw_only=True):
    """What was saved to `path` at `saved_step` has been renamed, or without `to` removed."""

    step: int
    saved_step: int
    path: str
    to: str | None = None


class NonFinite(Record, tag="nonfinite", kw_only=True):
    """A rank's first step of several whose loss or gradients are not finite."""

    step: int
    loss: float | None = None
    grad_norm: float | None = None
    loss_scale: float | None = None
    indices: list[int | str] | None = None
    # The step, the gradient norm and the loss scale of each of the steps before it.
    before: list[tuple[int, float | None, float | None]] | None = None
    # With `--stop-on-nan`: what was seen, whether it arose on this rank, and what running it again has shown.
    stopped: str | None = None
    origin: bool | None = None
    module: str | None = None
    detail: str | None = None
    saved: str | None = None
    repeated: bool | None = None
    # "spoiled" or "unknown", where the update before may be at fault, and that update's samples.
    weights: str | None = None
    indices_before: list[int | str] | None = None
    # Where a loss scaler has skipped this step and the next few: each of those, and its loss scale.
    skipped: list[tuple[int, float | None]] | None = None


class UnfinishedStep(NonFinite, tag="unfinished_step", kw_only=True):
    """The step that a rank was in when it failed, for whatever reason."""


class CheckpointFailed(Record, tag="checkpoint_failed", kw_only=True):
    """A checkpoint was due, and was not saved."""

    step: int
    path: str
    error: str | None = None


class Note(Record, tag="note", kw_only=True):
    """One line on how the job differs from one process."""

    step: int
    message: str


class Error(Struct, frozen=True):
    """The exception that ended a rank."""

    type: str = ""
    message: str = ""
    traceback: str = ""


class End(Record, tag="end", kw_only=True):
    """A rank's own record of how it ended."""

    status: Outcome
    exit_code: int | None = None
    error: Error | None = None
    signal: str | int | None = None


class Launch(Record, tag="launch", kw_only=True):
    """The launcher's first record."""

    v: int
    host: str
    pid: int
    pid_started: float | None = None
    max_restarts: int | None = None


class Exit(Record, tag="exit", kw_only=True):
    """The launcher saw a rank end."""

    rank: int
    exit_code: int | None = None
    signal: str | int | None = None
    attempt: int | None = None
    # True where the launcher itself ended the rank, so that the rank is not the cause.
    by_launcher: bool | None = None
    # The rank ended abruptly, and its exit status could not be read.
    unexplained: bool | None = None


class LauncherNote(Record, kw_only=True):
    """What a launcher saw or did in an attempt."""

    attempt: int | None = None


class Stall(LauncherNote, tag="stall", kw_only=True):
    """A rank's heartbeat thread does not run, and this is how it looks from outside."""

    rank: int
    state: str | None = None
    stack: str | None = None
    # For how long it has not run.
    silent_s: float | None = None


class Starting(LauncherNote, tag="starting", kw_only=True):
    """Where a process under `dmon run` stands, while nothing has trained."""

    # What a launcher has given it, if it should come to train.
    rank: int | None = None
    parent: int | None = None
    stack: str | None = None


class CommandExit(LauncherNote, tag="command_exit", kw_only=True):
    """The command of `dmon run` has failed, or has ended with no rank. A negative code is a signal."""

    exit_code: int | None = None
    error: Error | None = None


class Hang(LauncherNote, tag="hang", kw_only=True):
    """--hang-timeout has passed."""


class Signal(LauncherNote, tag="signal", kw_only=True):
    """The launcher got a signal."""

    signal: str | int | None = None


class Restart(LauncherNote, tag="restart", kw_only=True):
    """The launcher is about to begin `attempt`."""


_OF_RANKS = (
    Start,
    Info,
    Gpu,
    Memory,
    Beat,
    ProfileRecord,
    Checkpoint,
    CheckpointMoved,
    CheckpointFailed,
    NonFinite,
    UnfinishedStep,
    Note,
    End,
)
RECORDS = (*_OF_RANKS, Launch, Exit, Stall, Starting, CommandExit, Hang, Signal, Restart)
Event: TypeAlias = Readings | Facts | RankSeen | Resumed | PrintedSave | Reparse | Damaged | Notice | Record


class Unreadable(Exception):
    """The log cannot be read at all. The message says why, and follows the file's name in a sentence."""


class Parser(Protocol):
    """Reads one file. How its bytes are split into chunks never changes the result."""

    def feed(self, data: bytes) -> list[Event]:
        """The events of the lines that `data` completes. A half-written line waits for its rest."""

    def finish(self) -> list[Event]:
        """The events of what still waits, when no more bytes will be read."""

    def rewind(self) -> None:
        """Expect the same file again from its first byte, keeping what was learned about its format."""
