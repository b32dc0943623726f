"""One Python process under a followed command, from its import of torch until it proves to be a rank.

Uses torch's private `distributed_c10d.rendezvous`, which `init_process_group` calls before it waits.
"""

import os
import sys
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import patching
from harness.collectives import open_group
from harness.follow import early_failure, folders, forks, handover, nvml, parents, ray_train
from harness.follow.sidecar_link import SidecarLink
from harness.follow.starting import StartupLog
from harness.follow_settings import SETTINGS_VARIABLE, STOPPED_SUFFIX, Settings
from harness.imports import when_imported
from harness.jsonl.writer import LogWriter
from harness.observe import recorder as recorders
from harness.observe.attach import Attachment
from harness.observe.heartbeat import HeartbeatProbe
from harness.observe.process_exit import ExitProbe
from harness.observe.recorder import Recorder
from harness.patching import Function, around, probe
from harness.rank_config import EXIT_NAN
from harness.rank_info import RankInfo

_startup: StartupLog | None = None
_current: "FollowedProcess | None" = None
_began = time.monotonic()


def before_torch() -> None:
    """The import itself may take minutes on a busy file server."""
    global _startup
    settings, is_restart = Settings.read(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    # torchrun cannot be told not to restart, so its restarts end here, and leave the run as it is.
    if is_restart and settings.stop_on_nan and settings.marked_runs("stopped"):
        os._exit(EXIT_NAN)
    if settings.harness_run is None and recorders.current is None:
        _startup = StartupLog(settings, parents.given_rank())


def after_torch() -> None:
    global _current
    torch = sys.modules["torch"]
    if torch.__version__ < "2.6":
        if _startup:
            _startup.stop()
        raise ImportError(f"it needs torch 2.6 or newer, and this is {torch.__version__}")
    settings = Settings.read()
    if recorders.current is None:
        _current = FollowedProcess(settings)
        forks.follow()
    elif settings.harness_run is None:
        # The script has called `harness.attach()`, which writes the log. Its launcher must stop waiting.
        with suppress(OSError):
            (folder := folders.expected(settings)).mkdir(parents=True, exist_ok=True)
            settings.mark(folder, "trained")
        if settings.stop_on_nan:
            _stop_attached_on_nan()


def _stop_attached_on_nan() -> None:
    """`attach` is importing torch, and has yet to make its loop."""
    from harness.observe.loop import TrainingLoop

    @around(TrainingLoop, "install")
    def install(original: Function, loop: TrainingLoop) -> None:
        original(loop)
        loop.nan.stop_on_nan(lambda: None)


def follow_forked() -> None:
    """The patches that a rank's child inherits are off, so it gets new ones."""
    global _current
    if recorders.current is None and SETTINGS_VARIABLE in os.environ:
        _current = FollowedProcess(Settings.read())


def at_exit() -> None:
    if _current:
        _current.at_exit()


class LateExitProbe(ExitProbe):
    """Ends the log after the script's own exit handlers, since one of those may hang or crash."""

    def _at_exit(self) -> None:
        pass

    def after_handlers(self) -> None:
        super()._at_exit()


class FollowedProcess(Attachment):
    """It becomes a rank when it trains, joins a group of several, or fails where a rank was expected."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._url: str | None = None
        self._group: tuple[int, int] | None = None
        self._sidecar: SidecarLink | None = None
        self._has_trained = False
        recorders.current = Recorder(sys.argv, LogWriter())
        super().__init__(recorders.current, Path(settings.log_dir), settings.name)

    def _begin(self) -> None:
        """A launcher's signals and exit stay untouched, so the exit probe waits for `_ensure_started`."""
        self._install()
        if self._loop and self._settings.stop_on_nan:
            self._loop.nan.stop_on_nan(self._on_nan_stop)
        self._recorder.ensure_started = self._on_training
        self._exit = self._late_exit = LateExitProbe(self._end)
        self.at_exit = patching.unless_forked(self._at_exit)
        # The observer's threads are the cause, and they hold nothing that a child needs.
        warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)
        os.register_at_fork(after_in_child=self._after_fork)
        lend_pynvml = partial(nvml.lend, self._settings.pynvml)
        when_imported({ray_train.MODULE: partial(ray_train.follow, self._end), nvml.MODULE: lend_pynvml})
        if (dist := sys.modules["torch.distributed"]).is_available():
            around(dist.distributed_c10d, "rendezvous")(self._rendezvous)
        if group := open_group():
            self._on_group(group)

    def _on_nan_stop(self) -> None:
        if self._settings.harness_run:
            Path(self._settings.scratch + STOPPED_SUFFIX).touch()
        elif self._is_logging:
            self._settings.mark(self._recorder.path.parent, "stopped")

    def _after_fork(self) -> None:
        """The child of a process that is no rank may become one, with the patches that it has inherited."""
        global _startup
        _startup = None
        if _current is self and not self._has_tried:
            patching.forks -= 1
            recorders.current = self._recorder

    def _rendezvous(self, original: Function, url: str, rank: int = -1, size: int = -1, **kw: Any) -> Any:
        self._url = url
        with suppress(KeyError, TypeError, ValueError):  # torch is about to say what is wrong.
            group = (
                int(os.environ["RANK"]) if rank < 0 else rank,
                int(os.environ["WORLD_SIZE"]) if size < 0 else size,
            )
            # Another kind of URL may hold both numbers itself.
            if 0 <= group[0] < group[1] and (url.startswith("env:") or group == (rank, size)):
                self._on_group(group)
        return original(url, rank, size, **kw)

    def _update_default_pg(self, original: Function, group: Any) -> None:
        original(group)
        if group is not None:
            self._on_group((group.rank(), group.size()))

    def _on_group(self, group: tuple[int, int]) -> None:
        self._group = group
        # Under the harness, the script's own process is the rank until another one trains.
        if group[1] > 1 and self._settings.harness_run is None and not self._has_tried:
            # A group that follows the training is as often an evaluation's.
            is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
            if is_restart or not self._settings.marked_runs("trained"):
                self._ensure_started()

    def _on_training(self) -> None:
        # A data set may run a backward pass of its own.
        if sys.modules["torch.utils.data"].get_worker_info() is None:
            self._ensure_started()
            if self._is_logging and not self._has_trained:
                self._has_trained = True
                self._settings.mark(self._recorder.path.parent, "trained")

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        if self._has_tried:
            self._late_exit.after_handlers()
        elif isinstance(error, Exception) and early_failure.is_a_ranks(self._settings):
            self._ensure_started()
            self._end("failed", 1, None, error)

    def _ensure_started(self) -> None:
        if not self._has_tried:
            self._exit.install()
            for name in ("execv", "execve"):
                around(os, name)(self._exec)
        super()._ensure_started()
        if not (self._is_logging or self._has_trained):
            self._has_trained = True
            self._settings.claim_the_line()  # A warning has said why nothing is logged.

    def _exec(self, original: Function, program: Any, *args: Any, **kwargs: Any) -> None:
        """The next program is followed by itself."""
        if os.access(program, os.X_OK):
            self._end("finished", 0, None, None)
        original(program, *args, **kwargs)

    def _find_rank(self) -> RankInfo:
        given = parents.given_rank()
        if (group := open_group() or self._group) is None:
            return given or RankInfo()
        return replace(given or RankInfo(), rank=group[0], world_size=group[1])

    def _find_folder(self, rank: RankInfo) -> Path:
        if self._group is not None and handover.take(self._settings):
            return Path(str(self._settings.harness_run))
        folder = folders.join(self._settings, rank, self._url, time.monotonic() - _began)
        self._settings.mark(folder, "started")
        return folder

    def _open_log(self, rank: RankInfo, run_dir: Path, step: int) -> None:
        restarts, limit = (
            int(os.getenv(f"TORCHELASTIC_{name}", 0)) for name in ("RESTART_COUNT", "MAX_RESTARTS")
        )
        fields = {
            "launcher": rank.launcher,
            "attempt": restarts or None,
            "may_restart": restarts < limit or None,
            "waited_s": round(time.monotonic() - _began, 1),
        }
        if takes_over := str(run_dir) == self._settings.harness_run:
            fields |= {"attempt": self._settings.attempt, "supersedes": True}
        self._recorder.start(rank, run_dir, step, self._warn_of_disk, **fields)
        # The harness's launcher keeps the output of the script's process, and so of its first rank.
        self._sidecar = _start_sidecar(run_dir, rank.rank, copies_output=not (takes_over and rank.rank == 0))
        HeartbeatProbe(self._recorder, self._sidecar.on_tick if self._sidecar else lambda _: None)
        if _startup:
            _startup.stop()

    def _end(self, status: str, code: int | None, signal: str | None, error: BaseException | None) -> None:
        if self._is_logging:
            self._is_logging = False
            # Python tells nobody the code of a SystemExit, but the sidecar sees the process's.
            is_known = code is not None or signal is not None or self._sidecar is None
            if self._sidecar:
                self._sidecar.finish(has_end_record=is_known)
            self._recorder.end(status if is_known else "", code, signal, error)


_start_sidecar = probe("output")(SidecarLink)
