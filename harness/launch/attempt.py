"""One attempt of a job: watches this launcher's ranks, and ends them when any rank anywhere fails."""

import json
import math
import signal
import socket
import time
from dataclasses import asdict, dataclass, replace
from enum import Enum, auto
from functools import partial

from harness.errors import notify
from harness.jsonl.writer import LogWriter
from harness.launch.clock import Clock
from harness.launch.group import LauncherGroup, store_errors
from harness.launch.liveness import SILENT_S, Liveness
from harness.launch.options import Options
from harness.launch.output import write_all
from harness.launch.rank_process import RankChild
from harness.launch.reaper import Reaper
from harness.launch.shutdown import Shutdown
from harness.launch.signal_queue import name_of
from harness.launch.stack_dumps import StackDumps
from harness.rank_config import EXIT_NAN, EXIT_REQUEUE, RankMessage

# What timeout(1) gives.
EXIT_HUNG = 124
# An exception is often only the result of a peer's sudden death, which gets this long to be seen first.
PEER_DEATH_S = 0.5
SYNC_EVERY_S = 0.5
# Failed ranks whose last output goes to the console. The rest have nearly always failed because of them.
SHOWN_FAILURES = 2
SHOWN_LINES = 30


class AttemptState(Enum):
    """RUNNING leads to CLOSED, through ENDING unless all of this launcher's ranks exit with 0."""

    RUNNING = auto()
    # The launchers have agreed on an AttemptEnd, and this one's ranks are being stopped.
    ENDING = auto()
    # This launcher's ranks are gone, and it waits for the other launchers.
    CLOSED = auto()


@dataclass(frozen=True)
class AttemptEnd:
    """Why an attempt ends. The first that any launcher proposes holds for all."""

    code: int
    reason: str = ""
    may_restart: bool = False
    # The ranks are exiting by themselves, and may still be saving.
    is_orderly: bool = False
    # The job's only rank has exited with a code, which needs no more words than under plain Python.
    is_plain_exit: bool = False


