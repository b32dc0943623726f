"""One rank that a launcher has started: runs the script, and records how it ended."""

import faulthandler
import json
import os
import signal
import sys
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from harness.collectives import open_group
from harness.errors import Refusal, notify
from harness.jsonl.writer import LogWriter
from harness.observe import recorder as recorders
from harness.observe.heartbeat import HeartbeatProbe
from harness.patching import before_os_exit, unless_forked
from harness.rank import script
from harness.rank_config import (
    CONFIG_VARIABLE,
    EXIT_REFUSED,
    EXIT_REQUEUE,
    STACK_SIGNAL,
    RankConfig,
    RankMessage,
)
from harness.rank_info import RankInfo
from harness.signals import StopSignals, die_of, set_handler


class RankRunner:
    """Writes the `start` record when it is made, before torch is imported."""

    def __init__(self, config: RankConfig, command: list[str]) -> None:
        self._config, self._command, self._has_ended = config, command, False
        self.finish: Callable[[bool], None] = lambda succeeded: None  # Called when the script has ended.
        log = LogWriter()
        if config.log_every > 1:
            from harness.observe.thinning.writer import ThinningWriter

            log = ThinningWriter(config.log_every)
        self._recorder = recorders.current = recorders.Recorder(["-m"] * config.is_module + command, log)
        self._recorder.start(
            config.rank,
            Path(config.run_dir),
            config.last_step,
            partial(config.send, RankMessage.DISK_ERROR),
            attempt=config.attempt,
            local_rank=config.rank.local_rank,
            launcher=config.rank.launcher or "harness",
            total_steps=config.total_steps,
        )
        messages = {True: RankMessage.MADE_PROGRESS, False: RankMessage.ALIVE}
        self._parent: Any = None
        HeartbeatProbe(self._recorder, lambda moved: config.send(messages[self._tell("tick") or moved]))
        self._recorder.ensure_started = partial(self._tell, "before_training")
        os.register_at_fork(before=lambda: config.handover and import_module("harness.follow.forks").follow())
        self._end = unless_forked(self._write_end)
        self._signals = StopSignals(config.send, before_dying=lambda: self._end(None))
        self._signals.install()
        before_os_exit(self._end)

    @cached_property
    def context(self) -> Any:
        from harness.context import RankContext

        return RankContext(self._config, self._recorder, self._loop, self._signals)

    def _tell(self, event: str, *args: Any) -> bool:
        """Calls a method of `ScriptProcess`, once the script has started ranks itself."""
        config, has_peers = self._config, (open_group() or (0, 0))[1] > self._config.rank.world_size
        if not self._parent and config.handover and (has_peers or Path(config.handover).exists()):
            self._parent = import_module("harness.follow.handover").ScriptProcess(self._recorder, config)
        return bool(self._parent and getattr(self._parent, event)(*args))

    def run(self) -> int:
        """Run the script, and give its exit code."""
        global current
        current = self
        code = 0
        error: BaseException | None = None
        try:
            self._run_script()
        except SystemExit as leaving:
            code, error = _exit_code(leaving), leaving if isinstance(leaving.code, str) else None
        except Refusal as refusal:
            code, error = EXIT_REFUSED, refusal
            notify(str(refusal))
            self._config.send(RankMessage.REFUSED)
        except KeyboardInterrupt as interrupt:
            code, self._signals.received = 128 + signal.SIGINT, signal.SIGINT
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second must not cut the log short.
            import_module("harness.tracebacks").show(interrupt)
        except BaseException as uncaught:
            code, error = 1, uncaught
            import_module("harness.tracebacks").show(uncaught)
        self._end(code, error)
        if self._signals.received:  # Python drops its handlers as it exits, and a duplicate may come then.
            set_handler(self._signals.received, signal.SIG_IGN)
        return code

    def _run_script(self) -> None:
        self._install_parts()
        finish, succeeded = unless_forked(lambda succeeded: self.finish(succeeded)), False
        try:
            script.run(self._command, self._config.is_module)
            succeeded = True
        except SystemExit as leaving:
            succeeded = leaving.code in (None, 0)
            raise
        finally:
            finish(succeeded)

    def _install_parts(self) -> None:
        """Imports torch."""
        from harness.observe.loop import TrainingLoop
        from harness.rank import rendezvous

        config = self._config
        rendezvous.install(config.rank)
        self._loop = TrainingLoop(self._recorder, config.ranks_per_batch, config.total_steps is None)
        self._loop.install()
        if config.rank.rank:
            self._loop.nan.say = partial(config.send, RankMessage.SAY)
        if config.stop_on_nan:
            self._loop.nan.stop_on_nan(partial(config.send, RankMessage.STOPPED_ON_NAN))
        if not config.observe:
            from harness.rank import parts

            self.finish = parts.install(self.context, self._command)
        elif config.seed is not None:
            from harness import rng

            rng.seed_all(config.seed)

    def _write_end(self, code: int | None, error: BaseException | None = None) -> None:
        """With no code, the process is about to die of a signal."""
        if self._has_ended:
            return
        self._has_ended = self._signals.is_held = True
        received = self._signals.received
        if code is not None:
            self._config.send(RankMessage.ENDED, code)
        # A script may well handle SIGUSR1 and train on, so that signal alone does not make it a stop.
        is_stopped = code in (None, EXIT_REQUEUE) or received in (signal.SIGTERM, signal.SIGINT)
        is_stopped = (is_stopped or self._signals.is_obeyed) and not isinstance(error, Refusal)
        status = "stopped" if is_stopped else "failed" if code else "finished"
        self._tell("before_end", status)
        self._recorder.end(status, code, received.name if received else None, error)
        self._signals.is_held = False


# None under plain `python`, and in a forked process.
current: RankRunner | None = None
os.register_at_fork(after_in_child=lambda: globals().update(current=None))


def _exit_code(leaving: SystemExit) -> int:
    if leaving.code is None or isinstance(leaving.code, int):
        return (leaving.code or 0) % 256
    print(leaving.code, file=sys.stderr)
    return 1


def main() -> int:
    # No child of the script inherits the variable or its descriptors.
    fields = json.loads(os.environ.pop(CONFIG_VARIABLE))
    config = RankConfig(**fields | {"rank": RankInfo(**fields["rank"])})
    for fd in (config.messages_fd, config.stack_fd):
        os.set_inheritable(fd, False)
        os.set_blocking(fd, False)
    if os.getppid() != config.launcher_pid:  # It was killed before it could start its reaper.
        die_of(signal.SIGTERM)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, config.stack_fd, all_threads=False)
    return RankRunner(config, sys.argv[1:]).run()
