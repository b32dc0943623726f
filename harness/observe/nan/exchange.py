"""Lets a job's ranks tell each other a few numbers, through the names of empty files in the run's folder.

A collective would hang if one rank did not come, and the log's thread may not use one at all.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from harness.observe.recorder import Recorder

POLL_S = 0.05
# Thousands of ranks must not flood the file server.
POLL_S_PER_RANK = 0.002
Posts = dict[int, tuple[int, ...]]


class FileExchange:
    """What was posted before this process `began` is an earlier attempt's."""

    def __init__(self, recorder: Recorder, began: float) -> None:
        self._folder, self._began_ms = recorder.path.parent / ".nan", began * 1000
        self._rank, self.size = recorder.rank.rank, recorder.rank.world_size
        # They count also where the disk is full.
        self._own: dict[str, tuple[int, ...]] = {}

    def post(self, topic: str, *numbers: int) -> None:
        self._own[topic] = numbers
        name = "_".join(map(str, (topic, round(time.time() * 1000), self._rank, *numbers)))
        with suppress(OSError):
            if self.size > 1:
                self._folder.mkdir(exist_ok=True)
                (self._folder / name).touch()

    def read(self, topic: str) -> Posts:
        posts: Posts = {self._rank: self._own[topic]} if topic in self._own else {}
        with suppress(OSError, ValueError):
            for path in self._folder.glob(f"{topic}_*"):
                posted_ms, rank, *numbers = map(int, path.name.split("_")[1:])
                if posted_ms >= self._began_ms:
                    posts[rank] = tuple(numbers)
        return posts

    def wait(self, topic: str, count: int, seconds: float, on_poll: Callable[[], object] = bool) -> Posts:
        """The posts, once there are so many or the time is up."""
        deadline = time.monotonic() + seconds
        while len(posts := self.read(topic)) < count and time.monotonic() < deadline:
            on_poll()
            time.sleep(max(POLL_S, POLL_S_PER_RANK * self.size))
        return posts
