"""Reads a process's stacks with py-spy.

It always runs with --nonblocking, and so only reads memory. It never attaches to the process or signals it,
so however py-spy or dmon ends, the process runs on, or stays stopped, as it was.
"""

import json
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from dmon.health.stacks import Frame, is_harness, is_library
from dmon.stacks.values import WATCH_S, Stack

# Often enough to catch a rank that spends only a small part of a step outside its usual wait.
LOOKS_PER_S = 50
# The innermost frames say where a rank is, and deep recursion must not swell a node's answer.
MAX_FRAMES = 200
FORBIDDEN = "ptrace is forbidden"
# Python 3.13 and later call a constructor through a frame with this file name, which tracebacks leave out.
_INTERPRETER_FILE = "__init__"


class Unreadable(Exception):
    """py-spy gave no stack. The message says why."""


@dataclass(frozen=True)
class Dump:
    """One look at the thread that trains."""

    stack: Stack
    thread_id: int | None
    holds_gil: bool
    # The script's function that `multiprocessing` has called, and its variables of these two names.
    entry: str | None
    rank: int | None
    world_size: int | None


def dump(pid: int) -> Dump:
    threads = json.loads(_run("dump", "--json", "--locals", pid=pid))
    if not (threads := [thread for thread in threads if thread["frames"]]):
        raise Unreadable("it runs no Python code")
    stacks = [_stack((f["filename"], f["line"], f["name"]) for f in thread["frames"]) for thread in threads]

    def preference(at: int) -> tuple[bool, bool, int]:
        """The main thread, which py-spy lists last, unless the script runs on another, as under Ray."""
        runs_script = any(not is_library(frame.file) for frame in stacks[at])
        is_main = threads[at]["thread_name"] == "MainThread" or threads[at]["os_thread_id"] == pid
        return runs_script, is_main, at

    best = max(range(len(threads)), key=preference)
    thread, (entry, numbers) = threads[best], _spawned_function(threads[best]["frames"])
    rank, size = numbers.get("global_rank", numbers.get("rank")), numbers.get("world_size")
    return Dump(stacks[best], thread["os_thread_id"], thread["owns_gil"], entry, rank, size)


def watch(pid: int, thread_id: int | None) -> list[Stack]:
    """A thread's stack at each look, in order."""
    return of_thread(record(pid, WATCH_S, LOOKS_PER_S), thread_id or pid)


def record(pid: int, seconds: int, looks_per_s: int) -> dict[str, list[Stack]]:
    """Each thread's stacks, by its title. The looks come at random times, whoever holds the GIL."""
    options = ["--idle", f"--duration={seconds}", f"--rate={looks_per_s}", "--format=speedscope"]
    printed = _run("record", *options, "--output=/dev/stdout", pid=pid)
    if not (recording := re.search(r"^\{.*", printed, re.MULTILINE)):
        raise Unreadable("py-spy recorded nothing")
    found = json.loads(recording[0])
    frames = [(each["file"], each["line"], each["name"]) for each in found["shared"]["frames"]]
    stack_of = cache(lambda sample: _stack(frames[at] for at in reversed(sample)))
    return {
        thread["name"]: [stack for sample in thread["samples"] if (stack := stack_of(tuple(sample)))]
        for thread in found["profiles"]
    }


def of_thread(threads: dict[str, list[Stack]], thread_id: int) -> list[Stack]:
    named = (f"Thread {thread_id} ", '"MainThread"')
    wanted = [stacks for name in named for title, stacks in threads.items() if name in title + " "]
    return next(iter(wanted or threads.values()), [])


def _stack(frames: Iterable[tuple[str, int, str]]) -> Stack:
    shown = (Frame(*frame) for frame in frames if frame[0] != _INTERPRETER_FILE and not is_harness(frame[0]))
    return tuple(shown)[:MAX_FRAMES]


def _spawned_function(frames: list[dict[str, Any]]) -> tuple[str | None, dict[str, int]]:
    """Its name and its locals. Only whole numbers leave this function, since other values may be secrets."""
    starts = (
        at for at, frame in enumerate(frames) if frame["filename"].endswith("multiprocessing/process.py")
    )
    if not (own := [frame for frame in frames[: next(starts, 0)] if not is_library(frame["filename"])]):
        return None, {}
    values = {each["name"]: each["repr"] or "" for each in own[-1]["locals"] or ()}
    return own[-1]["name"], {
        name: int(text) for name, text in values.items() if re.fullmatch(r"[0-9]{1,9}", text)
    }


def _run(*arguments: str, pid: int) -> str:
    command = [_program(), *arguments, "--nonblocking", "--full-filenames", f"--pid={pid}"]
    done = subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, encoding="utf-8", errors="replace"
    )
    if done.returncode == 0:
        return done.stdout
    try:
        # The kernel makes the same check for this as for ptrace, and py-spy's message does not always tell.
        Path(f"/proc/{pid}/mem").open("rb").close()
    except PermissionError:
        raise Unreadable(FORBIDDEN) from None
    except OSError:
        raise Unreadable("it has ended") from None
    raise Unreadable("py-spy: " + done.stderr.strip().partition("\n")[0].removeprefix("Error: "))


@cache
def _program() -> str:
    """Where pip put it. Under pipx that is not on PATH."""
    try:
        return next(str(file.locate()) for file in metadata.files("py-spy") or () if file.name == "py-spy")
    except (metadata.PackageNotFoundError, StopIteration):
        raise Unreadable("py-spy is not installed beside dmon") from None
