"""Works out what a line says and where. The result holds for every line that differs only in its digits."""

import re
from dataclasses import dataclass, field, replace

import msgspec

from parsers import names
from parsers.formats import Format, find_format
from parsers.prefixes import Span, launcher_prefix, rank_tag
from parsers.text.columns import Column, demoted, in_evaluation, name_columns
from parsers.text.counters import Counter, Reach, find_counters
from parsers.text.fields import GAP, Field, blank, scan, without_noise
from parsers.text.statements import read_statements
from parsers.text.tables import Header, read_header, read_row
from parsers.timestamps import Stamp, find_stamps
from parsers.vocabulary import UNSPOKEN, Meaning, key_of, meaning_of, plain_name

_BAR = re.compile(r"%\|\||\[[=>.]{5}|\xe2\x94[\x80\x81]|\dit \[")
_SETTINGS = re.compile(
    r"Namespace\(|\b(?:args|arguments|config|hparams|hyperparameters)\b ?[:=(]"
    r"|(?:\s--\w.{0,200}){2}|Arguments\("
    # Megatron and its offspring list their arguments with a row of dots before each value.
    r"|\s\s[a-z]{1,30}_\w{1,60}(?<!loss) \.{3,80} ",
    re.IGNORECASE,
)
_CODE = re.compile(r"^\W*(?:def|if|for|assert|return|print\w*|import)\b[ (]|\+= |f['\"].{0,200}\{")
_TRAINER_DICT = re.compile(r"\{'(?:eval_)?\w{0,40}loss': ", re.IGNORECASE)
_UNIX_TIME_KEYS = {"time", "timestamp", "ts", "wall_time", "walltime", "created_at", "unix_time", "t"}
_UNIX_TIME = re.compile(r"\d{10}(?:\.\d+)?")
_RANK_KEY = re.compile(r"(?:\w*(?:\d|global|train|info)_)?rank")
_TORN_ROW = re.compile(r"[,;\t\"]*\d[\d.,;\t \"e+-]*")
_A_SETTING = re.compile(r"[:=.] *(?:true|false|none|null)$", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z]{2,}")
# Beside its names and numbers, a line of a record has at most a logger's name and a few words.
_MAX_LOOSE_WORDS = 3


@dataclass(frozen=True)
class Dialect:
    """What is known of a file that changes how its lines read."""

    named_formats: bool = True
    json_lines: bool = False
    # A bare number in front of a line is its step, not a launcher's label.
    labels_are_steps: bool = False
    header: Header | None = None


@dataclass(eq=False)
class Layout:
    """Where the parts of a line lie, and what they are."""

    # Any of: count, total, epoch, epochs, rank, task, local_rank, host, unix_time.
    spans: dict[str, Span] = field(default_factory=dict)
    stamp: Stamp | None = None
    columns: list[Column] = field(default_factory=list)
    statements: dict[str, Span] = field(default_factory=dict)
    # Names that hold digits, which tell apart lines of one shape.
    numbered_names: list[Span] = field(default_factory=list)
    reach: Reach | None = None
    counter_word: str = ""
    named: Format | None = None
    header: Header | None = None
    bar: bool = False
    # A bar with no words in front of it.
    untitled: bool = False
    in_table: bool = False
    bare_label: bool = False
    # The line's counters, or the line as a heading, belong to an evaluation.
    evaluating: bool = False
    # Nothing but named numbers, so it can be one line of a longer record.
    only_pairs: bool = False
    indented: bool = False
    # Hugging Face's Trainer prints its readings as a dict, and their step only in its bar.
    trainer_dict: bool = False
    from_pattern: bool = False
    decimal_comma: bool = False
    blank: bool = False
    damaged: bool = False

    def column(self, name: str) -> Column | None:
        return next((column for column in self.columns if column.meaning.name == name), None)


def analyse(line: str, dialect: Dialect) -> Layout:
    """The layout of a clean line, decoded with one character for each byte."""
    layout, text = _read_marks(line, dialect)
    body = text.lstrip(GAP)
    if not body.strip():
        layout.blank = True
        return layout
    if dialect.json_lines and not _is_json(line):
        return Layout(damaged=True)
    layout.indented = body.startswith(("  ", "\t", " \t"))
    layout.bar = bool(_BAR.search(text))
    layout.untitled = layout.bar and not _WORD.search(text.partition("%|")[0])
    layout.statements = read_statements(line)
    claimed = find_format(body) if dialect.named_formats else None
    layout.named = claimed[0] if claimed else None
    if claimed and claimed[1].re.groupindex:
        found, shift = claimed[1], len(text) - len(body)
        groups = [name for name, value in found.groupdict().items() if value]
        return _with_groups(
            layout, {name: (found.start(name) + shift, found.end(name) + shift) for name in groups}
        )
    if dialect.header and (row := read_row(text, dialect.header)):
        fields, layout.decimal_comma = row
        layout.in_table = True
    elif header := read_header(text):
        layout.header = header
        return layout
    elif dialect.header and dialect.header.is_csv and _TORN_ROW.fullmatch(body):
        return Layout(damaged=True)
    elif _SETTINGS.search(text) or _CODE.search(body) or "finished" in layout.statements:
        return layout
    else:
        text = without_noise(text)
        fields = scan(text)
    _read_numbers(layout, text, fields)
    return layout


def analyse_statements(line: str) -> Layout:
    """The layout of a line that can hold no reading."""
    prefix = launcher_prefix(line)
    spans = {"host": prefix.host} if prefix.host else {}
    return Layout(
        spans, statements=read_statements(line), bare_label=prefix.bare, blank=not line[prefix.end :].strip()
    )


