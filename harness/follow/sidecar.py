"""A small process beside each followed rank, which does for it what the harness's launcher would.

It copies the rank's output, asks for the stack of one that holds the GIL, and logs a death that the rank
could not log itself. A thread of the rank's would lose the last lines of a crash.
"""

import fcntl
import json
import os
import select
import signal
import socket
import termios
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.follow import node_log
from harness.jsonl.writer import LogWriter
from harness.launch import process_state
from harness.launch.output import CHUNK_BYTES, READS_AFTER_END, OutputFile
from harness.launch.process_state import ANSWER_S, STALL_S
from harness.launch.signal_queue import name_of
from harness.rank_config import STACK_SIGNAL

# From the rank: its heartbeat thread runs; it has an `end` record; it is exiting with an unknown code.
ALIVE, ENDED, ENDING = b"a", b"e", b"x"
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)


@dataclass
class SidecarConfig:
    """The first line on the link, as JSON. The descriptors are inherited."""

    run_dir: str
    rank: int
    pid: int
    began: float
    stacks: int
    # Each pipe's reading end, and the console that it leads to.
    pipes: Sequence[tuple[int, int]]
    secrets: list[str]


class Sidecar:
    """Runs until the rank, and any child that shares its output, has ended."""

    def __init__(self, config: SidecarConfig, link: socket.socket) -> None:
        self._config, self._link = config, link
        self._consoles = dict(config.pipes)
        self._output = OutputFile(
            Path(config.run_dir, f"rank{config.rank}.out"), config.secrets, lambda _: None
        )
        self._log: LogWriter | None = None
        self._last_message, self._heard_at = ALIVE, time.monotonic()
        self._asked_at: float | None = None
        self._dump = b""
        self._status = process_state.ExitStatus(config.pid)

    def run(self) -> None:
        sources = [self._link.fileno(), self._config.stacks, *self._consoles]
        poller = select.poll()
        for fd in sources:
            poller.register(fd, select.POLLIN)
        while sources:
            ready = dict(poller.poll(ANSWER_S * 1000))
            for fd in [fd for fd in sources if fd in ready]:
                if not (self._hear() if fd == self._link.fileno() else self._copy(fd)):
                    sources.remove(fd)
                    poller.unregister(fd)
            if self._link.fileno() in sources and self._last_message == ALIVE:
                self._check_stall()
            self._follow_window_size()
        self._output.close()
        if self._log:
            self._log.close()

    def _hear(self) -> bool:
        """False once the rank's process has ended."""
        try:
            messages = self._link.recv(CHUNK_BYTES)
        except OSError:
            messages = b""
        if not messages:
            self._log_death(self._status.read())
            return False
        self._heard_at = time.monotonic()
        if last := messages.replace(ALIVE, b"")[-1:]:
            self._last_message = last
            self._drain()
            with suppress(OSError):
                self._link.send(last)
        return True

    def _copy(self, fd: int) -> bool:
        try:
            data = os.read(fd, CHUNK_BYTES) if process_state.has_input(fd) else None
        except OSError:  # How a terminal says that its other end is closed.
            return False
        if data and fd == self._config.stacks and self._asked_at is not None:
            self._dump += data
        elif data:
            self._output.keep(data, self._consoles.get(fd))
        return data != b""

    def _drain(self) -> None:
        for fd in (*self._consoles, self._config.stacks):
            for _ in range(READS_AFTER_END):
                if not (process_state.has_input(fd) and self._copy(fd)):
                    break

    def _check_stall(self) -> None:
        now, pid = time.monotonic(), self._config.pid
        if self._asked_at is None and now - self._heard_at >= STALL_S:
            # A console that has blocked this process may have kept it from reading the link.
            if not process_state.has_input(self._link.fileno()):
                self._asked_at, self._dump = now, b""
                if process_state.is_safe_to_signal(pid, STACK_SIGNAL):
                    with suppress(OSError):
                        os.kill(pid, STACK_SIGNAL)
        elif self._asked_at is not None and now - self._asked_at >= ANSWER_S:
            self._write("stall", state=process_state.state(pid), stack=process_state.stack_in(self._dump))
            self._asked_at, self._heard_at = None, now

    def _follow_window_size(self) -> None:
        for reader, console in self._consoles.items():
            if os.isatty(reader):
                with suppress(OSError):
                    fcntl.ioctl(
                        reader, termios.TIOCSWINSZ, fcntl.ioctl(console, termios.TIOCGWINSZ, bytes(8))
                    )

    def _log_death(self, code: int | None) -> None:
        # A rank can still crash in a library's clean-up, after its `end` record.
        if self._last_message == ENDED and -(code or 0) not in CRASHES:
            return
        if code == 0 and not self._has_ended_within(ANSWER_S):
            return  # The rank has closed its descriptors.
        if code is None and self._last_message == ENDING:
            # No other process writes the rank's file any more.
            log, path = LogWriter(), Path(self._config.run_dir, f"rank{self._config.rank}.jsonl")
            log.open(path, lambda reason: None, "end", status="stopped")
            log.close()
        elif code is None or code >= 0:
            self._write("exit", exit_code=code, unexplained=code is None or None)
        else:
            self._write("exit", signal=name_of(-code))

    def _has_ended_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while process_state.state(self._config.pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        return process_state.state(self._config.pid) is None

    def _write(self, event: str, **fields: object) -> None:
        config = self._config
        if self._log is None:
            path = node_log.path_of(Path(config.run_dir), f"rank{config.rank}")
            self._log = node_log.open_at(path, config.began)
        self._log.write_now(event, rank=config.rank, **fields)


def ignore_job_signals() -> None:
    """Slurm signals every process of a job, and much may be left to log after that."""
    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2"):
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)


def main() -> None:
    ignore_job_signals()
    link, line = socket.socket(fileno=0), b""
    while not line.endswith(b"\n") and (more := link.recv(1)):
        line += more
    Sidecar(SidecarConfig(**json.loads(line)), link).run()
