"""Works out what a line says and where. The result holds for every line that differs only in its digits."""

import re
from dataclasses import replace
from itertools import pairwise

from parsers import names
from parsers.formats import TRAINER_DICT, find_format
from parsers.lines.prefixes import Span, launcher_prefix, rank_tag
from parsers.lines.timestamps import STAMP_PARTS, find_stamps
from parsers.text.line.columns import ValueColumn, demoted, in_evaluation, name_columns
from parsers.text.line.counters import (
    CounterChoice,
    CounterKind,
    StepCounter,
    find_counters,
)
from parsers.text.line.fields import GAP, NumberField, blank, find_fields, without_noise
from parsers.text.line.layout import Dialect, LineLayout
from parsers.text.line.prose import is_error, is_sentence, without_samples
from parsers.text.line.statements import read_statements
from parsers.text.line.tables import read_header, read_row
from parsers.vocabulary import IMPLIED_LOSS, STATED, Meaning, key_of, meaning_of, plain_name

# The groups of a pattern that give a line's position. Any other is a reading.
POSITION_GROUPS = {"step", "epoch", "total", "rank"}

_ENDINGS = {"finished", "closing", "stopped", "planned", "failed", "exit_code"}
_BAR = re.compile(r"%\|\||\[[=>.]{5}|\xe2\x94[\x80\x81]|\[(?<=\dit \[)|%(?<=\d%) \d+/\d+ \[\d")
_SETTINGS = re.compile(
    r"Namespace\(|\b(?:args|arguments|config|hparams|hyperparameters)\b ?[:=(]"
    r"|(?:\s--\w.{0,200}){2}|Arguments\("
    # Megatron and its forks list their arguments with a row of dots before each value.
    r"|\s\s[a-z]{1,30}_\w{1,60}(?<!loss) \.{3,80} ",
    re.IGNORECASE,
)
_CODE = re.compile(r"^\W*(?:def|if|for|assert|return|print\w*|import)\b[ (]|\+= |f['\"].{0,200}\{")
_UNIX_TIME_KEYS = {"time", "timestamp", "ts", "wall_time", "walltime", "created_at", "unix_time", "t"}
_UNIX_TIME = re.compile(r"\d{10}(?:\.\d+)?")
_RANK_KEY = re.compile(r"(?:\w*(?:\d|global|train|info)_)?rank")
_TORN_ROW = re.compile(r"[,;\t\"]*\d[\d.,;\t \"e+-]*")
_A_SETTING = re.compile(r"[:=.] *(?:true|false|none|null)$", re.IGNORECASE)
# A step in brackets that has grown longer than any launcher's label.
_LONG_LABEL = re.compile(r"\[(\d{5,12})\] ")
# Rich wraps a bar's metrics in a column at the right, also between a name and its value.
_WRAPPED_NAME = re.compile(r" {24,200}(?:[^ ]{1,60} ){0,6}([A-Za-z][\w/]{0,60}:) *")
_FLAG = re.compile(r"[:=] ?(?:True|False|None)\b")
_FLAGS_OF_SETTINGS = 4
_PLAIN_LOSS = re.compile(r"loss['\"]? ?[:=] ?\D{0,8}\d+\.\d", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z]{2,}")
# Beside its names and numbers, a line of a record has at most a logger's name and a few words.
_MAX_LOOSE_WORDS = 3


