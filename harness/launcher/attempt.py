"""One attempt of a job: watches this launcher's ranks, and ends them when any rank anywhere fails."""

import json
import math
import signal
import socket
import time
from dataclasses import asdict, dataclass

import torch.distributed as dist

from harness.errors import EXIT_HUNG, EXIT_REQUEUE, say
from harness.launcher.output import write_all
from harness.launcher.rank import Rank
from harness.launcher.team import Team
from harness.link import Note
from harness.options import Options
from harness.records import Log

# From SIGTERM or Ctrl-C to SIGKILL, for ranks that are not expected to save anything.
KILL_AFTER_S = 8.0
# After SIGKILL. A process stuck in a driver cannot be killed, and must not hold the launcher too.
ABANDON_AFTER_S = 30.0
# An exception is often only the echo of a peer's sudden death, which gets this long to be seen first.
ECHO_S = 0.5
TALK_EVERY_S = 0.5
# A rank whose heartbeat thread has not run for this long holds the GIL or is stopped.
STALL_S = 5.0
STACK_ANSWER_S = 0.5
# Another launcher that shows no life for this long has lost its node.
SILENT_S = 120.0
# A longer gap between two polls means that the job was suspended, which counts towards no time limit.
MAX_GAP_S = 2.0
# Failed ranks whose last output goes to the console. The rest are nearly always their victims.
SHOWN_FAILURES = 2
SHOWN_LINES = 30


@dataclass(frozen=True)
class Ending:
    code: int
    reason: str = ""
    may_restart: bool = False
    # The ranks are leaving of their own accord, and may still be saving.
    orderly: bool = False


