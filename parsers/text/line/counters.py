"""Picks out of a line's numbers those that can say how far training has come.

Names give the first choice. `series/counter_check.py` overrules it where the numbers behave otherwise.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import zip_longest
from typing import NamedTuple

from parsers.formats import FORMATS
from parsers.lines.prefixes import Span
from parsers.text.line.fields import GAP, NumberField
from parsers.vocabulary import EVAL_WORDS, is_reward


class CounterKind(IntEnum):
    """What a counter counts, by how likely it is to run through the whole job. A line's highest wins."""

    EPOCH = 0
    BATCH = 1
    STEP = 2
    GLOBAL = 3


_NOT_A_COUNTER = re.compile(
    r"(?:^|[_/.-])(?:per|max|min|total|warmup|every|best|micro|skipped|nan|of|num|n|save|log|logging|start|last|next"
    r"|accum|accumulation|decay|time|timing|(?<!loss_)in|size|ms|s|sec|tokens|samples|loss|lr|resume|init|stop|end|first|data)[_/.-][a-z]+$"
)
_PHASE = rf"(?:^|[_/.-])(?:(?:train|training|{EVAL_WORDS})[_/])?"
_NUMBERED = r"(?:_?(?:num|no|nr|number|id|count))?$"
_FORMATS_STEP_NAMES = "|".join(each.step_name for each in FORMATS if each.step_name)
_NAMES = {
    CounterKind.GLOBAL: r"(?:^|[_/.-])(?:global_?(?:steps?|iter|iteration)|opt(?:im|imizer)?_step"
    rf"|{_FORMATS_STEP_NAMES})$|^total_(?:it|iter|step)$|^global_step/max",
    CounterKind.BATCH: rf"{_PHASE}(?:mini)?batch(?:_?(?:idx|index))?{_NUMBERED}"
    r"|(?:iter|iteration|step)_?(?:idx|index)$",
    CounterKind.STEP: rf"{_PHASE}(?:step|iter|iteration|itr|it|update|upd){_NUMBERED}"
    r"|^(?:train_|current_|cur_|completed_)?(?:steps|iters|iterations|updates)$",
    CounterKind.EPOCH: rf"{_PHASE}(?:epoch|ep|epo)(?:_?(?:idx|index))?{_NUMBERED}|^(?:e|epochs|round)$",
}
_KINDS = [(re.compile(pattern), kind) for kind, pattern in _NAMES.items()]
# These count the steps of a line with a reward. Elsewhere, `timesteps` may be a diffusion model's.
_COUNTS_EXPERIENCE = re.compile(r"episodes?|(?:total_|num_)?timesteps|(?:total_)?env_steps")
_PROGRESS = re.compile(rf"|(?:\w+_)?(?:train|training|progress|batches|{EVAL_WORDS})(?:_ema)?")
# The form of PyTorch's first tutorial: `[1,  2000] loss: 2.1`.
_EPOCH_AND_BATCH = re.compile(r"\[ {0,6}(\d{1,6}), {1,8}(\d{1,9})\]")
_STEPS_BEFORE = re.compile(r"\b(?:steps?|iters?)\W*$", re.IGNORECASE)
# The word of a counter without a name, such as `[50/400]`.
UNNAMED = "/"

# Whole numbers that can rise as steps do, and count something else.
_COUNTS_NO_STEPS = re.compile(
    r"tok|sampl|smpl|example|seen|frame|image|img|word|seq|sent|elapsed|sec|wall|dur|mem|byte|size|scale|len"
    r"|line|rank|gpu|node|device|proc|worker|seed|fold|layer|class|acc|correct|epoch|skip|nan|date|stamp|perc"
    r"|pct|progress|lr|loss|reward|score|flop|param|eta|remain|patience|(?:^|[_/])(?:time|t|ts|ms)(?:$|_)"
)
NAMES_STEPS = re.compile(r"step|iter|batch|update")
_NAMES_THE_TOTAL = re.compile(r"(?:total|max)_(?:steps|iters|iterations|updates)")


class CounterChoice(NamedTuple):
    """Overrules the names, by a `Candidate.label`."""

    taken: str | None = None
    refused: str | None = None


BY_NAME = CounterChoice()


@dataclass(frozen=True)
class Candidate:
    """A whole number that could be the step."""

    # The same on every line that has this number: its name, or else the signs around it.
    label: str
    span: Span
    # What its name says that it counts, if anything.
    kind: CounterKind | None
    field: NumberField

    @property
    def is_after_slash(self) -> bool:
        return self.span == self.field.total

    @property
    def names_the_total(self) -> bool:
        return bool(_NAMES_THE_TOTAL.fullmatch(self.label))


@dataclass(frozen=True)
class StepCounter:
    """A number that counts steps, batches or epochs."""

    field: NumberField
    kind: CounterKind
    # The same for every line that counts the same thing.
    word: str


@dataclass
class LineCounters:
    """A line's numbers, sorted by their use."""

    step: StepCounter | None
    epoch: NumberField | None
    others: list[NumberField]
    candidates: list[Candidate]
    # The step by the names alone.
    by_name: Candidate | None