def analyse(line: str, dialect: Dialect) -> LineLayout:
    """The layout of a clean line, decoded with one character for each byte."""
    layout, text = _read_marks(line, dialect)
    body = text.lstrip(GAP)
    if not body.strip():
        layout.blank = True
        return layout
    layout.indented = body.startswith(("  ", "\t", " \t"))
    if wrapped := _WRAPPED_NAME.fullmatch(body):
        shift = len(text) - len(body)
        layout.spans["wrapped_name"] = (wrapped.start(1) + shift, wrapped.end(1) + shift)
    layout.bar = has_bar(text)
    layout.untitled_bar = layout.bar and not _WORD.search(text.partition("%")[0])
    if not layout.bar and (plain := without_samples(line, GAP)) != line:
        line, text = plain, without_samples(text, GAP)
    layout.statements = read_statements(line)
    if dialect.named_formats and (matched := find_format(body)):
        (layout.format, found), shift = matched, len(text) - len(body)
        if groups := [name for name, value in found.groupdict().items() if value]:
            spans = {name: (found.start(name) + shift, found.end(name) + shift) for name in groups}
            return _with_groups(layout, spans)
    if dialect.header and (row := read_row(text, dialect.header)):
        fields, layout.decimal_comma = row
        layout.table = dialect.header
    elif header := read_header(text):
        layout.header = header
        return layout
    elif dialect.header and dialect.header.is_csv and _TORN_ROW.fullmatch(body):
        return LineLayout(damaged=True)
    else:
        sentence = is_sentence(text)
        gives_nothing = sentence and "loss" not in text.lower()
        if (layout.indented or not gives_nothing) and _holds_no_reading(layout, text):
            return layout
        layout.sentence = sentence
        if gives_nothing:
            return layout
        text = without_noise(text)
        fields = find_fields(text)
    _read_numbers(layout, text, fields, dialect.counter)
    return layout


def has_bar(text: str) -> bool:
    return bool(_BAR.search(text))


def _holds_no_reading(layout: LineLayout, text: str) -> bool:
    """True for settings, source code, an error's text and a closing line."""
    if _SETTINGS.search(text) or _CODE.search(text.lstrip(GAP)) or _ENDINGS & layout.statements.keys():
        return True
    many_flags = len(_FLAG.findall(text)) >= _FLAGS_OF_SETTINGS and not _PLAIN_LOSS.search(text)
    return (many_flags and not layout.format) or (is_error(text) and not layout.bar)


def analyse_match(line: str, groups: dict[str, Span], dialect: Dialect) -> LineLayout:
    """The layout of a line that one of the user's patterns matched."""
    layout = _with_groups(_read_marks(line, replace(dialect, labels_are_steps=False))[0], groups)
    if layout.spans.get("task") in groups.values() and "rank" not in groups:
        del layout.spans["task"]
    layout.from_pattern = True
    return layout


def _read_marks(line: str, dialect: Dialect) -> tuple[LineLayout, str]:
    """A layout with the line's rank marks and timestamp, and its text with gaps in their place."""
    prefix = launcher_prefix(line)
    marks = {"task": prefix.task, "local_rank": prefix.local_rank, "rank": prefix.rank, "host": prefix.host}
    marks["node"] = prefix.node
    layout = LineLayout(marks, bare_label=prefix.bare)
    if dialect.labels_are_steps and ((long := _LONG_LABEL.match(line)) or prefix.bare):
        marks["count"], marks["task"] = long.span(1) if long else prefix.task, None
        layout.counter_kind, layout.counter_word = CounterKind.STEP, "label"
    stamps = find_stamps(line)
    layout.stamp = next((list(map(each.span, STAMP_PARTS)) for each in stamps if each["dated"]), [])
    text = blank(line, (0, prefix.end))
    for stamp in stamps:
        text = blank(text, stamp.span())
    if tag := rank_tag(text.replace(GAP, "|")):
        if not tag["device"] or not (marks["task"] or marks["local_rank"] or marks["rank"]):
            marks["rank"] = tag.span("number")
        start, end = tag.span()
        text = blank(text, (start + (text[start] == ","), end - (text[end - 1] == " ")))
    return layout, text


