"""Gives each number of a line the name and the scale under which it is kept."""

import re
from dataclasses import dataclass, replace

from parsers import names
from parsers.formats import NamedFormat, meaning_in_any_log
from parsers.lines.prefixes import Span
from parsers.text.line.fields import NumberField
from parsers.vocabulary import BYTES_IN, EVAL_WORDS, Meaning, as_eval_loss, is_evaluation, plain_name

# A phase word that stands alone sets the phase of the numbers after it; one inside `val_acc` does not.
_PHASE = re.compile(
    rf"(?=[vetd])(?<![\w/.-])(?:(?P<eval>{EVAL_WORDS})|train|training)"
    r"(?:(?![\w/-])|(?=\w{0,20}['\"]? ?[:=] ?\{)|(?=[_ ](?:epoch|step|iter|batch)\w*[ :=\[]+\d))",
    re.IGNORECASE,
)
# After these words a loss is a repeat of one printed elsewhere.
_REPEATS_A_LOSS = re.compile(
    r"\b(?:best|saved?|saving|resum\w+|loaded|restored|improved?|improvement|decreased|increased|reached"
    r"|stopping|lowest|previous|spike|detected|expected)\b(?![_ ]?\w{0,12}['\"]?\s?[:=]\s?[-\d.]+[ ,|])",
    re.IGNORECASE,
)
# In `train loss 2.1, val loss 2.3, lr 0.01`, the last number is not the evaluation's.
_OF_THE_WHOLE_LINE = re.compile(r"time|^lr$|learning|norm|tok|mem|elapsed|/s")
_LEADING_TRAIN = re.compile(r"^train_(?=\w+[/-])")
_NOT_METRICS = {"rank", "local_rank", "global_rank", "world_size", "line", "port", "eta", "of", "to", "at"}
# Without a unit, a memory figure of this many digits can only be bytes.
_BYTES_DIGITS = 8


@dataclass(frozen=True)
class ValueColumn:
    """One reading of a line."""

    span: Span
    meaning: Meaning
    # The name that it is kept under when another number with the same meaning has a higher priority.
    own_name: str


def in_evaluation(text: str, position: int) -> bool:
    """Whether the last phase word before a place in a line is an evaluation's."""
    phases = list(_PHASE.finditer(text, 0, min(position, 4096)))
    return bool(phases and phases[-1]["eval"])


def renames_numbers(text: str) -> bool:
    """Whether a line has a word that changes what the numbers after it mean."""
    return any(found["eval"] for found in _PHASE.finditer(text)) or bool(_REPEATS_A_LOSS.search(text))


def name_columns(text: str, fields: list[NumberField], named: NamedFormat | None) -> list[ValueColumn]:
    """The readings of a line, each name once."""
    phases = [(found.start(), (found["eval"] or "").lower()) for found in _PHASE.finditer(text, 0, 4096)]
    repeat = _REPEATS_A_LOSS.search(text) if "loss" in text.lower() else None
    columns: list[ValueColumn] = []
    for field in fields:
        if field.key in _NOT_METRICS:
            continue
        phase = next((word for start, word in reversed(phases) if start < field.span[0]), "")
        trains = any(column.meaning.name == names.LOSS for column in columns)
        if "train" in field.key or (trains and _OF_THE_WHOLE_LINE.search(field.key)):
            phase = ""
        if not ("loss" in field.key and repeat and repeat.start() < field.span[0]):
            columns.append(_column(field, phase, named))
    best: dict[str, ValueColumn] = {}
    for column in columns:
        if column.meaning.priority > best.setdefault(column.meaning.name, column).meaning.priority:
            best[column.meaning.name] = column
    for column in columns:
        if best[column.meaning.name] is not column:
            best.setdefault(column.own_name, demoted(column))
    return list(best.values())


def demoted(column: ValueColumn) -> ValueColumn:
    """The column as a plain metric under its own name."""
    return replace(column, meaning=column.meaning._replace(name=column.own_name, priority=0))


def _column(field: NumberField, phase: str, named: NamedFormat | None) -> ValueColumn:
    key = _LEADING_TRAIN.sub("", field.key)
    unit, multiple = field.unit, field.multiple
    is_large = multiple > 1 or (field.whole and field.span[1] - field.span[0] >= _BYTES_DIGITS)
    if not unit and "mem" in key and is_large:
        unit = "b"
    meaning = (named.meanings.get(key) if named else None) or meaning_in_any_log(key, unit)
    span = field.span
    if meaning.name == names.LOSS and (field.total or multiple != 1) and field.whole:
        meaning = Meaning(plain_name(key))
    if phase and not is_evaluation(key):
        key = f"{phase}_{key}"
        meaning = as_eval_loss(meaning, phase) if meaning.name == names.LOSS else Meaning(plain_name(key))
    if meaning.name == names.EVAL_LOSS and field.average:
        # Of `Loss: 0.9 (0.7)` on a batch, the running mean is the evaluation's result.
        span = field.average
    if meaning.name == plain_name(key) and unit in BYTES_IN and unit != "b":
        meaning = Meaning(f"{key}_{unit}")
    meaning = meaning._replace(scale=meaning.scale * multiple, in_percent=unit == "%")
    return ValueColumn(span, meaning, plain_name(key))
