"""Takes the plain metrics out of a line of `name=value` pairs, and leaves one stand-in in their place.

Where each line has other metrics, as in training on many tasks, no two lines have the same shape. What is
left of them does, and each name that is taken out is analysed only once.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from parsers import names
from parsers.formats import FORMATS, find_format, meaning_in_any_log
from parsers.text.line.alike import AlikeLine
from parsers.text.line.analysis import analyse
from parsers.text.line.columns import renames_numbers
from parsers.text.line.fields import GAP
from parsers.text.line.layout import Dialect, LineLayout
from parsers.text.line.prose import without_samples
from parsers.vocabulary import COMPONENT_LOSS, MAX_METRICS, Meaning, key_of

STAND_IN = "taken_out_metrics"

# A log with more layouts than this, of at least this many numbers, is taken to go on making new ones.
_USUAL_LAYOUTS, _MIN_COLUMNS = 48, 4
_MAX_LAYOUTS = 20_000
PLAIN_NAME = rb"[A-Za-z][A-Za-z0-9_/@.-]{0,80}"
# A longer whole number may be a time or bytes.
PLAIN_VALUE = rb"-?\d{1,7}(?:\.\d{1,30})?(?:e[-+]\d{1,3})?"
# The groups: all before the value, the name, and the value.
_PAIR = re.compile(
    # It opens the line or follows a digit.
    rb"((?:^|(?<=\d)(?:, ?|\t| [|-] |  ?))[\"']?(%b)[\"']?"
    # A space ties a name only to a number with decimals.
    rb"(?:: ?|=| (?=-?\d+\.\d)))"
    rb"(%b)"
    # No unit follows it.
    rb"(?=,(?!\d)|$|[}\t]| [|-] |  ?%b[:=])" % (PLAIN_NAME, PLAIN_VALUE, PLAIN_NAME)
)
_AFTER_A_SPACE = re.compile(rb" [^|-]")
# These may mean more in a format's line, or beside another name.
_NAMES_OF_FORMATS = {key for each in FORMATS for key in each.meanings} | {
    word
    for each in FORMATS
    for word in re.findall(r"\w{4,}", " ".join([each.signature, *each.statements]).lower())
}


class ShortLine(AlikeLine):
    """A line without its plain metrics."""

    # The name and the printed value of each, and whether any is a component of the loss.
    metrics: dict[str, bytes]
    has_components: bool


def names_on(text: bytes, layout: LineLayout) -> set[str]:
    """Those of a line's columns, and of any metrics that were taken out of it."""
    own = {column.own_name for column in layout.columns}
    return own - {STAND_IN} | text.metrics.keys() if isinstance(text, ShortLine) else own


class PlainPairs:
    """Knows which of a file's names are plain metrics wherever they stand."""

    def __init__(self, dialect: Dialect, has_room_for: Callable[[str], bool]) -> None:
        self._dialect, self._has_room_for = replace(dialect, json_lines=False), has_room_for
        self.are_worth_taking = False
        self._layouts: set[LineLayout] = set()
        # By printed name: the metric, None for a pair that stays, and "" for one past the limit of metrics.
        self._metrics: dict[bytes, str | None] = {}
        # The printed names of the metrics that are components of the loss.
        self.components: set[bytes] = set()
        # The names that stay on a line of each layout; None where none can be taken out.
        self._staying: dict[LineLayout, set[str] | None] = {}

    def note(self, layout: LineLayout) -> None:
        if len(layout.columns) >= _MIN_COLUMNS and not self.are_worth_taking:
            self._layouts.add(layout)
            self.are_worth_taking = len(self._layouts) > _USUAL_LAYOUTS

    def take_out(self, line: bytes) -> ShortLine | None:
        """None for a line without a plain metric."""
        parts, known = _PAIR.split(line), self._metrics
        rest, stand_in = [parts[0]], STAND_IN.encode()
        metrics: dict[str, bytes] = {}
        for before, name, value, after in zip(*[iter(parts[1:])] * 4, strict=True):
            metric = known[name] if name in known else self._learn(name)
            # After other text, the name may be the end of a longer one, as in `top1 acc=0.5`.
            if metric is None or (rest[-1] and _AFTER_A_SPACE.match(before)):
                rest += (before, value, after)
                continue
            if not metrics:
                rest.append(before.replace(name, stand_in) + b"0.0")
            metrics.setdefault(metric, value)
            rest.append(after)
        if not metrics:
            return None
        short = ShortLine(b"".join(rest))
        metrics.pop("", None)
        short.whole, short.metrics = line, metrics
        short.has_components = bool(self.components) and not self.components.isdisjoint(parts[2::4])
        return short

    def metric_named(self, name: bytes) -> str | None:
        """None for a name that is no plain metric, and "" for one past the limit of metrics."""
        return self._metrics[name] if name in self._metrics else self._learn(name)

    def reads_the_same(self, short: ShortLine, layout: LineLayout) -> bool:
        """Whether the rest of the line, which has this layout, leaves its plain metrics as they are."""
        if layout not in self._staying:
            if len(self._staying) > _MAX_LAYOUTS:
                self._staying.clear()
            own = {column.own_name for column in layout.columns}
            self._staying[layout] = own if self._leaves_names(short, layout) else None
        if short.has_components and not (layout.loss and layout.loss.meaning.priority > COMPONENT_LOSS):
            return False
        staying = self._staying[layout]
        return staying is not None and staying.isdisjoint(short.metrics)

    def _leaves_names(self, short: ShortLine, layout: LineLayout) -> bool:
        text = short.decode("latin-1")
        named = find_format(short.whole.decode("latin-1")) if self._dialect.named_formats else None
        if layout.format is not (named[0] if named else None) or layout.statements:
            return False
        # A row's metrics are taken out by their columns, which leaves the stand-in as the last one.
        is_plain = layout.table.columns[-1] == STAND_IN if layout.table else layout.only_pairs
        is_plain = is_plain and not layout.bar and without_samples(text, GAP) == text
        return is_plain and bool(layout.column(STAND_IN)) and not renames_numbers(text)

    def _learn(self, name: bytes) -> str | None:
        printed = name.decode()
        is_full = len(self._metrics) >= MAX_METRICS and not self._has_room_for(printed.lower())
        if is_full and "loss" not in printed.lower():
            return ""
        meaning = meaning_in_any_log(key_of(printed))
        is_component = meaning.name == names.LOSS and meaning.priority <= COMPONENT_LOSS
        metric = self._plain_metric(printed) if is_component or meaning.name not in names.ALL else None
        if len(self._metrics) < 2 * MAX_METRICS:
            self._metrics[name] = metric
        if is_component and metric:
            self.components.add(name)
        return metric

    def _plain_metric(self, name: str) -> str | None:
        """Tries the name between others: beside a reward it may count steps, and it may rename the next."""
        layout = analyse(f"loss=0.5 reward=0.5 {name}=1 next=1", self._dialect)
        meanings = [column.meaning for column in layout.columns[2:]]
        if len(meanings) != 2 or meanings != [Meaning(meanings[0].name), Meaning("next")]:
            return None
        if layout.statements or key_of(name) in _NAMES_OF_FORMATS:
            return None
        return meanings[0].name if self._has_room_for(meanings[0].name) else ""
