"""Checks the step counter against how a line's whole numbers behave from one loss to the next."""

from collections import Counter

from parsers.text.line.counters import BY_NAME, NAMES_STEPS, Candidate, CounterChoice, CounterKind
from parsers.text.series.job import JobTracker
from parsers.text.series.state import LogLine, NeedsReparse, ReaderState, to_number

# The check ends when the counter in force has given this many points, or after this many lines.
_ENOUGH_POINTS, _MAX_LINES = 40, 2048
# Each change has the file read again.
_MAX_CHANGES = 6
# Unmarked ranks and micro-batches repeat a step. So a named step may stand still for this many lines
# before another counter replaces it, and for this many before a number without a counter's name does.
_PATIENCE, _PATIENCE_WITH_UNKNOWN = 8, 32
# Larger numbers are Unix times, addresses and counts of tokens.
_MAX_UNKNOWN_COUNT = 1e9


class _Behaviour:
    """How one number has moved along the lines."""

    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate
        self.value = -1.0
        self._epoch: float | None = None
        # The lines that had it, the points that it would give, and how often it has fallen within an epoch.
        self.lines = self.points = self.falls = 0
        self.strides: Counter[float] = Counter()

    def add(self, value: float, epoch: float | None) -> None:
        self.lines += 1
        if self.points and value > self.value:
            self.strides[value - self.value] += 1
        self.falls += value < self.value and epoch == self._epoch
        self.points += value != self.value or epoch != self._epoch
        self.value, self._epoch = value, epoch

    @property
    def rises_evenly(self) -> bool:
        rises, usual = self.strides.total(), max(self.strides.values(), default=0)
        return usual >= 2 and rises - usual <= max(1, rises / 4) and 20 * self.falls <= rises

    @property
    def is_erratic(self) -> bool:
        """Such as the length of an episode."""
        rises = self.strides.total()
        return self.falls >= max(3, rises / 2) and 2 * len(self.strides) > rises

    @property
    def stands_still(self) -> bool:
        return not self.strides and not self.falls


