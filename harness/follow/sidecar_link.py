"""A rank's side of its sidecar: starts that process, and sends the rank's output through it."""

import atexit
import faulthandler
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from harness.follow.sidecar import ALIVE, ENDED, ENDING, SidecarConfig
from harness.jsonl.secrets import secrets_in
from harness.launch.output import CHUNK_BYTES, CLOSE_TIMEOUT_S, open_like, write_all
from harness.patching import Function, around
from harness.rank_config import STACK_SIGNAL

# The first process leaves at once, so that the script finds no child that it did not start.
_PROGRAM = """import os, sys
os.fork() and os._exit(0)
sys.path.append(sys.argv[1])
from harness.follow import sidecar
sidecar.main()"""
# What Python needs to start. Without the rank's other variables, no tool takes the sidecar for a rank.
_KEPT_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")


class SidecarLink:
    """If the sidecar dies, threads of the rank's pass its output on instead."""

    def __init__(self, run_dir: Path, rank: int, copies_output: bool) -> None:
        self._link, theirs = socket.socketpair()
        stacks, stacks_writer = os.pipe()
        # One pipe keeps the order of the two streams, and serves where they go to one place anyway.
        streams = [] if not copies_output else [[1, 2]] if os.path.sameopenfile(1, 2) else [[1], [2]]
        # For each: the descriptors that are redirected, the console, and the two ends of the pipe.
        self._pipes = [(fds, os.dup(fds[0]), *open_like(fds[0])) for fds in streams]
        self._is_copying = False
        config = SidecarConfig(
            str(run_dir),
            rank,
            os.getpid(),
            time.time(),
            stacks,
            [(reader, console) for _, console, reader, _ in self._pipes],
            secrets_in(sys.argv),
        )
        with theirs:
            self._start(config, theirs)
        self._link.sendall(json.dumps(vars(config)).encode() + b"\n")
        # The rank keeps the reading end open too, so that a dump can neither block nor raise SIGPIPE.
        os.set_blocking(stacks_writer, False)
        faulthandler.register(STACK_SIGNAL, stacks_writer, all_threads=False)
        if not faulthandler.is_enabled():
            faulthandler.enable(stacks_writer)
        # Under `python -m`, Python would flush only after `finish`, and the file would lack the last lines.
        atexit.register(_flush)
        # Or a loader's worker would hide the rank's death.
        os.register_at_fork(after_in_child=self._link.close)
        for fds, console, _, writer in self._pipes:
            for fd in fds:
                self._keep_file_calls_working(fd, console)
                os.dup2(writer, fd)

    def on_tick(self, has_moved: bool) -> None:
        try:
            self._link.send(ALIVE, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            pass
        except OSError:
            self._copy_without_sidecar()

    def finish(self, has_end_record: bool) -> None:
        """Returns once all output so far is on the console, so that a launcher's summary comes after it."""
        for fds, console, _, writer in self._pipes:
            for fd in fds:
                # The script may have closed or redirected it since.
                with suppress(OSError):
                    if os.path.sameopenfile(fd, writer):
                        os.dup2(console, fd)
        try:
            self._link.settimeout(CLOSE_TIMEOUT_S)
            self._link.send(ENDED if has_end_record else ENDING, socket.MSG_NOSIGNAL)
            self._link.recv(1)
        except OSError:
            self._copy_without_sidecar()
        finally:
            self._link.settimeout(None)

    def _start(self, config: SidecarConfig, link: socket.socket) -> None:
        subprocess.run(
            [sys.executable, "-S", "-c", _PROGRAM, str(Path(__file__).parents[2])],
            cwd="/",
            env={name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ},
            stdin=link.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[config.stacks, *(fd for pipe in config.pipes for fd in pipe)],
            # It outlives a signal to the rank's process group, and so copies the rank's last lines.
            start_new_session=True,
            check=True,
        )

    def _copy_without_sidecar(self) -> None:
        def copy(reader: int, console: int) -> None:
            while data := os.read(reader, CHUNK_BYTES):
                write_all(console, data)

        if not self._is_copying:
            self._is_copying = True
            faulthandler.unregister(STACK_SIGNAL)
            for _, console, reader, _ in self._pipes:
                threading.Thread(
                    target=copy, args=(reader, console), name="harness-pipe", daemon=True
                ).start()

    def _keep_file_calls_working(self, fd: int, console: int) -> None:
        """Where the output went to a file, a script may sync it, and Python asks for its position."""
        if not Path(f"/proc/self/fd/{console}").is_file():
            return
        stream: Any = sys.__stdout__ if fd == 1 else sys.__stderr__
        with suppress(AttributeError, ValueError):
            getattr(stream.buffer, "raw", stream.buffer).tell = partial(os.lseek, console, 0, os.SEEK_CUR)

        def sync(original: Function, file: Any) -> None:
            original(console if (file.fileno() if hasattr(file, "fileno") else file) == fd else file)

        for name in ("fsync", "fdatasync"):
            around(os, name)(sync)


def _flush() -> None:
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
