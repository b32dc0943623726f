"""Weighs the lines that announce an end, and withdraws one after which training goes on."""

import math
from typing import NamedTuple

from parsers.events import Outcome
from parsers.text.series.state import MAX_FALSE_CLAIMS, RICH_BAR, LogLine, NeedsReparse, ReaderState

# The last logged step may fall this far short of the total.
_NEAR_TOTAL = 0.9
# What a shell reports after SIGINT and SIGTERM.
_EXIT_CODES_OF_A_STOP = (130, 143)
# Rich's bar comes within this many lines of the announcement.
_LINES_TO_RICH_BAR = 3
_MAX_TEXT_BYTES = 400


class Ending(NamedTuple):
    """An outcome, and the line that states it."""

    outcome: Outcome
    line: int
    text: str
    planned: bool

    @property
    def precedence(self) -> int:
        """A closing line hides no failure or stop, and a signal during the clean-up undoes no finish."""
        return 2 if self.outcome == "failed" else int(self.planned)


class Progress(NamedTuple):
    """How far the job had come at a line."""

    step: float
    total: float | None
    total_is_doubtful: bool
    epochs: float | None
    # Further folds or trials are to come.
    parts_remain: bool


class EndingTracker:
    """Holds the ending in force, and the step at which it was announced."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._learned = state, state.learned
        self.ending: Ending | None = None
        self.step = math.inf
        # An ending before the first step, and the lines without a reading up to it.
        self._early: Ending | None = None
        self._early_gap = 0
        # The steps of the last failure or stop, of the last final save, and of the first summary.
        self._trouble_at = self._final_save_at = math.nan
        self._first_summary_at = math.inf

    def note(self, said: dict[str, bytes], text: bytes, at: Progress) -> None:
        """Take a line's statements; see `read_statements`."""
        if "resume" in said and self.ending and self.ending.outcome != "finished":
            self.withdraw()
        if "final_save" in said:
            self._final_save_at = at.step
        if "summary" in said:
            self._first_summary_at = min(self._first_summary_at, at.step)
        if not (outcome := self._outcome_of(said, at)):
            return
        if outcome != "finished":
            self._trouble_at = at.step
        false, number = self._false_claims(outcome), self._state.line_number
        if len(false) >= MAX_FALSE_CLAIMS or number <= max(false, default=0):
            return
        words = text[:_MAX_TEXT_BYTES].decode(errors="replace").strip()
        ending = Ending(outcome, number, words, planned="planned" in said)
        if math.isnan(at.step):
            self._early, self._early_gap = ending, self._state.gap
            return
        if not self.ending or ending.precedence > self.ending.precedence:
            self.ending = ending
        self.step = at.step

    def note_first_loss(self, line: LogLine, step: float) -> None:
        """An ending before the first step is about something else, unless that is a bar's only draw."""
        early = self._early
        bar = line.heading or line
        is_last_draw = bar.plan.layout.bar and RICH_BAR in bar.text and step > 1
        if early and is_last_draw and self._state.gap - self._early_gap <= _LINES_TO_RICH_BAR:
            self.ending, self.step = early, step

    def withdraw(self) -> None:
        """Training went on: reparse without the ending, if there is one."""
        if self.ending:
            self._false_claims(self.ending.outcome).append(self._state.line_number)
            raise NeedsReparse

    def _false_claims(self, outcome: Outcome) -> list[int]:
        return self._learned.false_endings if outcome == "finished" else self._learned.false_failures

    def _outcome_of(self, said: dict[str, bytes], at: Progress) -> Outcome | None:
        if code := int(said.get("exit_code", 0)):
            return "stopped" if code in _EXIT_CODES_OF_A_STOP else "failed"
        if "failed" in said and not at.parts_remain:
            return "failed"
        if "stopped" in said or "planned" in said:
            return "stopped"
        may_finish = at.step != self._trouble_at and not at.parts_remain
        return "finished" if may_finish and self._is_the_finish(said, at) else None

    def _is_the_finish(self, said: dict[str, bytes], at: Progress) -> bool:
        epoch, epochs = self._state.epoch, at.epochs
        if "finished" in said:
            # Some programs say so after each epoch. One that stops early has had more than the first.
            is_first_of_many = epoch is not None and epoch <= 1 and (epochs or 0) > epoch + 1
            return not is_first_of_many or (at.step == at.total and not at.total_is_doubtful)
        if "closing" not in said and "summary" not in said:
            return False
        if at.step == self._final_save_at:
            return True
        in_last_epoch = epoch is None or bool(epochs and epoch >= epochs - 1)
        is_near = in_last_epoch and at.step >= _NEAR_TOTAL * (at.total or 0)
        if "closing" in said:
            return is_near and not self._state.gap
        # A summary that earlier epochs did not print is the whole run's.
        return is_near and (epoch or 0) > 1 and at.step == self._first_summary_at