class CounterCheck:
    """Watches one rank's first losses, and has the file read again if another counter fits them better."""

    def __init__(self, state: ReaderState, job: JobTracker) -> None:
        self._state, self._learned, self._job = state, state.learned, job
        self.active = True
        self._rank: int | None = None
        self._lines = self._epochs = 0
        self._epoch: float | None = None
        self._numbers: dict[str, _Behaviour] = {}
        self._distant: _Behaviour | None = None
        self._under_heading = False
        # The numbers of the record's lines above its loss, by label.
        self._above: dict[str, tuple[Candidate, float]] = {}

    def note_other(self, line: LogLine) -> None:
        """Take a line outside the series, which may hold the step of the loss below it."""
        layout = line.plan.layout
        if layout.only_pairs and layout.counter_kind is None and not layout.evaluating:
            self._above |= {k: v for k, v in _numbers_of(line).items() if NAMES_STEPS.search(k)}

    def note_loss(self, line: LogLine, heading: LogLine | None, distant: LogLine | None) -> None:
        """Take a line of the series.

        `heading` is the line above with its counter, and `distant` any such line since the last loss.
        """
        counted, above, self._above = heading or line, self._above, {}
        layout = counted.plan.layout
        if layout.bar or layout.from_pattern or layout.trainer_dict or layout.counter_word == "label":
            self.active = False
            return
        if self._lines and line.rank != self._rank:
            return
        self._rank, self._lines = line.rank, self._lines + 1
        own_epoch = counted.number(counted.plan.epoch)
        epoch = self._state.epoch if own_epoch is None else own_epoch
        self._epochs, self._epoch = self._epochs + (epoch != self._epoch), epoch
        if distant and (count := distant.count()) is not None and distant.plan.layout.by_name:
            self._check_distant(distant.plan.layout.by_name, count, epoch)
        self._under_heading = heading is not None
        numbers = _numbers_of(counted) | ({} if layout.by_name else above)
        for label, (candidate, value) in numbers.items():
            # In `epoch/batch`, the number before the slash is the epoch.
            its_epoch = numbers[label.partition(" ")[0]][1] if candidate.is_after_slash else epoch
            behaviour = self._numbers.setdefault(label, _Behaviour(candidate))
            behaviour.add(value, its_epoch)
            if candidate.names_the_total and self._lines > 1 and behaviour.stands_still:
                self._job.state_total(value)
        named = self._numbers[layout.by_name.label] if layout.by_name else None
        self._decide(named, [self._numbers[label] for label in numbers])

    def _check_distant(self, candidate: Candidate, count: float, epoch: float | None) -> None:
        self._distant = self._distant or _Behaviour(candidate)
        self._distant.add(count, epoch)
        learned = self._learned
        if (
            self._distant.points == self._lines
            and self._distant.rises_evenly
            and not learned.distant_headings
        ):
            learned.distant_headings, learned.loss_key, learned.settled_until = True, None, 0
            raise NeedsReparse

    def _decide(self, named: _Behaviour | None, numbers: list[_Behaviour]) -> None:
        learned, best = self._learned, self._best(named, numbers)
        if best is named:
            # A heading whose counter was refused is no heading any more, so that cannot be checked again.
            choice = BY_NAME if named or learned.counter.taken else learned.counter
        else:
            choice = CounterChoice(*(each.candidate.label if each else None for each in (best, named)))
        may_change = self._state.line_number > learned.counter_settled_until
        if may_change and choice != learned.counter and learned.counter_changes < _MAX_CHANGES:
            learned.counter, learned.counter_settled_until = choice, self._state.line_number
            learned.counter_changes += 1
            learned.counter_notice = _notice(named, best)
            learned.loss_key, learned.settled_until = None, 0
            raise NeedsReparse
        settled = best.points >= _ENOUGH_POINTS if best else not numbers and self._lines >= _ENOUGH_POINTS
        # A named counter that was set aside may yet move, once all ranks have printed its first value.
        settled &= named is None or best is named
        self.active = not (settled and may_change) and self._lines < _MAX_LINES

    def _best(self, named: _Behaviour | None, numbers: list[_Behaviour]) -> _Behaviour | None:
        better = [each for each in numbers if each is not named and self._replaces(each, named)]
        if better:
            return max(better, key=_by_name)
        if named is None:
            return None
        repeats = max(_PATIENCE, self._job.world.size or 0)
        is_stuck = named.stands_still and named.lines > repeats * named.points
        # An epoch's average follows the same last batch each time.
        is_stuck |= named.stands_still and self._under_heading and named.points > 2
        return None if is_stuck or (named.is_erratic and self._lines > _PATIENCE) else named

    def _replaces(self, other: _Behaviour, named: _Behaviour | None) -> bool:
        candidate = other.candidate
        is_known = candidate.kind is not None
        if not other.rises_evenly or (not is_known and other.value >= _MAX_UNKNOWN_COUNT):
            return False
        if not is_known and other.points < 0.9 * self._lines:
            return False
        if named is None:
            return other.points >= 2 * self._epochs
        first = named.candidate
        if candidate.is_after_slash:
            # No total rises with each line.
            return candidate.field.key == first.field.key and other.points > named.points
        if named.is_erratic:
            return True
        if other.falls and not named.stands_still:
            return False
        is_the_step = first.kind is not CounterKind.BATCH
        if is_the_step and named.lines <= (_PATIENCE if is_known else _PATIENCE_WITH_UNKNOWN):
            return False
        # The job's own step is kept where it moves at all, though it gives fewer points.
        is_sure = first.kind is CounterKind.GLOBAL or first.field.total or first.field.multiple != 1
        return other.points >= 2 * named.points and (named.stands_still or not is_sure)


def _numbers_of(line: LogLine) -> dict[str, tuple[Candidate, float]]:
    return {
        each.label: (each, to_number(line.text[line.plan.place(each.span)]) * each.field.multiple)
        for each in line.plan.layout.candidates
    }


def _by_name(number: _Behaviour) -> tuple[int, bool, float]:
    """Breaks a tie: a counter's name, then a name that holds one, then the number that has come less far."""
    candidate = number.candidate
    return candidate.kind or 0, bool(NAMES_STEPS.search(candidate.label)), -number.value


def _notice(named: _Behaviour | None, taken: _Behaviour | None) -> str | None:
    if named is None:
        if taken is None or taken.candidate.label == "[N]" or NAMES_STEPS.search(taken.candidate.label):
            return None
        number = f"the number `{taken.candidate.label}`" if taken.candidate.field.key else "a number"
        return f"names no step, so {number} that rises with each loss is taken for it"
    if taken is named or (not taken and named.stands_still and named.points > 2):
        return None
    if taken and (taken.candidate.is_after_slash or not named.candidate.field.key):
        return None
    instead = f"`{taken.candidate.label}` is taken as the step" if taken else "it is not used as the step"
    return f"has a counter `{named.candidate.label}` that does not rise with each loss, so {instead}"
