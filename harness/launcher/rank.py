"""One rank's process, as its launcher sees it."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.launcher.output import INHERITED_FDS, Output, Pipe
from harness.link import STACK_SIGNAL, Note, Ticket, read_note
from harness.script import is_harness_frame

DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Rank:
    def __init__(self, ticket: Ticket, env: dict[str, str], on_disk_error: Callable[[str], None]) -> None:
        self.number = ticket.placement.rank
        self.notes: dict[Note, object] = {}
        self.heard_at: dict[Note, float] = {}
        self.by_launcher = False
        self._on_disk_error = on_disk_error
        self._unread = self._dump = b""
        self.output = Output(Path(ticket.run_dir, f"rank{self.number}.out"), self.number == 0, on_disk_error)
        self._notes_pipe, self._stack_pipe = Pipe(self._hear), Pipe(self._hear_stack)
        ticket = replace(ticket, notes_fd=self._notes_pipe.writer, stack_fd=self._stack_pipe.writer)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self.process = subprocess.Popen(
            [sys.executable, *flags, "-u", "-m", "harness", *sys.argv[1:]],
            env=env | ticket.as_variable(),
            stdout=self.output.stdout,
            stderr=self.output.stderr,
            pass_fds=[ticket.notes_fd, ticket.stack_fd, *INHERITED_FDS],
            # Its own group: Ctrl-C reaches it once, through the launcher, and its children end with it.
            start_new_session=True,
        )

    @property
    def code(self) -> int | None:
        """As a shell gives it. Known as soon as the script has ended."""
        if (code := self.process.returncode) is not None:
            return 128 - code if code < 0 else code
        told = self.notes.get(Note.ENDED)
        return told if isinstance(told, int) else None

    @property
    def signal_name(self) -> str | None:
        code = self.process.returncode or 0
        if code >= 0:
            return None
        return next((each.name for each in signal.Signals if each == -code), f"SIG{-code}")

    def send(self, number: int) -> None:
        self.process.send_signal(number)

    def end(self, number: int) -> None:
        """The launcher's own doing, as against a signal that it only passes on."""
        if self.process.poll() is None:
            self.by_launcher |= not self.code
            self.send(number)

    def ask_for_stack(self) -> None:
        """It works while the GIL is held, since faulthandler answers from C."""
        self._dump = b""
        if self.heard_at:
            self.send(STACK_SIGNAL)

    def stack(self) -> str | None:
        """The answer to `ask_for_stack`, in the form and the order of a traceback."""
        frames = DUMPED_FRAME.findall(self._dump.decode(errors="replace"))
        kept = [frame for frame in reversed(frames) if not is_harness_frame(frame[0])]
        return "".join(f'  File "{file}", line {line}, in {name}\n' for file, line, name in kept) or None

    def state(self) -> str | None:
        states = {"R": "running", "S": "sleeping", "D": "disk", "T": "stopped", "t": "stopped"}
        try:
            return states.get(Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(") ")[2][:1])
        except OSError:
            return None

    def close(self, with_children: bool) -> None:
        if with_children:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self._notes_pipe.close()
        self._stack_pipe.close()
        self.output.close()

    def _hear(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for note, detail in map(read_note, lines):
            self.heard_at[note] = time.monotonic()
            self.notes[note] = detail
            if note is Note.DISK:
                self._on_disk_error(str(detail))

    def _hear_stack(self, data: bytes) -> None:
        self._dump += data