def _read_numbers(layout: LineLayout, text: str, fields: list[NumberField], choice: CounterChoice) -> None:
    layout.trainer_dict = bool(TRAINER_DICT.search(text))
    found = find_counters(text, fields, choice)
    counter, epoch, others = found.step, found.epoch, found.others
    layout.candidates, layout.by_name = found.candidates, found.by_name
    if epoch and "epochs" in layout.statements and "loss" not in text.lower():
        epoch = None
    if layout.trainer_dict and epoch and not counter:
        # The Trainer's epoch is a fraction, which only happens to be whole here.
        others, epoch = [*others, epoch], None
    layout.trainer_dict &= not counter
    _place_counters(layout, counter, epoch)
    readings = []
    for each in others:
        if each.key in _UNIX_TIME_KEYS and _UNIX_TIME.fullmatch(text[slice(*each.span)].replace(",", ".")):
            layout.spans["unix_time"] = each.span
        elif each.whole and _RANK_KEY.fullmatch(each.key):
            layout.spans["rank"] = layout.spans["rank"] or each.span
        else:
            readings.append(each)
    layout.columns = name_columns(text, readings, layout.format)
    loss = layout.column(names.LOSS)
    if loss and not counter and not epoch:
        if loss.meaning.priority <= IMPLIED_LOSS:
            # `mse` is the loss only beside a counter.
            layout.columns[layout.columns.index(loss)], loss = demoted(loss), None
        elif text[slice(*loss.span)].lstrip("-").isdigit() and not layout.trainer_dict:
            layout.may_be_setting, loss = True, None
    first = counter.field if counter else epoch
    layout.evaluating = in_evaluation(text, first.span[0] if first else len(text)) and not loss
    layout.evaluating |= bool(first and first.key.startswith(("val", "eval", "test")))
    layout.evaluating &= not _A_SETTING.search(text)
    layout.numbered_names = [each.name_span for each in readings if re.search(r"\d", each.key)]
    counted = layout.counter_kind is not None
    layout.only_pairs = not layout.sentence and _is_only_pairs(text, fields, readings, counted)


def _is_only_pairs(text: str, fields: list[NumberField], readings: list[NumberField], counted: bool) -> bool:
    if not readings or not all(each.tied or each.unit or not each.whole for each in readings):
        return False
    # `Gave up after 0.1 s.` is a short sentence, whose words name no metric.
    if text.rstrip().endswith(".") and all(not each.tied and each.key.count("_") >= 2 for each in readings):
        return False
    mostly_named = 2 * sum(not each.name_span[1] for each in readings) <= len(readings) + 1
    if not counted and not (mostly_named and all(each.key or each.total for each in fields)):
        return False
    loose = "".join(
        text[before.end if before else 0 : (after.name_span[0] or after.span[0]) if after else None]
        for before, after in pairwise([None, *fields, None])
    )
    return len(_WORD.findall(loose)) <= _MAX_LOOSE_WORDS + sum(not each.name_span[0] for each in fields) * 3


def _place_counters(layout: LineLayout, counter: StepCounter | None, epoch: NumberField | None) -> None:
    if counter:
        layout.counter_kind, layout.counter_word = counter.kind, counter.word
        layout.counter_multiple = counter.field.multiple
        layout.spans.update(count=counter.field.span, total=counter.field.total)
    elif epoch and layout.counter_kind is None:
        layout.counter_kind, layout.counter_word = CounterKind.EPOCH, "epoch"
    if epoch:
        from_zero = layout.format and layout.format.epochs_from_zero
        layout.spans.update(epoch=epoch.span, epochs=None if from_zero else epoch.total)


def _with_groups(layout: LineLayout, groups: dict[str, Span]) -> LineLayout:
    for name, span in groups.items():
        if name in POSITION_GROUPS:
            layout.spans["count" if name == "step" else name] = span
        else:
            exact = name != plain_name(name)
            meaning = Meaning(name, priority=STATED) if exact else meaning_of(key_of(name))
            if not exact and meaning.name in groups:
                meaning = Meaning(name)
            if not layout.column(meaning.name):
                layout.columns.append(ValueColumn(span, meaning, plain_name(name)))
    if "step" in groups:
        layout.counter_kind, layout.counter_word = CounterKind.STEP, "step"
    elif "epoch" in groups:
        layout.counter_kind, layout.counter_word = CounterKind.EPOCH, "epoch"
        if "total" in groups:
            layout.spans["epochs"] = layout.spans.pop("total")
    layout.only_pairs = True
    return layout
