"""Runs `dmon.stacks.node` on this host, or on a Slurm job's nodes, and collects the answers."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from dmon.slurm import steps
from dmon.stacks.values import Answers, Look, NodeAnswer, Request, Selector
from dmon.words import short_host

# One srun for each node, up to this many. A node that is down holds up all others of its srun.
MOST_SRUNS = 32
# A node stops looking after this share of its time, which leaves the rest for its start and its answer.
LOOK_SHARE = 2 / 3
# srun needs a moment to cancel its step.
CANCEL_S = 2.0
_PROGRAM = (sys.executable, "-m", "dmon.stacks.node")
# The program starts here, where `-m` finds this dmon and none of the job's own modules.
_ROOT = Path(__file__).parents[2]
# With --label, srun cuts a long line into pieces, and puts its task's number before each.
_LABELLED = re.compile(rb"^ *(\d+): (.*)$", re.MULTILINE)


def ask_this_host(selector: Selector, look: Look) -> Answers:
    host, limit_s = short_host(socket.gethostname()), look.limit_s
    request = Request(selector, limit_s * LOOK_SHARE, False, look.sample_s)
    (call,) = _run([_Call(list(_PROGRAM), [host], request)], limit_s)
    return _answers([call], limit_s)


def ask_nodes(nodes: Sequence[tuple[str, str]], selector: Selector, look: Look) -> Answers:
    """Each node is given with the number of the job through which it is reached."""
    limit_s, size = look.limit_s, -(-len(nodes) // MOST_SRUNS)
    request = Request(selector, limit_s * LOOK_SHARE, True, look.sample_s)
    by_job = defaultdict(list)
    for job, node in nodes:
        by_job[job].append(node)
    batches = [(job, own[at : at + size]) for job, own in by_job.items() for at in range(0, len(own), size)]
    calls = [
        _Call([*steps.overlap(job, batch, limit_s), *_PROGRAM], batch, request) for job, batch in batches
    ]
    first = _answers(_run(calls, limit_s), limit_s)
    answered = {answer.host for answer in first.nodes}
    missing = [(job, node) for job, node in nodes if node not in answered]
    if size == 1 or not missing or not answered:
        return first
    again = ask_nodes(missing, selector, look)
    return Answers(first.nodes + again.nodes, again.silent, again.failed, limit_s)


class _Call:
    """One run of the program. Its streams are temporary files, so that nothing blocks on a full pipe."""

    def __init__(self, command: list[str], hosts: list[str], request: Request) -> None:
        self.command, self.hosts, self.request = command, hosts, request
        self.out = self.err = b""
        self.is_late = False

    def start(self, cleanup: contextlib.ExitStack) -> subprocess.Popen[bytes]:
        given, out, err = (cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(3))  # noqa: SIM115
        given.write(msgspec.json.encode(self.request))
        given.seek(0)
        cleanup.callback(self._keep, out, err)
        return subprocess.Popen(
            self.command,
            stdin=given,
            stdout=out,
            stderr=err,
            cwd=_ROOT,
            env=steps.outside_job(os.environ),
            start_new_session=True,
        )

    def answers(self) -> list[NodeAnswer]:
        pieces = defaultdict(list)
        for task, piece in _LABELLED.findall(self.out) if self.request.through_srun else [(0, self.out)]:
            pieces[task].append(piece)
        found = []
        for parts in pieces.values():
            with contextlib.suppress(msgspec.MsgspecError):
                found.append(msgspec.json.decode(b"".join(parts), type=NodeAnswer))
        return found

    def _keep(self, out: BinaryIO, err: BinaryIO) -> None:
        self.out, self.err = (
            os.pread(each.fileno(), os.fstat(each.fileno()).st_size, 0) for each in (out, err)
        )


def _run(calls: list[_Call], limit_s: float) -> list[_Call]:
    processes: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as cleanup:
        try:
            processes.extend(call.start(cleanup) for call in calls)
            _wait(processes, limit_s)
            for call, process in zip(calls, processes, strict=True):
                call.is_late = process.poll() is None
        finally:
            # These groups hold only srun, or the program and its py-spy.
            for number in (signal.SIGTERM, signal.SIGKILL):
                for process in (each for each in processes if each.poll() is None):
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, number)
                _wait(processes, CANCEL_S)
    return calls


def _wait(processes: list[subprocess.Popen[bytes]], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def _answers(calls: list[_Call], limit_s: float) -> Answers:
    nodes, silent, failed = [], [], []
    for call in calls:
        nodes += (answers := call.answers())
        missing = [host for host in call.hosts if host not in {answer.host for answer in answers}]
        errors = call.err.decode(errors="replace")
        if steps.timed_out(errors) or (call.is_late and not steps.was_held_back(errors)):
            silent += missing
        else:
            failed += [(host, steps.cause_in(errors)) for host in missing]
    return Answers(tuple(nodes), tuple(silent), tuple(failed), limit_s)