class AttemptSupervisor:
    """Polled by the launcher until it gives its end."""

    def __init__(
        self, number: int, ranks: list[RankChild], group: LauncherGroup, options: Options, log: LogWriter
    ) -> None:
        self._group, self._options = group, options
        self._log, self._clock = partial(log.write_now, attempt=number), Clock()
        self._ranks, self._running = ranks, list(ranks)
        self._reaper = Reaper(ranks)
        self._state = AttemptState.RUNNING
        self._end: AttemptEnd | None = None
        self._store, self._shown_key = group.prefixed(f"attempt/{number}"), f"shown/{number}"
        self._has_store, self._synced_at, self._leave_at = True, 0.0, math.inf
        self.shutdown = Shutdown(self._running, self._clock, options.grace, group.env.is_lone)
        self._stacks = StackDumps(self._clock, self._log)
        self._liveness = Liveness(self._store, group.env.index, group.env.size, self._clock)

    def poll(self) -> AttemptEnd | None:
        """How the attempt ended, once every launcher's ranks are gone."""
        self._clock.tick()
        for number in self._group.signals.take():
            self._pass_on(number)
        self._reap()
        self._stacks.poll(self._running, self._state is not AttemptState.RUNNING)
        self.shutdown.enforce(may_terminate=not self._stacks.awaited)
        if self._has_store:
            try:
                return self._sync()
            except store_errors():
                self._has_store = False
                lost = AttemptEnd(1, f"lost the first launcher, on {self._group.host}")
                self._begin_ending(self._own_failure() or lost)
        if self._running:
            return None
        self._close()
        return AttemptEnd((self._end or AttemptEnd(1)).code)

    def _pass_on(self, number: int) -> None:
        have_it = self._reaper.has_had(number)
        # A scheduler may warn of its time limit with SIGURG, and a script that handles it may then exit.
        is_heard = number == signal.SIGURG and any(rank.survives(number) for rank in self._running)
        if number not in self._group.signals.harmless or is_heard:
            if self.shutdown.forward(number, have_it):
                self._log("signal", signal=name_of(number))
            return
        for rank in () if have_it else self._running:
            rank.process.send_signal(number)
        if number == signal.SIGTSTP:
            self._suspend()

    def _suspend(self) -> None:
        """The kernel drops a SIGTSTP that would stop a session's leader, which each rank is."""
        if ranks := [rank for rank in self._running if not rank.survives(signal.SIGTSTP)]:
            for rank in ranks:
                rank.signal_group(signal.SIGSTOP)
            self._group.signals.suspend()
            for rank in ranks:
                rank.signal_group(signal.SIGCONT)

    def _reap(self) -> None:
        for rank in [rank for rank in self._running if rank.process.poll() is not None]:
            code, name = None if rank.signal_name else rank.code, rank.signal_name
            self._log("exit", rank=rank.number, exit_code=code, signal=name, by_launcher=rank.by_launcher)
            self._running.remove(rank)

    def _sync(self) -> AttemptEnd | None:
        """Proposes an end to the other launchers, and takes up the one that holds."""
        own, now = None if self._end else self._own_failure(), self._clock.now
        if own is None and self._running and now - self._synced_at < SYNC_EVERY_S:
            return None
        found, self._synced_at = self._check_liveness(), now
        if proposed := own or found:
            self._store.compare_set("end", "", json.dumps(asdict(proposed)))
        if not self._running and self._state is not AttemptState.CLOSED:
            self._close()
            self._report()
        # Counted before the end is read, since a launcher proposes its end before it is done.
        all_done = self._store.add("done", 0) >= self._group.env.size
        if self._end is None and self._store.check(["end"]):
            self._begin_ending(AttemptEnd(**json.loads(self._store.get("end"))))
        if self._running:
            return None
        if self._end is None:
            return AttemptEnd(0) if all_done or now >= self.shutdown.kill_at else None
        # mpirun and torchrun kill all once one has exited, so none leaves while others are still writing.
        if not all_done and now < self._leave_at:
            return None
        may_restart = self._end.may_restart and all_done and not self._store.check(["final"])
        return replace(self._end, may_restart=may_restart)

    def _own_failure(self) -> AttemptEnd | None:
        failed, is_lone = [rank for rank in self._ranks if rank.code], self._group.env.is_lone
        if not failed:
            return None
        first = min(failed, key=lambda rank: rank.ended_at)
        if self._running and (is_lone or time.monotonic() - first.ended_at < PEER_DEATH_S):
            return None
        code = first.code or 1
        if any(rank.has_stopped_on_nan() for rank in self._ranks):
            return AttemptEnd(EXIT_NAN)  # A rank has said why, and a restart would meet the same NaN.
        if code == EXIT_REQUEUE or self.shutdown.was_requested:
            if first.by_launcher:
                notify(f"rank {first.number} was killed, since it did not end in time (see --grace)")
            return AttemptEnd(code, is_orderly=code == EXIT_REQUEUE or self.shutdown.kill_at < math.inf)
        how = f"died of {first.signal_name}" if first.signal_name else f"failed with exit code {code}"
        reason = f"rank {first.number} on {socket.gethostname()} {how}"
        return AttemptEnd(code, reason, may_restart=True, is_plain_exit=is_lone and not first.signal_name)

    def _check_liveness(self) -> AttemptEnd | None:
        if self._liveness.is_neighbour_silent():
            launcher = f"launcher {self._liveness.neighbour} of {self._group.env.size}"
            return AttemptEnd(1, f"{launcher} has been silent for {SILENT_S:g} s")
        timeout = self._options.hang_timeout
        if timeout is None or self.shutdown.kill_at < math.inf:
            return None
        progress = [rank.received.pop(RankMessage.MADE_PROGRESS, None) is not None for rank in self._ranks]
        is_idle = self._liveness.idle_s(any(progress)) > timeout + 2 * SYNC_EVERY_S
        if is_idle and any(rank.code is None for rank in self._running):
            return AttemptEnd(EXIT_HUNG, f"no rank has made progress for {timeout:g} s", may_restart=True)
        return None

    def _begin_ending(self, end: AttemptEnd) -> None:
        if self._end:
            return
        self._end = end
        if self._state is AttemptState.RUNNING:
            self._state = AttemptState.ENDING
        if end.reason:
            self._log("abort", exit_code=end.code, reason=end.reason)
            if not self._has_store:
                notify(end.reason)
        if end.code == EXIT_HUNG and not any(rank.code for rank in self._ranks):
            self._stacks.request(self._running)
        exit_unasked = end.is_orderly and (end.code == EXIT_REQUEUE or self.shutdown.was_requested)
        self._leave_at = self.shutdown.begin(terminate=not exit_unasked, with_grace=end.is_orderly)

    def _close(self) -> None:
        if self._state is not AttemptState.CLOSED:
            self._state = AttemptState.CLOSED
            # A script that has finished or saved may have detached a process on purpose, such as an upload.
            self._reaper.close(kill=any(rank.code not in (0, EXIT_REQUEUE) for rank in self._ranks))
            is_clean = not (any(rank.code for rank in self._ranks) or self.shutdown.was_requested)
            for rank in self._ranks:
                rank.close(with_children=not is_clean)

    def _report(self) -> None:
        """Shows the output of failed ranks, and tells the other launchers that this one is done."""
        was_stopped = self.shutdown.was_requested or any(rank.has_stopped_on_nan() for rank in self._ranks)
        if was_stopped or any(RankMessage.REFUSED in rank.received for rank in self._ranks):
            self._store.set("final", "")
        failed = [r for r in self._ranks if r.code and not r.by_launcher and r.code != EXIT_REQUEUE]
        shown = [[], *(rank.output.tail.splitlines()[-1:] for rank in self._ranks if rank.number == 0)]
        for rank in () if was_stopped else sorted(failed, key=lambda rank: rank.ended_at):
            lines = rank.output.tail.splitlines()[-SHOWN_LINES:]
            if lines[-1:] not in shown and self._group.is_among_first(self._shown_key, SHOWN_FAILURES):
                notify(f"the last output of rank {rank.number}:")
                write_all(2, b"\n".join(lines) + b"\n")
            shown.append(lines[-1:])
        self._store.add("done", 1)
