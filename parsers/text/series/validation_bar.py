"""Finds the validation batches that a training bar counts as its own, as Lightning's did before 2.0."""

from parsers.text.series.state import LearnedFormat, LogLine, NeedsReparse


class ValidationBar:
    """Such a bar moves on between two draws of the validation's bar, and keeps its last loss."""

    def __init__(self, learned: LearnedFormat) -> None:
        self._learned = learned
        # The training bar's last draw before the validation; None outside one.
        self.before: LogLine | None = None
        # The highest count of the validation's bar, and of the training bar since then.
        self._count = self._reached = 0.0

    def draw(self, line: LogLine, last_loss: LogLine | None) -> None:
        """Take a draw of an evaluation's bar."""
        count = line.count() or 0
        if self.before:
            moved_meanwhile = count > self._count > 0 and self._reached > (self.before.count() or 0)
            if moved_meanwhile and not self._learned.bar_counts_validation:
                self._learned.bar_counts_validation = True
                raise NeedsReparse
        elif last_loss and last_loss.plan.layout.bar and last_loss.plan.layout.format:
            self.before, self._reached = last_loss, last_loss.count() or 0
        self._count = count

    def batches_before(self, line: LogLine) -> float | None:
        """None for a draw that counts a validation batch. For any other, how many of those came before."""
        assert self.before
        count, trained = line.count() or 0, self.before.count() or 0
        counts_validation = self._learned.bar_counts_validation
        if count >= self._reached and line.loss() == self.before.loss():
            self._reached = count
            return None if counts_validation else 0
        if count >= self._reached:
            end = min(self._reached, count - 1)
        else:
            end = self.before.number(self.before.plan.total) or self._reached
        self.before = None
        return max(end - trained, 0) if counts_validation else 0
