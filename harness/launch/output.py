"""Copies what a rank writes to its descriptors, which includes the output of C++ libraries and crashes."""

import fcntl
import os
import select
import sys
import termios
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from harness.jsonl.appender import Appender, OnError
from harness.jsonl.masking import MASK
from harness.jsonl.secrets import secrets_in

CHUNK_BYTES = 1 << 16
# Room for a traceback, for the console of a job whose failed rank is not the one shown there.
TAIL_BYTES = 1 << 13
QUIET_S = 0.1
# A pipe holds no more than this many reads, so the rest comes from a child that outlives the rank.
READS_AFTER_END = 32
# For a console that has stopped reading.
CLOSE_TIMEOUT_S = 30.0


def _is_inherited(fd: int) -> bool:
    try:
        return fd > 2 and os.get_inheritable(fd)
    except OSError:
        return False


# What plain Python would have been given, such as MPI's socket or a shell's `<(...)`. Read at import,
# before any store has opened sockets of its own.
INHERITED_FDS = [fd for entry in Path("/dev/fd").iterdir() if _is_inherited(fd := int(entry.name))]


class Pipe:
    """A descriptor for a rank to write to, and a thread that hands what comes out to `sink`."""

    def __init__(self, sink: Callable[[bytes], None], like: int | None = None) -> None:
        self._reader, self.writer = os.pipe() if like is None else open_like(like)
        self._sink = sink
        self._ended = False
        self._thread = threading.Thread(target=self._run, name="harness-pipe", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ended = True
        os.close(self.writer)
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        reads_left = READS_AFTER_END
        with suppress(OSError):  # How a terminal says that its other end is closed.
            while reads_left:
                ended = self._ended
                if poller.poll(QUIET_S * 1000 if ended else 1000):
                    if not (data := os.read(self._reader, CHUNK_BYTES)):
                        break
                    self._sink(data)
                    reads_left -= ended
                elif ended:
                    break
        os.close(self._reader)


class OutputFile:
    """A rank's `.out` file, with the secrets of its command line masked."""

    def __init__(self, path: Path, secrets: list[str], on_error: OnError) -> None:
        self.tail = b""
        self._secrets = [os.fsencode(secret) for secret in secrets]
        self._file = Appender(path, on_error)

    def keep(self, data: bytes, console: int | None = None) -> None:
        masked = data
        for secret in self._secrets:
            masked = masked.replace(secret, MASK.encode())
        self._file.append(masked)
        self.tail = (self.tail + masked)[-TAIL_BYTES:]
        if console:
            write_all(console, data)

    def close(self) -> None:
        self._file.close()


class RankOutput(OutputFile):
    """A rank's stdout and stderr, into its `.out` file and, if `shown`, onto the console."""

    def __init__(self, path: Path, shown: bool, on_error: OnError) -> None:
        super().__init__(path, secrets_in(sys.argv), on_error)
        if not shown:
            self._pipes = [Pipe(self.keep)]
        else:
            # One pipe keeps the order of the two streams, and serves where they go to one place anyway.
            consoles = [1] if os.path.sameopenfile(1, 2) else [1, 2]
            self._pipes = [Pipe(partial(self.keep, console=console), like=console) for console in consoles]
        self.stdout, self.stderr = self._pipes[0].writer, self._pipes[-1].writer

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        super().close()


def write_all(fd: int, data: bytes) -> None:
    """A console that has gone, with its terminal or its `| head`, is no reason to stop training."""
    with suppress(OSError):
        while data:
            select.select([], [fd], [])
            data = data[os.write(fd, data) :]


def open_like(console: int) -> tuple[int, int]:
    """A pipe, or a terminal wherever plain Python would see one, as progress bars and colours need."""
    if not os.isatty(console):
        return os.pipe()
    reader, writer = os.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(console, termios.TIOCGWINSZ, bytes(8)))
    modes = termios.tcgetattr(writer)
    modes[1] &= ~termios.OPOST  # The file gets the script's own line ends.
    termios.tcsetattr(writer, termios.TCSANOW, modes)
    return reader, writer
