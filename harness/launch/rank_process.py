"""One rank's process, as its launcher sees it."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from harness.errors import notify
from harness.follow_settings import STOPPED_SUFFIX
from harness.jsonl.appender import OnError
from harness.launch import process_state
from harness.launch.death_signal import DeathSignal
from harness.launch.output import INHERITED_FDS, Pipe, RankOutput
from harness.launch.signal_queue import name_of
from harness.rank_config import CONFIG_VARIABLE, STACK_SIGNAL, RankConfig, RankMessage


class RankChild:
    """Starts the process, and receives its output, its messages and its stack dumps on pipes."""

    def __init__(
        self, config: RankConfig, command: list[str], env: dict[str, str], on_error: OnError
    ) -> None:
        self.number = config.rank.rank
        # The latest detail of each kind of message.
        self.received: dict[RankMessage, object] = {}
        # When any message last came, and when ENDED did. A rank that died without one counts as the first.
        self.heard_at, self.ended_at = math.inf, -math.inf
        self.by_launcher = False
        self._on_disk_error = on_error
        # Ranks that the script starts itself have no pipe for messages, and leave this file.
        self._stop_mark = Path(config.handover + STOPPED_SUFFIX) if config.handover else None
        self._unread = self._dump = b""
        self.output = RankOutput(Path(config.run_dir, f"rank{self.number}.out"), self.number == 0, on_error)
        self._pipes = Pipe(self._receive), Pipe(self._receive_stack)
        messages_fd, stack_fd = (pipe.writer for pipe in self._pipes)
        config = replace(config, launcher_pid=os.getpid(), messages_fd=messages_fd, stack_fd=stack_fd)
        self.death_signal = DeathSignal()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self.process = subprocess.Popen(
            [sys.executable, *flags, "-u", "-m", "harness", *command],
            env=env | {CONFIG_VARIABLE: json.dumps(asdict(config))},
            stdout=self.output.stdout,
            stderr=self.output.stderr,
            pass_fds=[messages_fd, stack_fd, self.death_signal.theirs.fileno(), *INHERITED_FDS],
            # Its own group: Ctrl-C reaches it once, through the launcher, and its children end with it.
            start_new_session=True,
        )
        self.death_signal.arm(self.process.pid)

    @property
    def code(self) -> int | None:
        """As a shell gives it. Known as soon as the script has ended."""
        if (code := self.process.returncode) is not None:
            return 128 - code if code < 0 else code
        told = self.received.get(RankMessage.ENDED)
        return told if isinstance(told, int) else None

    def has_stopped_on_nan(self) -> bool:
        if self._stop_mark and self._stop_mark.exists():
            self._stop_mark.unlink(missing_ok=True)
            self.received[RankMessage.STOPPED_ON_NAN] = ""
        return RankMessage.STOPPED_ON_NAN in self.received

    @property
    def signal_name(self) -> str | None:
        code = self.process.returncode or 0
        return name_of(-code) if code < 0 else None

    def survives(self, number: int, if_unknown: bool = False) -> bool:
        return process_state.survives(self.process.pid, number, if_unknown)

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def end(self, number: int) -> None:
        """For a signal that the launcher decides on, as opposed to one that it forwards."""
        if self.process.poll() is None:
            self.by_launcher |= not self.code
            self.process.send_signal(number)

    def request_stack(self) -> None:
        """It works while the GIL is held, since faulthandler answers from C."""
        self._dump = b""
        # A script that has called `exec` would die of the signal.
        if self.heard_at < math.inf and self.survives(STACK_SIGNAL, if_unknown=True):
            self.process.send_signal(STACK_SIGNAL)

    def stack(self) -> str | None:
        """The answer to `request_stack`."""
        return process_state.stack_in(self._dump)

    def state(self) -> str | None:
        return process_state.state(self.process.pid)

    def close(self, with_children: bool) -> None:
        if with_children:
            self.signal_group(signal.SIGKILL)
        for each in (self.death_signal, *self._pipes, self.output):
            each.close()

    def _receive(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for name, detail in map(json.loads, lines):
            message, self.heard_at = RankMessage(name), time.monotonic()
            if message is RankMessage.ENDED:
                self.ended_at = self.heard_at
            elif message is RankMessage.DISK_ERROR:
                self._on_disk_error(detail)
            elif message is RankMessage.SAY:
                notify(detail, ends_bar=True)
            self.received[message] = detail

    def _receive_stack(self, data: bytes) -> None:
        self._dump += data
