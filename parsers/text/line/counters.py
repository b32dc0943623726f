"""Picks out of a line's numbers those that say how far training has come."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import zip_longest

from parsers.formats import FORMATS
from parsers.text.line.fields import NumberField
from parsers.vocabulary import EVAL_WORDS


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
    r"|^(?:train_)?(?:steps|iters|iterations|updates)$",
    CounterKind.EPOCH: rf"{_PHASE}(?:epoch|ep|epo)(?:_?(?:idx|index))?{_NUMBERED}|^(?:e|epochs|round)$",
}
_KINDS = [(re.compile(pattern), kind) for kind, pattern in _NAMES.items()]
_PROGRESS = re.compile(rf"|(?:\w+_)?(?:train|training|progress|batches|{EVAL_WORDS})(?:_ema)?")
# The form of PyTorch's first tutorial: `[1,  2000] loss: 2.1`.
_EPOCH_AND_BATCH = re.compile(r"\[ {0,6}(\d{1,6}), {1,8}(\d{1,9})\]")
_STEPS_BEFORE = re.compile(r"\b(?:steps?|iters?)\W*$", re.IGNORECASE)
# The word of a counter without a name, such as `[50/400]`.
_UNNAMED = "/"


@dataclass(frozen=True)
class StepCounter:
    """A number that counts steps, batches or epochs."""

    field: NumberField
    kind: CounterKind
    # The same for every line that counts the same thing.
    word: str


def find_counters(
    text: str, fields: list[NumberField]
) -> tuple[StepCounter | None, NumberField | None, list[NumberField]]:
    """A line's step counter, its epoch, and its other numbers."""
    counters: list[StepCounter] = []
    others: list[NumberField] = []
    pair = _EPOCH_AND_BATCH.search(text)
    in_pair = {pair.span(1): CounterKind.EPOCH, pair.span(2): CounterKind.BATCH} if pair else {}
    for field, following in zip_longest(fields, fields[1:]):
        if field.span in in_pair:
            counters.append(StepCounter(field, in_pair[field.span], _UNNAMED))
        elif (kind := _kind_of(text, field, following)) is not None:
            word = _UNNAMED if _PROGRESS.fullmatch(field.key) else re.split(r"[_/.-]", field.key)[-1]
            counters.append(StepCounter(field, kind, word))
        elif field.key:
            others.append(field)
    epoch = next((counter.field for counter in counters if counter.kind is CounterKind.EPOCH), None)
    steps = [counter for counter in counters if counter.kind is not CounterKind.EPOCH]
    if epoch is None and len(steps) > 1 and steps[0].word == steps[1].word == _UNNAMED:
        # `[1/10][50/400]`
        epoch = steps.pop(0).field
    best = max(steps, key=lambda counter: (counter.kind, counter.field.total is not None), default=None)
    if best and best.word == _UNNAMED and not epoch and _STEPS_BEFORE.search(text, 0, best.field.span[0]):
        best = replace(best, kind=CounterKind.STEP)
    return best, epoch, others


def _kind_of(text: str, field: NumberField, following: NumberField | None) -> CounterKind | None:
    if field.multiple != 1 or field.unit not in ("", "it"):
        return None
    if field.whole and _PROGRESS.fullmatch(field.key):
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
    # Tables and JSON often hold every number as a float.
    in_table_or_json = field.tied and (not field.name_span[1] or text[field.name_span[1]] in "'\"")
    as_float = kind >= CounterKind.STEP and in_table_or_json and text[slice(*field.span)][-2:-1] == "."
    return kind if field.whole or as_float else None
