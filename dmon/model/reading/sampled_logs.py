"""A few of a large job's files, which show its newest step and its trouble between two reads of them all."""

import math
from collections import deque
from itertools import pairwise

from dmon.follow import Rewritten
from dmon.model.reading.log_file import POLL_SHARE, LogFile
from parsers import events
from parsers.harness_log.parser import HarnessParser

# The files of a job that has long been quiet are looked at this many seconds apart.
LONGEST_WAIT_S = 3.0
# A step is overdue after this many times the longest of the last few waits for one.
OVERDUE_WAITS, WAITS_KEPT = 1.5, 5
_TROUBLE = (events.Start, events.End, events.NonFinite, events.Launch, events.Exit, events.LauncherNote)


class SampledLogs:
    """Looks at what the first, the middle and the last rank and one launcher have added since the last round.

    None of it enters the run, whose curves would then be those of a few ranks. Since the ranks wait for each
    other, a failure or a hang of any rank shows here as a step that is overdue.
    """

    def __init__(self) -> None:
        self._logs: list[LogFile] = []
        self._next_look = -math.inf
        self.step: int | None = None
        # Both since the last round.
        self.has_grown = self.shows_trouble = False
        # The last few steps that were seen first here, each with when that was, on this host's clock.
        self._arrivals: deque[tuple[float, int]] = deque(maxlen=WAITS_KEPT + 1)
        self._was_overdue = False

    @property
    def step_came(self) -> float:
        """When `step` was first seen."""
        return self._arrivals[-1][0]

    def begin_again(self, logs: list[LogFile], now: float) -> None:
        """After a round of all these files."""
        ranks = [log for log in logs if log.spec.role == "log" and log.parsed.tables] or logs
        launchers = [log for log in logs if log.parsed.launches]
        self._logs = list(dict.fromkeys([ranks[0], ranks[len(ranks) // 2], ranks[-1], *launchers[:1]]))
        self.has_grown = self.shows_trouble = False
        self.step, self._next_look = None, -math.inf
        self.look(now)

    def look(self, now: float) -> None:
        if now < self._next_look or not self._logs:
            return
        for log in self._logs:
            try:
                self._look_at(log, now)
            except (Rewritten, events.Unreadable):
                self.has_grown = True
            except OSError:
                # The next round reports it.
                self.has_grown |= not log.problem
        waits = [later - earlier for (earlier, _), (later, _) in pairwise(self._arrivals)]
        if waits and not self._was_overdue and now - self.step_came > OVERDUE_WAITS * max(waits):
            self.shows_trouble = self._was_overdue = True
        silence_s = 0.0 if self.has_grown else now - max(log.last_write for log in self._logs)
        self._next_look = now + min(silence_s * POLL_SHARE, LONGEST_WAIT_S)

    def _look_at(self, log: LogFile, now: float) -> None:
        data = log.reader.peek()
        self.has_grown |= bool(data)
        if log.parsed.facts.format != "harness":
            return
        found = HarnessParser().feed(data)
        self.shows_trouble |= any(isinstance(event, _TROUBLE) for event in found)
        steps = [each.rows[-1, events.STEP] for each in found if isinstance(each, events.Readings)]
        newest = max([log.parsed.last_step, *(step + log.spec.step_offset for step in steps)])
        if newest < 0 or events.Start in map(type, found):
            return
        self.step = max(int(newest), self.step or 0)
        if not self._arrivals or self._arrivals[-1][1] != self.step:
            self._arrivals.append((now, self.step))
            self._was_overdue = False
