"""Samples a DataLoader's forked workers, so that a wait for them is charged to the lines that they run.

Uses the name of torch's private file `fetch.py`, in which a worker makes a batch.
"""

import json
import os
import threading
from collections import deque
from contextlib import suppress
from itertools import cycle

import torch

from harness import frames
from harness.observe.profile.lines import Place, Sample, Source
from harness.observe.profile.sampling import Sampler
from harness.patching import probe, unless_forked

FETCHER = "torch/utils/data/_utils/fetch.py"
# A pipe keeps a write of up to this size whole.
ATOMIC_BYTES = 4096
# The workers' latest samples, which stand for what they were doing while the rank waited.
KEPT = 256


class WorkerLines:
    """Each worker writes its samples to a pipe, and drops those for which the pipe has no room."""

    def __init__(self) -> None:
        self._pid, self._pipe, self._forks_worker = 0, (-1, -1), False
        # For the loaders that train, and for those that evaluate. None is a line of a library's data set.
        self._latest: dict[bool, deque[Source | None]] = {key: deque(maxlen=KEPT) for key in (True, False)}
        self._taken: dict[bool, list[Source | None]] = {True: [None], False: [None]}
        self._rest = b""
        os.register_at_fork(before=unless_forked(self._before_fork), after_in_child=self._in_child)

    def receive(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._pipe[0], 1 << 16) if self._pid == os.getpid() else b""
            *lines, self._rest = (self._rest + data).split(b"\n")
            for trains, place in map(json.loads, lines):
                self._latest[trains].append(Source(*place)._replace(in_worker=True) if place else None)

    def take(self) -> dict[bool, list[Source | None]]:
        """Those since the last call, or if there are none, the ones before."""
        latest, self._latest = self._latest, {key: deque(maxlen=KEPT) for key in self._latest}
        self._taken = self._taken | {trains: list(sources) for trains, sources in latest.items() if sources}
        return self._taken

    @probe("worker profile")
    def _before_fork(self) -> None:
        self._forks_worker = any(frames.callers_in("torch.utils.data.dataloader"))
        if self._forks_worker and self._pid != os.getpid():
            self._pipe = os.pipe()
            for end in self._pipe:
                os.set_blocking(end, False)
            self._pid = os.getpid()

    @probe("worker profile")
    def _in_child(self) -> None:
        is_worker, self._forks_worker = self._forks_worker, False
        if is_worker:
            thread, trains = threading.get_ident(), torch.is_grad_enabled()
            Sampler(lambda: thread, lambda place, *_: self._send(place, trains), top=FETCHER)

    def _send(self, place: Place, trains: bool) -> None:
        # Outside a fetch, the search has gone past the fork, to the line at which the rank made it.
        if "_launch" not in place.called and len(line := json.dumps([trains, place.source])) < ATOMIC_BYTES:
            with suppress(OSError):
                os.write(self._pipe[1], f"{line}\n".encode())


def charged(
    samples: list[tuple[str, Sample]], seen: dict[bool, list[Source | None]]
) -> list[tuple[str, Sample]]:
    """Gives each sample of a wait for the workers the line of one of theirs."""
    turns = {trains: cycle(sources) for trains, sources in seen.items()}
    return [
        (
            phase,
            each._replace(source=next(turns[phase != "eval"]) or each.source)
            if each.awaits_workers
            else each,
        )
        for phase, each in samples
    ]
