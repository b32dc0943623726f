"""The launchers of one job, and the store through which they agree."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from harness.errors import Refusal, notify
from harness.launch import ports
from harness.launch.environment import LauncherEnv
from harness.launch.signal_queue import SignalQueue, name_of
from harness.store.group import StoreGroup
from harness.store.local import LocalStore

POLL_S = 0.1
# A store that takes longer over one request has lost its host.
STORE_TIMEOUT = timedelta(seconds=120)
# Longer than a healthy start takes, so that the notice means something.
NOTICE_AFTER_S = 30.0
# For the others to read a last message before the store goes.
LINGER_S = 15.0
MAX_NAMED = 16


class Interrupted(Exception):
    """A signal came while no rank was running."""

    def __init__(self, number: int) -> None:
        self.number = number


def store_errors() -> tuple[type[Exception], ...]:
    """What torch's store raises when its host is gone. A one-rank job has neither torch nor such errors."""
    return (sys.modules["torch.distributed"].DistError,) if "torch.distributed" in sys.modules else ()


class LauncherGroup:
    """A wait ends at a signal in `signals`, at any launcher's `abort`, or at the timeout."""

    def __init__(self, env: LauncherEnv, timeout_s: float, signals: SignalQueue) -> None:
        self.env, self.signals, self._timeout_s = env, signals, timeout_s
        self.host, self.is_first = env.host or "", env.index == 0
        self._store: Any = LocalStore()
        self._ranks_store: Any = None
        self._has_joined = False
        self._noun = "node" if env.outer is None or env.is_pod or env.nproc > 1 else "rank"
        self._address = f"{self.host}:{ports.candidates(env)[0]}"

    def join(self) -> None:
        if not self.env.is_lone:
            from torch.distributed import TCPStore

            from harness.store import server

            if self.is_first:
                self._store = server.serve(self.host, 0, STORE_TIMEOUT)
                if self.env.size > 1:
                    ports.advertise_port(self.env, self._store.port)
            else:
                self._store = TCPStore(self.host, self._find_port(), timeout=STORE_TIMEOUT)
        if self._store.add(f"member/{self.env.index}", 1) > 1:
            raise Refusal(f"another job may use {self._address}, which has a {self._noun} {self.env.index}.")
        self._store.add("present", 1)
        self._has_joined = True
        self._collectives = StoreGroup(self._store, self.env.index, self.env.size, _dumps, json.loads)

    def serve_ranks(self) -> int | None:
        """On the first launcher: replace the ranks' store by an empty one, and give its port.

        A prefix would not keep attempts apart. NCCL reports a timeout under a key that bypasses prefixes,
        and a later attempt that finds the key aborts.
        """
        if self.env.is_lone:
            return None
        from harness.store import server

        self._ranks_store = server.serve(self.host, 0, STORE_TIMEOUT)
        return int(self._ranks_store.port)

    def prefixed(self, prefix: str) -> Any:
        """A store whose keys are apart from all others."""
        if self.env.is_lone:
            return LocalStore()
        return sys.modules["torch.distributed"].PrefixStore(prefix, self._store)

    def barrier(self, key: str) -> None:
        self._store.set(f"{key}/{self.env.index}", "")
        self._store.add(key, 1)

        def missing() -> str:
            absent = [str(i) for i in range(self.env.size) if not self._store.check([f"{key}/{i}"])]
            more = f" and {len(absent) - MAX_NAMED} more" if len(absent) > MAX_NAMED else ""
            names = ", ".join(absent[:MAX_NAMED]) + more
            return f"at {self._address} for {self._noun} {names} of {self.env.size}"

        self._wait(lambda: self._store.add(key, 0) >= self.env.size, missing)

    def broadcast(self, key: str, make: Callable[[], Any]) -> Any:
        """What the first launcher makes, on all of them."""
        if not self.is_first:
            self._wait(lambda: self._store.check([key]), lambda: f"for {self._noun} 0 at {self._address}")
        return self._collectives.broadcast(key, make() if self.is_first else None)

    def all_gather(self, key: str, value: Any) -> Any:
        """Through the first launcher, so that each of thousands reads one key."""
        self.barrier(key)
        values = self._collectives.gather(f"{key}/value", value)
        return self.broadcast(f"{key}/values", lambda: values)

    def is_among_first(self, key: str, count: int = 1) -> bool:
        """True for the first few callers of the whole job, so that not every launcher prints a message."""
        try:
            return bool(self._store.add(key, 1) <= count)
        except store_errors():
            return True

    def abort(self, reason: str) -> None:
        """Make the launchers that wait give up too, with this reason."""
        with suppress(*store_errors()):
            if self._has_joined:
                self._store.compare_set("aborted", "", reason)

    def leave(self) -> None:
        deadline = time.monotonic() + LINGER_S
        with suppress(*store_errors()):
            self._store.add("present", -self._has_joined)
            while self.is_first and self._store.add("present", 0) and time.monotonic() < deadline:
                time.sleep(POLL_S)

    def _find_port(self) -> int:
        port, problem = 0, ""

        def is_found() -> bool:
            nonlocal port, problem
            try:
                port = ports.find_port(self.env)
            except OSError as error:
                problem = error.strerror or "no answer"
            return port > 0

        self._wait(is_found, lambda: f"for {self._noun} 0 at {self._address} ({problem})")
        return port

    def _wait(self, is_done: Callable[[], bool], what: Callable[[], str]) -> None:
        began, has_noticed = time.monotonic(), False
        while not is_done():
            waited = time.monotonic() - began
            if self.signals:
                notify(f"{name_of(self.signals[0])} came while waiting {what()}")
                raise Interrupted(self.signals[0])
            if self._store.check(["aborted"]):
                raise Refusal(self._store.get("aborted").decode())
            if waited > self._timeout_s:
                raise Refusal(
                    f"{socket.gethostname()} gave up after waiting {self._timeout_s:g} s {what()}. "
                    "Check that each one started and can reach that address; --join-timeout waits longer."
                )
            if waited > NOTICE_AFTER_S and not has_noticed and (self.is_first or not self._has_joined):
                has_noticed = True
                notify(f"still waiting {what()}")
            time.sleep(POLL_S)


def _dumps(value: object) -> bytes:
    return json.dumps(value, default=os.fspath).encode()
