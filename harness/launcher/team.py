"""The launchers of one job, and the store through which they agree."""

import json
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from harness import stores
from harness.errors import Refusal, say
from harness.launcher import door
from harness.launcher.seat import Seat

POLL_S = 0.1
# A store that takes longer over one request has lost its host.
STORE_TIMEOUT = timedelta(seconds=120)
# Longer than a healthy start takes to gather, so that the notice means something.
NOTICE_AFTER_S = 30.0
# For the others to read a last message before the store goes.
LINGER_S = 15.0
MAX_NAMED = 16


class Interrupted(Exception):
    """A signal came while no rank was running."""

    def __init__(self, number: signal.Signals) -> None:
        self.number = number


class Team:
    def __init__(self, seat: Seat, timeout: float, inbox: list[signal.Signals]) -> None:
        self.seat = seat
        self.host = seat.host or ""
        self.is_first = seat.index == 0
        self._timeout = timeout
        self._inbox = inbox
        self._noun = "node" if seat.outer is None or seat.nproc > 1 else "rank"
        if self.is_first:
            self.store = stores.serve(self.host, 0, STORE_TIMEOUT)
            self.port = self.store.port
            if seat.size > 1:
                door.open_door(seat, self.port)
        else:
            self.port = self._find_store()
            self.store = dist.TCPStore(self.host, self.port, timeout=STORE_TIMEOUT)
        if self.store.add(f"seat/{seat.index}", 1) > 1:
            raise Refusal(
                f"{self._address} already has a {self._noun} {seat.index}. Does another job use it?"
            )
        self.store.add("present", 1)

    @property
    def _address(self) -> str:
        return f"{self.host}:{door.ports(self.seat)[0]}"

    def gather(self, topic: str) -> None:
        """Wait until every launcher has come this far."""
        self.store.set(f"{topic}/{self.seat.index}", "")
        self.store.add(topic, 1)

        def missing() -> str:
            absent = (index for index in range(self.seat.size) if not self.store.check([f"{topic}/{index}"]))
            return f"at {self._address} for {self._noun} {_names(absent)} of {self.seat.size}"

        self._wait(lambda: self.store.add(topic, 0) >= self.seat.size, missing)

    def from_first(self, topic: str, make: Callable[[], Any]) -> Any:
        """What the first launcher makes, on all of them."""
        if self.is_first:
            self.store.set(topic, json.dumps(make()))
        self._wait(lambda: self.store.check([topic]), lambda: f"for {self._noun} 0 at {self._address}")
        return json.loads(self.store.get(topic))

    def is_among_first(self, topic: str, count: int = 1) -> bool:
        """True for the first few callers of the whole job, so that a thing is not said by every launcher."""
        try:
            return self.store.add(topic, 1) <= count
        except dist.DistError:
            return True

    def refuse(self, refusal: Refusal) -> None:
        """Let those that wait give up too, with the same reason."""
        with suppress(dist.DistError):
            self.store.compare_set("refused", "", str(refusal))

    def leave(self) -> None:
        deadline = time.monotonic() + LINGER_S
        with suppress(dist.DistError):
            self.store.add("present", -1)
            while self.is_first and self.store.add("present", 0) and time.monotonic() < deadline:
                time.sleep(POLL_S)

    def _find_store(self) -> int:
        answer: int | str = ""

        def is_found() -> bool:
            nonlocal answer
            answer = door.knock(self.seat)
            return isinstance(answer, int)

        self._wait(is_found, lambda: f"for {self._noun} 0 at {self._address} ({answer})")
        return int(answer)

    def _wait(self, is_done: Callable[[], bool], what: Callable[[], str]) -> None:
        began, noticed = time.monotonic(), False
        while not is_done():
            waited = time.monotonic() - began
            if self._inbox:
                say(f"{self._inbox[0].name} came while waiting {what()}")
                raise Interrupted(self._inbox[0])
            if hasattr(self, "store") and self.store.check(["refused"]):
                raise Refusal(self.store.get("refused").decode())
            if waited > self._timeout:
                raise Refusal(
                    f"{socket.gethostname()} waited {self._timeout:g} s in vain {what()}. "
                    "Check that each one started and can reach that address; --join-timeout waits longer."
                )
            if waited > NOTICE_AFTER_S and not noticed:
                noticed = True
                if self.is_first or not hasattr(self, "store"):
                    say(f"still waiting {what()}")
            time.sleep(POLL_S)


def _names(indices: Iterable[int]) -> str:
    names = [str(index) for index in indices]
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
