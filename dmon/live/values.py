"""What the screen asks of the monitor, and what the monitor posts to it."""

from dataclasses import dataclass

from dmon.leaderboard import Leaderboard, Result
from dmon.live.playback import Playback
from dmon.output.files import OutputFile
from dmon.profile.values import ProfileRequest
from dmon.slurm.jobs import SlurmJob
from dmon.snapshot import CurveKey, RunEvent, Snapshot


@dataclass(frozen=True)
class ViewRequest:
    """What the screen shows, beyond the run's snapshot."""

    curves: tuple[CurveKey, ...] = ()
    output: bool = False
    listing: bool = False
    profile: ProfileRequest | None = None


@dataclass(frozen=True)
class ReplayOptions:
    """How a replay begins: its speed, and the step at which it is paused."""

    speed: float | None = None
    at_step: int | None = None


@dataclass(frozen=True)
class Update:
    """All that the monitor posts to the screen after one tick."""

    run: Snapshot | None = None
    # Why there is no run, or something to say about the set of runs.
    message: str | None = None
    # The share that has been read, while `run` is only a preview.
    loading: float | None = None
    playback: Playback | None = None
    overlay: tuple[Snapshot, ...] = ()
    listing: tuple[Result, ...] = ()
    # How many candidates the listing has still to read.
    unlisted: int = 0
    outputs: tuple[OutputFile, ...] = ()
    # The whole run's, also those that a replay has not reached.
    all_events: tuple[RunEvent, ...] = ()
    job: SlurmJob | None = None
    # `--job` has turned out to name several tasks, of which `run` is only one.
    is_array: bool = False
    # Of `run` and `overlay`, in that order. None where nothing is overlaid.
    overlay_board: Leaderboard | None = None
    has_other_runs: bool = False
    # For a job whose ranks are read in rounds: the step at which all were last read. `run.step` may be later.
    all_read_at: int | None = None
