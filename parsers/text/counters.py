"""Picks out of a line's numbers those that say how far training has come."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum

from parsers.text.fields import Field
from parsers.vocabulary import EVAL_WORDS


class Reach(IntEnum):
    """How likely a counter is to run through the whole job. The highest on a line is its counter."""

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
_KINDS = [
    (
        re.compile(
            r"(?:^|[_/.-])(?:global_?(?:steps?|iter|iteration)|gstep|num_updates|opt(?:im|imizer)?_step)$|^total_(?:it|iter|step)$|^global_step/max"
        ),
        Reach.GLOBAL,
    ),
    (
        re.compile(
            rf"{_PHASE}(?:batch|minibatch)(?:_?(?:idx|index))?{_NUMBERED}|(?:iter|iteration|step)_?(?:idx|index)$"
        ),
        Reach.BATCH,
    ),
    (
        re.compile(
            rf"{_PHASE}(?:step|iter|iteration|itr|it|update|upd){_NUMBERED}|^(?:train_)?(?:steps|iters|iterations|updates)$"
        ),
        Reach.STEP,
    ),
    (
        re.compile(rf"{_PHASE}(?:epoch|ep|epo)(?:_?(?:idx|index))?{_NUMBERED}|^(?:e|epochs|round)$"),
        Reach.EPOCH,
    ),
]
_PROGRESS = re.compile(rf"|(?:\w+_)?(?:train|training|progress|batches|{EVAL_WORDS})(?:_ema)?")
# The form of PyTorch's first tutorial: `[1,  2000] loss: 2.1`.
_EPOCH_AND_BATCH = re.compile(r"\[ {0,6}(\d{1,6}), {1,8}(\d{1,9})\]")


@dataclass(frozen=True)
class Counter:
    field: Field
    reach: Reach
    # The same for every line that counts the same thing.
    word: str


def find_counters(text: str, fields: list[Field]) -> tuple[Counter | None, Field | None, list[Field]]:
    """A line's step counter, its epoch, and its other numbers."""
    counters: list[Counter] = []
    others: list[Field] = []
    pair = _EPOCH_AND_BATCH.search(text)
    for index, field in enumerate(fields):
        following = fields[index + 1] if index + 1 < len(fields) else None
        if pair and field.span in (pair.span(1), pair.span(2)):
            counters.append(Counter(field, Reach.EPOCH if field.span == pair.span(1) else Reach.BATCH, "/"))
        elif (reach := _reach(text, field, following)) is not None:
            word = (
                re.split(r"[_/.-]", field.key)[-1]
                if field.key and not _PROGRESS.fullmatch(field.key)
                else "/"
            )
            counters.append(Counter(field, reach, word))
        elif field.key:
            others.append(field)
    epoch = next((counter.field for counter in counters if counter.reach is Reach.EPOCH), None)
    steps = [counter for counter in counters if counter.reach is not Reach.EPOCH]
    if epoch is None and len(steps) > 1 and steps[0].word == steps[1].word == "/":
        # `[1/10][50/400]`
        epoch = steps.pop(0).field
    best = max(steps, key=lambda counter: (counter.reach, counter.field.total is not None), default=None)
    if (
        best
        and best.word == "/"
        and not epoch
        and re.search(r"(?i)\b(?:steps?|iters?)\W*$", text[: best.field.span[0]])
    ):
        best = replace(best, reach=Reach.STEP)
    return best, epoch, others


def _reach(text: str, field: Field, following: Field | None) -> Reach | None:
    if field.multiple != 1 or field.unit not in ("", "it"):
        return None
    if field.whole and _PROGRESS.fullmatch(field.key):
        if field.total or field.unit == "it":
            return Reach.BATCH
        # `Train: 3 [50/400]`
        return Reach.EPOCH if field.key and following and following.total and not following.key else None
    for pattern, reach in _KINDS:
        if pattern.search(field.key):
            if reach is not Reach.GLOBAL and _NOT_A_COUNTER.search(
                re.sub(r"_(?:num|idx|index)$", "", field.key)
            ):
                return None
            # Tables and JSON often hold every number as a float.
            as_float = (
                reach >= Reach.STEP and _is_stored(text, field) and text[slice(*field.span)][-2:-1] == "."
            )
            return reach if field.whole or as_float else None
    return None


def _is_stored(text: str, field: Field) -> bool:
    name_end = field.name_span[1]
    return field.tied and (not name_end or text[name_end] in "'\"")
