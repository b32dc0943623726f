"""Decides which attempt of a job's other source belongs to which attempt of the run."""

import math

from dmon.discovery.joining.series import MIN_EQUAL, Series, equal_readings, place_by_values
from dmon.model.attempt import Attempt
from dmon.model.borrowing import Loan, own_series
from dmon.model.reading.table import Derived
from dmon.model.run import Run
from parsers import names


def loans_from(
    source: Run, attempts: list[Attempt], unnumbered: set[Attempt], is_own: bool
) -> dict[Attempt, Loan]:
    """With `is_own`, the source is known to be of the job that has just these attempts."""
    offered = [each for each in source.attempts if each.tables]
    spans = {
        attempt: span for attempt in attempts if len(span := _span(attempt, offered, attempt in unnumbered))
    }
    if is_own and len(spans) == len(offered):
        chosen = dict(zip(spans, offered, strict=True))
    else:
        fits = {
            attempt: _best_fit(attempt, span, offered, attempt in unnumbered)
            for attempt, span in spans.items()
        }
        chosen = {attempt: fit for attempt, fit in fits.items() if fit}
    loans = {}
    for attempt, fit in chosen.items():
        span, later = spans[attempt], attempts[attempts.index(attempt) + 1 :]
        # A source that spans attempts has only the readings that were kept.
        end = min((spans[each].first for each in later if chosen.get(each) is fit), default=math.inf)
        begins_earlier = len(span) >= MIN_EQUAL and fit.progress.step[0] < span.first - span.stride
        loans[attempt] = Loan(fit, span.first if begins_earlier else -math.inf, end)
    return loans


def history_before(source: Run, first: Loan) -> list[Loan]:
    """The attempts that only this source still holds, as when a resumed job has overwritten its log."""
    earlier = source.attempts[: source.attempts.index(first.attempt)]
    loans = [*map(Loan, earlier), Loan(first.attempt, end=first.first)]
    return [loan for loan in loans if len(loan.series(names.LOSS))]


def _span(attempt: Attempt, offered: list[Attempt], is_unnumbered: bool) -> Series:
    """The attempt's losses, or else its steps. A log without steps has those of its copy."""
    own = own_series(attempt, names.LOSS) or own_series(attempt, Derived.STEP)
    if not is_unnumbered:
        return own
    copies = (Loan(each).series(names.LOSS) for each in offered)
    found = [
        copy[start : start + len(own)] for copy in copies if (start := place_by_values(own, copy)) is not None
    ]
    return max(found, key=len, default=own[:0])


def _best_fit(attempt: Attempt, span: Series, offered: list[Attempt], is_unnumbered: bool) -> Attempt | None:
    def fits(other: Attempt) -> bool:
        theirs = Loan(other).series(names.LOSS if other.tables_by_rank(names.LOSS) else Derived.STEP)
        if not len(theirs) or theirs.first > span.last or theirs.last < span.first:
            return False
        if attempt.procs:
            return not theirs.timed or (
                theirs.times[0] <= span.times[-1] and span.times[0] <= theirs.times[-1]
            )
        # The steps that were done again may differ, but not the first ones.
        return is_unnumbered or equal_readings(span[:MIN_EQUAL], theirs) is not None

    def distance(other: Attempt) -> float:
        return float(abs(other.progress.step[0] - span.first) + abs(other.progress.step[-1] - span.last))

    return min(filter(fits, offered), key=distance, default=None)
