"""Runs real programs, on a pipe or in a pseudo-terminal, and takes their CPU time and peak memory."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pexpect
import psutil
import pyte

DMON = str(Path(sys.executable).with_name("dmon"))
COLUMNS, ROWS = 160, 50
PATIENCE_S = 120

# A child's peak memory counts that of the process that forked it, so a small one stands in between.
_STOPWATCH = """
import os, sys
_, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""
_STEP, _STEP_OF_ALL = re.compile(r"(?<!at )step ([\d,]+)"), re.compile(r"read at step ([\d,]+)")


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.cpu_s:.2f} s, {self.peak_mb:.0f} MB"


def keep_bytecode() -> None:
    """An installed copy has its bytecode, so the programs get theirs too, outside the source tree."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(Path(tempfile.gettempdir(), f"dmon-bytecode-{os.getuid()}"))


def run_to_end(*command: object) -> tuple[Cost, str]:
    done = subprocess.run(
        [sys.executable, "-S", "-c", _STOPWATCH, *map(str, command)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    seconds, kilobytes = done.stderr.split()[-2:]
    return Cost(float(seconds), int(kilobytes) * 1024 / 1e6), done.stdout


def cost_so_far(pid: int) -> Cost:
    """Of a running program and its children."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in family)
    kilobytes = sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)))
    return Cost(sum(sum(each.cpu_times()[:2]) for each in family), kilobytes * 1024 / 1e6)


def _number(found: re.Match[str] | None) -> int:
    return int(found[1].replace(",", "")) if found else 0


class Screen:
    def __init__(self, child: pexpect.spawn) -> None:
        self.child = child
        self.began = time.monotonic()
        self.bytes_received = 0
        # When the latest bytes came, and the program's CPU time then.
        self.last_came = self.cpu_s_then = 0.0
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._stream = pyte.ByteStream(self._screen)

    def line(self, row: int) -> str:
        cells = self._screen.buffer[row]
        return "".join(cells[column].data for column in range(COLUMNS))

    @property
    def text(self) -> str:
        return "\n".join(map(self.line, range(ROWS)))

    @property
    def step(self) -> int:
        """The one in the header, or 0."""
        return _number(_STEP.search(self.line(0)))

    @property
    def step_of_all_ranks(self) -> int:
        return _number(_STEP_OF_ALL.search(self.line(0))) or self.step

    @property
    def marked_tab(self) -> str:
        cells = self._screen.buffer[ROWS - 1]
        return "".join(cells[column].data for column in range(COLUMNS) if cells[column].reverse).strip()

    @property
    def cpu_s(self) -> float:
        """To the nanosecond, from the clock that Linux's clock_getcpuclockid names."""
        return time.clock_gettime(~int(self.child.pid) << 3 | 2)

    @property
    def cost(self) -> Cost:
        return cost_so_far(self.child.pid)

    def read(self, seconds: float = 0.05) -> None:
        try:
            data = self.child.read_nonblocking(1 << 16, seconds)
        except pexpect.TIMEOUT:
            return
        except pexpect.EOF:
            raise AssertionError(f"The program ended:\n{self.text}") from None
        self.last_came, self.cpu_s_then = time.monotonic(), self.cpu_s
        # A terminal hands over 4 kB at a time, and the rest of a frame is already waiting.
        with suppress(pexpect.TIMEOUT):
            while True:
                data += self.child.read_nonblocking(1 << 16, 0.005)
        self.bytes_received += len(data)
        self._stream.feed(data)

    def wait_until(self, holds: Callable[[], object], patience_s: float = PATIENCE_S) -> None:
        deadline = time.monotonic() + patience_s
        while not holds():
            assert time.monotonic() < deadline, self.text
            self.read()

    def watch(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.read()


@contextmanager
def on_screen(*command: object, open_files: int = 256) -> Iterator[Screen]:
    child = pexpect.spawn(
        "/bin/sh",
        ["-c", f'ulimit -n {open_files} && exec "$@"', "sh", *map(str, command)],
        dimensions=(ROWS, COLUMNS),
        env={**os.environ, "TERM": "xterm-256color", "LANG": "C.UTF-8", "COLUMNS": "", "LINES": ""},
    )
    child.delaybeforesend = None
    try:
        yield Screen(child)
    finally:
        child.kill(signal.SIGKILL)
        child.wait()
        child.close()
