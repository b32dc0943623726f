"""Runs a command in a real pseudo-terminal, and reads its screen as a user would."""

import os
import sys
import time
from pathlib import Path

import pexpect
import pyte

DMON = str(Path(sys.executable).with_name("dmon"))
TIMEOUT_S = 90


class Terminal:
    """A running command, and an emulator of its terminal."""

    def __init__(self, *command, size=(80, 24), env=None, cwd=None):
        columns, rows = size
        self.screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)
        self.received = b""
        # Without a configuration, Slurm's clients would search the network for one.
        own = {"TERM": "xterm-256color", "LANG": "C.UTF-8", "SLURM_CONF": os.devnull}
        environment = {**os.environ, **own, **(env or {})}
        for name in ("COLUMNS", "LINES"):
            environment.pop(name, None)
        program, *arguments = map(str, command)
        self.child = pexpect.spawn(program, arguments, dimensions=(rows, columns), env=environment, cwd=cwd)
        self.child.delaybeforesend = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.close(force=True)

    @property
    def text(self):
        return "\n".join(self.screen.display)

    def read(self, seconds=0.1):
        """Reads what the program has written. Returns False once the program has closed the terminal."""
        try:
            data = self.child.read_nonblocking(1 << 16, seconds)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            # pexpect also says this of a program that has printed and ended just after the timeout.
            try:
                data = self.child.read_nonblocking(1 << 16, 0)
            except (pexpect.EOF, pexpect.TIMEOUT):
                return False
        self.received += data
        self._stream.feed(data)
        return True

    def wait_for(self, wanted):
        """Until the screen holds this text, or this function of its text gives something true."""
        deadline = time.monotonic() + TIMEOUT_S
        while not (found := wanted(self.text) if callable(wanted) else wanted in self.text):
            assert self.read() and time.monotonic() < deadline, f"never saw {wanted!r} in:\n{self.text}"
        return found

    def press(self, keys):
        self.child.send(keys)

    def exit_code(self):
        deadline = time.monotonic() + TIMEOUT_S
        while self.read():
            assert time.monotonic() < deadline, f"still running:\n{self.text}"
        return self.child.wait()