def analyse_match(line: str, groups: dict[str, Span], dialect: Dialect) -> Layout:
    """The layout of a line that one of the user's patterns matched."""
    layout = _with_groups(_read_marks(line, replace(dialect, labels_are_steps=False))[0], groups)
    if layout.spans.get("task") in groups.values() and "rank" not in groups:
        del layout.spans["task"]
    layout.from_pattern = True
    return layout


def _read_marks(line: str, dialect: Dialect) -> tuple[Layout, str]:
    """Who printed a line and when, and its text with gaps in their place."""
    prefix = launcher_prefix(line)
    layout = Layout(bare_label=prefix.bare)
    marks = {"task": prefix.task, "local_rank": prefix.local_rank, "rank": prefix.rank, "host": prefix.host}
    if prefix.bare and dialect.labels_are_steps:
        marks["count"], marks["task"] = prefix.task, None
        layout.reach, layout.counter_word = Reach.STEP, "label"
    stamps = find_stamps(line)
    layout.stamp = next((stamp for stamp in stamps if stamp.dated), None)
    text = blank(line, (0, prefix.end))
    for stamp in stamps:
        text = blank(text, stamp.span)
    if tag := rank_tag(text.replace(GAP, "|")):
        if not tag.local or not (marks["task"] or marks["local_rank"] or marks["rank"]):
            marks["rank"] = tag.number
        text = blank(
            text, (tag.span[0] + (text[tag.span[0]] == ","), tag.span[1] - (text[tag.span[1] - 1] == " "))
        )
    layout.spans = {name: span for name, span in marks.items() if span}
    return layout, text


def _read_numbers(layout: Layout, text: str, fields: list[Field]) -> None:
    layout.trainer_dict = bool(_TRAINER_DICT.search(text))
    counter, epoch, others = find_counters(text, fields)
    if layout.trainer_dict and epoch and not counter:
        # The Trainer's epoch is a fraction, which only happens to be whole here.
        others, epoch = [*others, epoch], None
    layout.trainer_dict &= not counter
    _place_counters(layout, counter, epoch)
    if layout.named and layout.named.epochs_from_zero:
        layout.spans.pop("epochs", None)
    readings = []
    for each in others:
        if each.key in _UNIX_TIME_KEYS and _UNIX_TIME.fullmatch(text[slice(*each.span)].replace(",", ".")):
            layout.spans["unix_time"] = each.span
        elif each.whole and _RANK_KEY.fullmatch(each.key):
            layout.spans.setdefault("rank", each.span)
        else:
            readings.append(each)
    layout.columns = name_columns(text, readings, layout.named)
    loss = layout.column(names.LOSS)
    if loss and not counter and not epoch and not _stands_alone(loss, text):
        layout.columns[layout.columns.index(loss)] = demoted(loss)
        loss = None
    first = counter.field if counter else epoch
    layout.evaluating = bool(in_evaluation(text, first.span[0] if first else len(text))) and not loss
    layout.evaluating |= bool(first and first.key.startswith(("val", "eval", "test")))
    layout.evaluating &= not _A_SETTING.search(text)
    layout.numbered_names = [each.name_span for each in readings if re.search(r"\d", each.key)]
    loose = "".join(
        text[before.end if before else 0 : (after.name_span[0] or after.span[0]) if after else None]
        for before, after in zip([None, *fields], [*fields, None], strict=True)
    )
    layout.only_pairs = (
        bool(readings)
        and all(each.tied or each.unit or not each.whole for each in readings)
        and (layout.reach is not None or all(each.key or each.total for each in fields))
        and (
            layout.reach is not None
            or 2 * sum(not each.name_span[1] for each in readings) <= len(readings) + 1
        )
        and len(_WORD.findall(loose)) <= _MAX_LOOSE_WORDS + sum(not each.name_span[0] for each in fields) * 3
    )


def _stands_alone(loss: Column, text: str) -> bool:
    """Whether a loss is believable on a line without a counter."""
    return loss.meaning.grade > UNSPOKEN and not text[slice(*loss.span)].lstrip("-").isdigit()


def _place_counters(layout: Layout, counter: Counter | None, epoch: Field | None) -> None:
    if counter:
        layout.reach, layout.counter_word = counter.reach, counter.word
        layout.spans["count"] = counter.field.span
        if counter.field.total:
            layout.spans["total"] = counter.field.total
    if epoch:
        layout.spans["epoch"] = epoch.span
        if epoch.total:
            layout.spans["epochs"] = epoch.total
        if layout.reach is None:
            layout.reach, layout.counter_word = Reach.EPOCH, "epoch"


def _with_groups(layout: Layout, groups: dict[str, Span]) -> Layout:
    for name, span in groups.items():
        if name in ("step", "epoch", "total", "rank"):
            layout.spans["count" if name == "step" else name] = span
        else:
            exact = name != plain_name(name)
            meaning = Meaning(name, grade=9) if exact else meaning_of(key_of(name))
            if not exact and meaning.name in groups:
                meaning = Meaning(name)
            if not layout.column(meaning.name):
                layout.columns.append(Column(span, meaning, plain_name(name)))
    if "step" in groups:
        layout.reach, layout.counter_word = Reach.STEP, "step"
    elif "epoch" in groups:
        layout.reach, layout.counter_word = Reach.EPOCH, "epoch"
        if "total" in groups:
            layout.spans["epochs"] = layout.spans.pop("total")
    layout.only_pairs = True
    return layout


def _is_json(line: str) -> bool:
    # Python's json module writes these, though they are not JSON.
    strict = re.sub(r"-?\b(?:NaN|Infinity)\b", "0", line)
    try:
        msgspec.json.decode(strict, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        # A log that opens with its settings as JSON goes on with other text, which is no damage.
        return not line.lstrip().startswith('{"') and not (line.rstrip().endswith("}") and '":' in line)
    return True
