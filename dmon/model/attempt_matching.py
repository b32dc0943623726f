"""Decides which attempt of a job's other source belongs to which attempt of the run."""

import math

from dmon.discovery.joining.series import MIN_EQUAL, Series, equal_readings, place_by_values
from dmon.model.attempt import Attempt
from dmon.model.reading.table import Derived
from dmon.model.run import Run
from dmon.model.source_merging import SourceMatch, own_series
from parsers import names


def match_attempts(
    source: Run, attempts: list[Attempt], unnumbered: set[Attempt], is_own: bool
) -> dict[Attempt, SourceMatch]:
    """With `is_own`, the source is known to be of the job that has just these attempts."""
    candidates = [each for each in source.attempts if each.tables]
    spans = {
        attempt: span
        for attempt in attempts
        if len(span := _span(attempt, candidates, attempt in unnumbered))
    }
    if is_own and len(spans) == len(candidates):
        chosen = dict(zip(spans, candidates, strict=True))
    else:
        fits = {
            attempt: _best_fit(attempt, span, candidates, attempt in unnumbered)
            for attempt, span in spans.items()
        }
        chosen = {attempt: fit for attempt, fit in fits.items() if fit}
    matches = {}
    for attempt, fit in chosen.items():
        span, later = spans[attempt], attempts[attempts.index(attempt) + 1 :]
        # A source that spans attempts has only the readings that were kept.
        end = min((spans[each].first for each in later if chosen.get(each) is fit), default=math.inf)
        begins_earlier = len(span) >= MIN_EQUAL and fit.progress.step[0] < span.first - span.stride
        matches[attempt] = SourceMatch(fit, span.first if begins_earlier else -math.inf, end)
    return matches


def history_before(source: Run, first: SourceMatch) -> list[SourceMatch]:
    """The attempts that only this source still holds, as when a resumed job has overwritten its log."""
    earlier = source.attempts[: source.attempts.index(first.attempt)]
    matches = [*map(SourceMatch, earlier), SourceMatch(first.attempt, end=first.first)]
    return [match for match in matches if len(match.series(names.LOSS))]


def _span(attempt: Attempt, candidates: list[Attempt], is_unnumbered: bool) -> Series:
    """The attempt's losses, or else its steps. A log without steps has those of its copy."""
    own = own_series(attempt, names.LOSS) or own_series(attempt, Derived.STEP)
    if not is_unnumbered:
        return own
    copies = (SourceMatch(each).series(names.LOSS) for each in candidates)
    found = [
        copy[start : start + len(own)] for copy in copies if (start := place_by_values(own, copy)) is not None
    ]
    return max(found, key=len, default=own[:0])


def _best_fit(
    attempt: Attempt, span: Series, candidates: list[Attempt], is_unnumbered: bool
) -> Attempt | None:
    def fits(other: Attempt) -> bool:
        theirs = SourceMatch(other).series(names.LOSS if other.tables_by_rank(names.LOSS) else Derived.STEP)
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

    return min(filter(fits, candidates), key=distance, default=None)