class Attempt:
    def __init__(
        self,
        number: int,
        ranks: list[Rank],
        team: Team,
        options: Options,
        log: Log,
        inbox: list[signal.Signals],
    ) -> None:
        self._number, self._team, self._options, self._log, self._inbox = number, team, options, log, inbox
        self._store = dist.PrefixStore(f"attempt/{number}", team.store)
        self._ranks, self._running = ranks, list(ranks)
        self._ending: Ending | None = None
        self._is_done = self._is_alone = False
        self._signalled_at: dict[signal.Signals, float] = {}
        self._now, self._polled_at = 0.0, time.monotonic()
        self._talked_at = self._stalls_at = 0.0
        self._kill_at = self._terminate_at = self._leave_at = math.inf
        self._asked: list[Rank] = []
        self._changed: dict[str, tuple[int, float]] = {}

    def poll(self) -> Ending | None:
        """How the attempt ended, once every launcher's ranks are gone."""
        self._now += min(time.monotonic() - self._polled_at, MAX_GAP_S)
        self._polled_at = time.monotonic()
        while self._inbox:
            self._pass_on(self._inbox.pop(0))
        self._reap()
        self._report_stalls()
        self._enforce_deadlines()
        if not self._is_alone:
            try:
                return self._agree()
            except dist.DistError:
                self._is_alone = True
                lost = Ending(1, f"lost the first launcher, on {self._team.host}")
                self._begin_ending(self._own_ending() or lost)
        if self._running:
            return None
        if not self._is_done:
            self._close_ranks()
        return Ending((self._ending or Ending(1)).code)

    def kill(self) -> None:
        for rank in self._running:
            rank.end(signal.SIGKILL)

    def _pass_on(self, number: signal.Signals) -> None:
        if self._now - self._signalled_at.get(number, -math.inf) < ECHO_S:
            return  # From the terminal, and again from the outer launcher.
        notes = {note for rank in self._running for note in list(rank.notes)}
        if number == signal.SIGINT:
            is_lone = self._team.seat.size * len(self._ranks) == 1
            patience = self._options.grace if is_lone else KILL_AFTER_S
            patience *= number not in self._signalled_at  # A second Ctrl-C means now.
        elif Note.RESUMES in notes:
            patience = self._options.grace
        elif number == signal.SIGUSR1:
            patience = math.inf  # A script's own handler may save and train on.
        else:
            patience = (
                self._options.grace if Note.HANDLES in notes else min(KILL_AFTER_S, self._options.grace)
            )
        self._signalled_at[number] = self._now
        self._kill_at = min(self._kill_at, self._now + patience)
        self._log.write_ahead("signal", signal=number.name, attempt=self._number)
        for rank in self._running:
            rank.send(signal.SIGTERM if number in (signal.SIGHUP, signal.SIGQUIT) else number)

    @property
    def _is_told_to_stop(self) -> bool:
        return any(
            number != signal.SIGUSR1 or self._now - at <= self._options.grace + KILL_AFTER_S
            for number, at in self._signalled_at.items()
        )

    def _reap(self) -> None:
        gone = [rank for rank in self._running if rank.process.poll() is not None]
        for rank in gone:
            self._log.write_ahead(
                "exit",
                rank=rank.number,
                exit_code=None if rank.signal_name else rank.code,
                signal=rank.signal_name,
                attempt=self._number,
                by_launcher=rank.by_launcher,
            )
            self._running.remove(rank)

    def _report_stalls(self) -> None:
        if self._asked and self._now - self._stalls_at >= STACK_ANSWER_S:
            for rank in self._asked:
                stack = rank.stack()
                event = "hang" if self._ending else "stall"
                self._log.write_ahead(
                    event, rank=rank.number, attempt=self._number, state=rank.state(), stack=stack
                )
                if self._ending and stack:
                    rank.output.keep(f"harness: the job hung with this rank at:\n{stack}".encode())
            self._asked = []
        elif self._now - self._stalls_at >= STALL_S and not self._ending:
            overdue = time.monotonic() - STALL_S
            alive = [rank for rank in self._running if rank.heard_at and rank.code is None]
            self._ask_for_stacks([rank for rank in alive if max(list(rank.heard_at.values())) < overdue])

    def _ask_for_stacks(self, ranks: list[Rank]) -> None:
        self._asked, self._stalls_at = ranks, self._now
        for rank in ranks:
            rank.ask_for_stack()

    def _enforce_deadlines(self) -> None:
        if self._now >= self._terminate_at and not self._asked:
            self._terminate_at = math.inf
            for rank in self._running:
                if rank.code is None:
                    rank.end(signal.SIGTERM)
        if self._now >= self._kill_at:
            self.kill()
        if self._now >= self._kill_at + ABANDON_AFTER_S and self._running:
            say(f"rank {self._running[0].number} does not die of SIGKILL; its node may need a reboot")
            self._running = []

    def _agree(self) -> Ending | None:
        own = None if self._ending else self._own_ending()
        if own is None and self._running and self._now - self._talked_at < TALK_EVERY_S:
            return None
        found = self._watch_team()
        self._talked_at = self._now
        if proposed := own or found:
            self._store.compare_set("ending", "", json.dumps(asdict(proposed)))
        if not self._running and not self._is_done:
            self._finish()
        # Counted before the ending is read, since a launcher states its ending before it is done.
        all_done = self._store.add("done", 0) >= self._team.seat.size
        if self._ending is None and self._store.check(["ending"]):
            self._begin_ending(Ending(**json.loads(self._store.get("ending"))))
        if self._running:
            return None
        if self._ending is None:
            return Ending(0) if all_done or self._now >= self._kill_at else None
        # mpirun and torchrun kill all once one has exited, so none leaves while others are still writing.
        if not all_done and self._now < self._leave_at:
            return None
        may_restart = self._ending.may_restart and all_done and not self._store.check(["final"])
        return Ending(self._ending.code, self._ending.reason, may_restart)

    def _own_ending(self) -> Ending | None:
        failed = [rank for rank in self._ranks if rank.code]
        if not failed or (self._running and self._team.seat.size * len(self._ranks) == 1):
            return None
        first = min(failed, key=lambda rank: rank.heard_at.get(Note.ENDED, -math.inf))
        if self._running and time.monotonic() - first.heard_at.get(Note.ENDED, -math.inf) < ECHO_S:
            return None
        code = first.code or 1
        if code == EXIT_REQUEUE or self._is_told_to_stop:
            if first.by_launcher:
                say(f"rank {first.number} did not end in time after the signal, and was killed (see --grace)")
            return Ending(code, orderly=code == EXIT_REQUEUE or self._kill_at < math.inf)
        how = f"died of {first.signal_name}" if first.signal_name else f"failed with exit code {code}"
        return Ending(code, f"rank {first.number} on {socket.gethostname()} {how}", may_restart=True)

    def _watch_team(self) -> Ending | None:
        """Each launcher looks after the next one, and all of them after the job's progress."""
        seat, timeout = self._team.seat, self._options.hang_timeout
        self._store.add(f"alive/{seat.index}", 1)
        neighbour = (seat.index + 1) % seat.size
        if self._unchanged_for(f"alive/{neighbour}") > SILENT_S:
            return Ending(1, f"launcher {neighbour} of {seat.size} has been silent for {SILENT_S:g} s")
        if timeout is None or self._ending or self._kill_at < math.inf:
            return None
        moved = any([rank.notes.pop(Note.MOVED, None) is not None for rank in self._ranks])  # noqa: C419
        has_begun = self._store.add("moved", moved) > 0
        idle_s = self._unchanged_for("moved")
        if has_begun and idle_s > timeout + 2 * TALK_EVERY_S and any(r.code is None for r in self._running):
            return Ending(EXIT_HUNG, f"no rank has moved for {timeout:g} s", may_restart=True)
        return None

    def _unchanged_for(self, counter: str) -> float:
        value = self._store.add(counter, 0)
        if counter not in self._changed or self._changed[counter][0] != value:
            self._changed[counter] = (value, self._now)
        return self._now - self._changed[counter][1]

    def _begin_ending(self, ending: Ending) -> None:
        if self._ending:
            return
        self._ending = ending
        if ending.reason:
            self._log.write_ahead("abort", attempt=self._number, exit_code=ending.code, reason=ending.reason)
        if ending.reason and self._is_alone:
            say(ending.reason)
        if ending.code == EXIT_HUNG and not any(rank.code for rank in self._ranks):
            self._ask_for_stacks([rank for rank in self._running if rank.code is None])
        if not ending.orderly or (ending.code != EXIT_REQUEUE and not self._is_told_to_stop):
            self._terminate_at = self._now
        patience = self._options.grace if ending.orderly else KILL_AFTER_S
        self._kill_at = min(self._kill_at, self._now + patience)
        self._leave_at = self._now + patience + ABANDON_AFTER_S

    def _close_ranks(self) -> None:
        self._is_done = True
        is_clean = not any(rank.code for rank in self._ranks) and not self._is_told_to_stop
        for rank in self._ranks:
            rank.close(with_children=not is_clean)

    def _finish(self) -> None:
        self._close_ranks()
        if self._is_told_to_stop or any(Note.REFUSED in rank.notes for rank in self._ranks):
            self._store.set("final", "")
        failed = [r for r in self._ranks if r.code and not r.by_launcher and r.code != EXIT_REQUEUE]
        shown = [[], *(rank.output.tail.splitlines()[-1:] for rank in self._ranks if rank.number == 0)]
        for rank in sorted(failed, key=lambda rank: rank.heard_at.get(Note.ENDED, -math.inf)):
            last_line = rank.output.tail.splitlines()[-1:]
            is_news = last_line not in shown and not self._is_told_to_stop
            shown.append(last_line)
            if is_news and self._team.is_among_first(f"shown/{self._number}", SHOWN_FAILURES):
                say(f"the last output of rank {rank.number}:")
                write_all(2, b"\n".join(rank.output.tail.splitlines()[-SHOWN_LINES:]) + b"\n")
        self._store.add("done", 1)