def find_counters(text: str, fields: list[NumberField], choice: CounterChoice) -> LineCounters:
    steps, epoch, others = _sort_by_name(text, fields)
    # Beside `iter`, `step` is the optimizer's.
    best = max(steps, key=lambda c: (c.kind, c.field.total is not None, c.word == "step"), default=None)
    if best and best.word == UNNAMED and not epoch and _STEPS_BEFORE.search(text, 0, best.field.span[0]):
        best = replace(best, kind=CounterKind.STEP)
    kinds = {counter.field: counter.kind for counter in (*steps, *filter(None, [best]))}
    candidates = _candidates(text, [field for field in fields if field is not epoch], kinds)
    by_name = next((each for each in candidates if best and each.span == best.field.span), None)
    found = LineCounters(best, epoch, others, candidates, by_name)
    taken = next((each for each in candidates if each.label == choice.taken), None)
    if taken and (taken.field.key or len(fields) > 1):
        _take(found, taken)
    elif by_name and by_name.label == choice.refused:
        found.step = None
    return found


def _sort_by_name(
    text: str, fields: list[NumberField]
) -> tuple[list[StepCounter], NumberField | None, list[NumberField]]:
    counters: list[StepCounter] = []
    others: list[NumberField] = []
    pair = _EPOCH_AND_BATCH.search(text)
    in_pair = {pair.span(1): CounterKind.EPOCH, pair.span(2): CounterKind.BATCH} if pair else {}
    for field, following in zip_longest(fields, fields[1:]):
        if field.span in in_pair:
            counters.append(StepCounter(field, in_pair[field.span], UNNAMED))
        elif (kind := _kind_of(text, field, following)) is not None:
            counters.append(StepCounter(field, kind, _word_of(field)))
        elif field.key:
            others.append(field)
    epoch = next((counter.field for counter in counters if counter.kind is CounterKind.EPOCH), None)
    steps = [counter for counter in counters if counter.kind is not CounterKind.EPOCH]
    # Beside an episode's number, `steps` is its length.
    if epoch is None and all(each.word == "steps" for each in steps) and (counter := _of_experience(others)):
        others = [each for each in [*others, *(step.field for step in steps)] if each is not counter]
        steps = [StepCounter(counter, CounterKind.STEP, _word_of(counter))]
    if epoch is None and len(steps) > 1 and steps[0].word == steps[1].word == UNNAMED:
        # `[1/10][50/400]`
        epoch = steps.pop(0).field
    return steps, epoch, others


def _of_experience(fields: list[NumberField]) -> NumberField | None:
    if not any(is_reward(field.key) or "score" in field.key for field in fields):
        return None
    return next((each for each in fields if each.whole and _COUNTS_EXPERIENCE.fullmatch(each.key)), None)


def _word_of(field: NumberField) -> str:
    return UNNAMED if _PROGRESS.fullmatch(field.key) else re.split(r"[_/.-]", field.key)[-1]


def _candidates(
    text: str, fields: list[NumberField], kinds: dict[NumberField, CounterKind]
) -> list[Candidate]:
    found: list[Candidate] = []
    seen: Counter[str] = Counter()
    for field in fields:
        is_plain = field.whole and not field.unit and field.multiple == 1
        if field in kinds or (is_plain and not _COUNTS_NO_STEPS.search(field.key)):
            label = field.key or _signs_around(text, field)
            seen[label] += 1
            label += "'" * (seen[label] - 1)
            found.append(Candidate(label, field.span, kinds.get(field), field))
            if field.total and field in kinds:
                found.append(Candidate(f"{label} after its slash", field.total, kinds[field], field))
    return found


def _signs_around(text: str, field: NumberField) -> str:
    before, after = text[: field.span[0]].rstrip()[-1:], text[field.end :].lstrip()[:1]
    return "N".join("" if sign.isalnum() or sign == GAP else sign for sign in (before, after))


def _take(found: LineCounters, taken: Candidate) -> None:
    field = taken.field
    found.others = [each for each in found.others if each is not field]
    if taken.is_after_slash:
        # `epoch/batch`
        found.epoch = found.epoch or replace(field, total=None)
        field = replace(field, span=taken.span, total=None)
    kind = taken.kind or (CounterKind.BATCH if found.epoch else CounterKind.STEP)
    found.step = StepCounter(field, kind, _word_of(field))


def _kind_of(text: str, field: NumberField, following: NumberField | None) -> CounterKind | None:
    if field.unit not in ("", "it"):
        return None
    if field.whole and field.multiple == 1 and _PROGRESS.fullmatch(field.key):
        if field.total or field.unit == "it":
            return CounterKind.BATCH
        # `Train: 3 [50/400]`
        before_batch = field.key and following and following.total and not following.key
        return CounterKind.EPOCH if before_batch else None
    kind = next((kind for pattern, kind in _KINDS if pattern.search(field.key)), None)
    if kind is None:
        return None
    if kind is not CounterKind.GLOBAL and _NOT_A_COUNTER.search(re.sub("_(?:num|idx|index)$", "", field.key)):
        return None
    if field.multiple != 1:
        return kind if kind >= CounterKind.STEP else None
    # Tables and JSON often hold every number as a float.
    in_table_or_json = field.tied and (not field.name_span[1] or text[field.name_span[1]] in "'\"")
    as_float = kind >= CounterKind.STEP and in_table_or_json and text[slice(*field.span)][-2:-1] == "."
    return kind if field.whole or as_float else None
