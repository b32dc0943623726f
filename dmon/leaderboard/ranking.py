"""Chooses the metric by which runs are ranked, and gives each its place."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dmon import words
from dmon.leaderboard import labels, settings
from dmon.leaderboard.results import Result, Score
from dmon.snapshot import Snapshot
from parsers import names

# A run with less than this share of the longest one's steps is marked as shorter.
SHORTER_SHARE = 0.9
# A random search draws values with many digits, of which the fewest that tell them apart are shown.
SETTING_DIGITS = (3, 4, 6)
MAX_SETTING_CHARS = 20


@dataclass(frozen=True)
class Standing:
    """One run on the leaderboard."""

    result: Result
    # From 1, and shared in a tie. None for a run that has a fault or lacks the metric.
    place: int | None
    label: str
    # Its figures for the metric that the runs are ranked by.
    score: Score | None
    # Why it has no place, or its result's caveat.
    remark: str | None
    is_shorter: bool
    # Its text for each of the leaderboard's settings that it has.
    settings: dict[str, str]

    @property
    def run(self) -> Snapshot:
        return self.result.run


@dataclass(frozen=True)
class Leaderboard:
    """Runs with their places."""

    # In the order in which the runs were given.
    given: tuple[Standing, ...]
    # One run's score, whose name, goal and way of counting hold for all. None if no run has a reading.
    metric: Score | None
    # The short names of the settings that differ, the most telling first.
    settings: tuple[str, ...]

    @property
    def standings(self) -> list[Standing]:
        """The best first, and those without a place last."""
        return sorted(self.given, key=lambda each: (each.place is None, each.place, bool(each.result.fault)))

    @property
    def ranked_by(self) -> str:
        """As in "best eval loss"."""
        if self.metric is None:
            return "nothing"
        name = "eval loss" if self.metric.name == names.EVAL_LOSS else self.metric.name
        return f"{'best' if self.metric.counts_best else 'recent'} {name}"

    @property
    def notes(self) -> list[str]:
        """Why the places may mislead."""
        placed = [each.run for each in self.given if each.place]
        notes = []
        if len(units := sorted({f"{run.step_unit}s" for run in placed})) > 1:
            notes.append(f"The runs count {words.listed(units, 'and')}, so their lengths are not compared.")
        elif shorter := sum(each.is_shorter for each in self.given):
            longest = f"{max(run.step or 0 for run in placed):,} {units[0]}"
            notes.append(
                f"* {words.counted(shorter, 'run')} ranked on less than the longest one's {longest}."
            )
        chosen = [each.result for each in self.given if each.run.headline and each.run.headline.chosen]
        logged = [each.headline for each in chosen if each.headline]
        if chosen and (wanted := chosen[0].run.headline) and not logged:
            notes.append(f"No run has logged {wanted.name}.")
        elif name := next((each.name for each in logged if not each.goal), None):
            notes.append(f"To rank by {name}, choose {name}:max or {name}:min.")
        return notes


def rank(results: Sequence[Result]) -> Leaderboard:
    scores = _scores(results)
    metric = next(filter(None, scores), None)
    lacking = f"no {metric.name if metric else 'readings'}".replace(names.EVAL_LOSS, "eval")
    places = _places([None if each.fault else score for each, score in zip(results, scores, strict=True)])
    placed = [each.run for each, place in zip(results, places, strict=True) if place]
    longest = max(run.step or 0 for run in placed) if len({run.step_unit for run in placed}) == 1 else 0
    differing = settings.differing([each.settings for each in results])
    texts = _setting_texts(results, differing)
    rows = zip(results, places, _labels(results, differing, texts), scores, texts, strict=True)
    standings = tuple(
        Standing(
            result,
            place,
            label,
            score,
            result.fault or (result.caveat if score else lacking),
            place is not None and (result.run.step or 0) < SHORTER_SHARE * longest,
            own,
        )
        for result, place, label, score, own in rows
    )
    return Leaderboard(standings, metric, tuple(settings.short_names(differing).values()))


def _places(scores: list[Score | None]) -> list[int | None]:
    keys = [None if each is None else -each.value if each.goal == "max" else each.value for each in scores]
    ordered = sorted(key for key in keys if key is not None)
    return [None if key is None else bisect_left(ordered, key) + 1 for key in keys]


def _scores(results: Sequence[Result]) -> list[Score | None]:
    """The chosen headline. Else a reward, the evaluations or the loss: the first that half the runs have."""
    headlines = [each.headline if each.headline and each.headline.goal else None for each in results]
    is_chosen = any(each.run.headline and each.run.headline.chosen for each in results)
    if is_chosen and any(headlines):
        return headlines
    candidates = [
        _of_usual_name([each.reward for each in results]),
        [each.evaluation for each in results],
        _of_usual_name([each.other_evaluation for each in results]),
        [each.loss for each in results],
        _of_usual_name(headlines),
    ]
    sound = [not each.fault and each.run.step is not None for each in results]
    counts = [
        sum(bool(score) and counts for score, counts in zip(each, sound, strict=True)) for each in candidates
    ]
    common = (
        each for each, count in zip(candidates, counts, strict=True) if count and 2 * count >= sum(sound)
    )
    return next(common, None) or next(filter(any, candidates), candidates[-1])


def _of_usual_name(scores: list[Score | None]) -> list[Score | None]:
    uses = Counter(each.name for each in scores if each)
    usual = max(uses, key=uses.__getitem__, default=None)
    return [each if each and each.name == usual else None for each in scores]


def _setting_texts(results: Sequence[Result], differing: list[str]) -> list[dict[str, str]]:
    texts: list[dict[str, str]] = [{} for _ in results]
    for name, short in settings.short_names(differing).items():
        values = {at: each.settings[name] for at, each in enumerate(results) if name in each.settings}
        for at, text in zip(values, _shortened(list(values.values())), strict=True):
            texts[at][short] = text
    return texts


def _shortened(values: list[Any]) -> list[str]:
    """The values of one setting, as short as keeps different ones apart."""
    exact = [settings.as_text(each) for each in values]
    if all(isinstance(each, str) for each in values):
        exact = labels.differing_parts(exact)
        forms = [exact]
    else:
        forms = [[settings.as_text(each, digits) for each in values] for digits in SETTING_DIGITS]
    short = ([words.cut(text, MAX_SETTING_CHARS) for text in form] for form in forms)
    return next((form for form in short if len(set(form)) == len(set(exact))), exact)


def _labels(results: Sequence[Result], differing: list[str], texts: list[dict[str, str]]) -> list[str]:
    """Runs from several paths may have one name. A name says more than an output folder or a date."""
    uses = Counter(each.run.name for each in results)
    named = [each.run.name if uses[each.run.name] == 1 else str(each.run.path) for each in results]
    runs = [each.settings for each in results]
    is_bookkeeping = all(settings.is_bookkeeping(name, runs) for name in differing)
    return labels.labels(named, [{}] * len(texts) if is_bookkeeping else texts)
