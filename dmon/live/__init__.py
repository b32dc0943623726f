"""Keeps runs up to date on a background thread, so that the screen never waits for a file."""

from dmon.live.monitor import STUCK_S, Monitor
from dmon.live.playback import Playback
from dmon.live.values import ReplayOptions, Update, ViewRequest
from dmon.model.timeline import Timeline
from dmon.slurm.jobs import SlurmJob
