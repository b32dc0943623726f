"""What dmon asks of a node, what the node answers, and the report that the answers add up to."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from dmon.health.stacks import Frame
from dmon.profile.values import SourceLine

# Innermost frame first.
Stack: TypeAlias = tuple[Frame, ...]
# Over all looks: one stack, a loop that never leaves one of the script's functions, or anything else.
Motion: TypeAlias = Literal["still", "loops", "moves", "unknown"]
# What keeps a rank where it is: a collective, its GPU, or its own code.
Place: TypeAlias = Literal["collective", "gpu", "host", "unclear"]

# A rank is watched this long, which covers a whole step of most jobs.
WATCH_S = 3
# A node is given this long to answer. Python alone can take seconds to start from a shared file system.
ANSWER_S = 30.0
# The states of /proc that are findings when they last, in psutil's words.
STOPPED, DISK_WAIT = "stopped", "disk-sleep"


@dataclass(frozen=True)
class Selector:
    """Which of the user's processes on a node belong to the job. Descendants always do."""

    pid: int | None = None
    # Those that write one of these files.
    files: tuple[str, ...] = ()
    # Those of this Slurm job, and of these steps if any are given.
    job: str | None = None
    steps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Look:
    """How long a node may take. With `sample_s`, it sums each rank's time by line for so many seconds."""

    limit_s: float = ANSWER_S
    sample_s: int | None = None


@dataclass(frozen=True)
class Request:
    """The standard input of `python -m dmon.stacks.node`."""

    selector: Selector
    limit_s: float
    # Slurm's name for the node is in the environment, and processes of other nodes are to be left out.
    through_srun: bool = False
    sample_s: int | None = None


@dataclass(frozen=True)
class Worker:
    """A loader worker that is fetching a batch, or is stopped, while its rank waits."""

    pid: int
    state: str | None
    stack: Stack


@dataclass(frozen=True)
class SampledLine:
    """A line's share of a rank's samples, and the parts of that share in which it waits for no other rank."""

    line: SourceLine
    # It surely works, or it does unless its GPU holds it up.
    works: float
    may_work: float


@dataclass(frozen=True)
class Sampled:
    """Where a rank's time went while it was sampled."""

    samples: int
    # The share of the looks that failed.
    missed: float
    on_gpu: bool
    lines: tuple[SampledLine, ...]


@dataclass(frozen=True)
class RankStack:
    """One rank, as several looks showed it."""

    rank: int | None
    host: str
    pid: int
    # The one that most looks showed. Empty if none could be read, and `problem` then says why.
    stack: Stack = ()
    motion: Motion = "unknown"
    place: Place = "unclear"
    # The text of the script's own innermost line.
    source: str | None = None
    problem: str | None = None
    # The process's state if it was the same throughout, and the kernel function in which it sleeps.
    state: str | None = None
    wchan: str | None = None
    gpu_util_pct: float | None = None
    workers: tuple[Worker, ...] = ()
    # From a log: the stack that launched the collective for which the rank's GPU waits.
    launch: Stack = ()
    world_size: int | None = None
    # In place of the stack, for a request with `sample_s`.
    sampled: Sampled | None = None


@dataclass(frozen=True)
class NodeAnswer:
    """The standard output of `python -m dmon.stacks.node`."""

    host: str
    ranks: tuple[RankStack, ...] = ()
    # The ranks that a launcher has started here, and that no process is left of.
    vanished: tuple[int, ...] = ()
    # How to allow ptrace, where it is forbidden.
    ptrace_advice: str | None = None
    # The index and utilisation of each GPU.
    gpus: tuple[tuple[int, float], ...] = ()
    # What leads to other nodes: the pids of `srun` among the processes, and their Slurm job.
    sruns: tuple[int, ...] = ()
    job: str | None = None


@dataclass(frozen=True)
class Answers:
    """What came of asking some nodes."""

    nodes: tuple[NodeAnswer, ...] = ()
    # The nodes that did not answer within `limit_s`, and those that gave an error, with its text.
    silent: tuple[str, ...] = ()
    failed: tuple[tuple[str, str], ...] = ()
    limit_s: float = ANSWER_S
    # Whether all of the job's nodes were asked, so that a rank that none of them has is gone.
    is_whole_job: bool = False


@dataclass(frozen=True)
class Suspect:
    """The rank that the others wait for. Of a process only the host may be known, and of a rank only that."""

    rank: int | None
    host: str | None
    pid: int | None = None


@dataclass(frozen=True)
class StackReport:
    """Where every rank stands."""

    origin: Literal["processes", "log"]
    headline: str
    suspect: Suspect | None
    # Each holds the ranks that have the same stack and state. The odd ones come first.
    groups: tuple[tuple[RankStack, ...], ...]
    # What could not be seen, and why.
    findings: tuple[str, ...] = ()
