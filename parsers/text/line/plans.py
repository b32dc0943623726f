"""Caches the analysis of a line by its shape: the line with every digit made 0.

Nearly all lines of a log share a few shapes, so nearly all are read by slicing at known places.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from operator import itemgetter

import msgspec

from parsers.lines.prefixes import Span, launcher_prefix
from parsers.lines.timestamps import unix_time
from parsers.text.line.alike import AlikeLine, has_floats, with_lists_alike, with_short_samples
from parsers.text.line.analysis import analyse, analyse_match, has_bar
from parsers.text.line.fields import GAP, without_ids
from parsers.text.line.hints import NUMBER, STATEMENT, TITLE, TRAINING, WORD, hints_of, may_give_a_reading
from parsers.text.line.layout import Dialect, LineLayout
from parsers.text.line.prose import (
    is_debug_output,
    is_paragraph,
    is_remark,
    with_samples_alike,
    without_samples,
)
from parsers.text.line.second_print import find_second_print
from parsers.text.line.statements import read_statements
from parsers.text.line.tables import TableHeader, is_grouped

TO_SHAPE = bytes.maketrans(b"123456789", b"000000000")
# Bounds the memory that a log of ever new lines can take.
_MAX_CACHED_BYTES = 4 << 20

_DECIMALS = re.compile(rb"(\.0(?<=0\.0))(0*)(?![0.])")
# A rate, a bar, or llm.c's step.
_SIGNS_OF_TRAINING = re.compile(rb"/[sS]\b|%\||\[[=>.]|:(?<=[sS]:)0")

_STEADY_PARTS = ("rank", "task", "local_rank", "node", "total", "epoch", "epochs")

Getter = Callable[[bytes], tuple[bytes, ...]]


def _getter(slices: list[slice]) -> Getter:
    if len(slices) == 1:
        only = slices[0]
        return lambda line: (line[only],)
    return itemgetter(*slices) if slices else lambda line: ()


class LinePlan:
    """A layout as slices, for the lines of one exact shape."""

    def __init__(
        self,
        layout: LineLayout,
        place: Callable[[Span], slice] = lambda span: slice(*span),
        cells: list[slice] | None = None,
    ) -> None:
        self.layout, self.place = layout, place
        at = {name: place(span) for name, span in layout.spans.items() if span}
        self.count, self.total = at.get("count"), at.get("total")
        self.epoch, self.epochs = at.get("epoch"), at.get("epochs")
        self.rank, self.task, self.local_rank = at.get("rank"), at.get("task"), at.get("local_rank")
        self.host, self.wrapped_name = at.get("host"), at.get("wrapped_name")
        self.node = at.get("node")
        self.has_rank = bool(self.rank or self.task or self.local_rank)
        # Gives the parts that stay the same from one step to the next.
        self.steady = itemgetter(*[at[name] for name in _STEADY_PARTS if name in at] or [slice(0)])
        self.statements = {name: place(span) for name, span in layout.statements.items()}
        self.cells = _getter(cells or [place(column.span) for column in layout.columns])
        self.loss, self.eval_loss = layout.loss, layout.eval_loss
        self.time: Callable[[bytes], float] | None = None
        if layout.stamp:
            stamp = _getter([place(span) for span in layout.stamp])
            self.time = lambda line: unix_time(*stamp(line))
        elif seconds := at.get("unix_time"):
            self.time = lambda line: float(line[seconds].replace(b",", b"."))
        # Set where the shape alone does not settle the names, and the plan is one of several.
        self.names = _getter(list(map(place, layout.numbered_names))) if layout.numbered_names else None
        # Set where two prints share the line: the prefix's end, and the start of the second print.
        self.split: tuple[int, int] | None = None
        # Set for a row whose digits are grouped, which is read once `without_grouping` has made it plain.
        self.grouped_under: TableHeader | None = None


NOTHING, _LABELLED = LinePlan(LineLayout()), LinePlan(LineLayout(bare_label=True))
_DAMAGED = LinePlan(LineLayout(damaged=True))


class _ShortLayout:
    """The layout of a line whose numbers have one decimal each. `cuts` are the places of the further ones."""

    def __init__(self, layout: LineLayout, cuts: list[int]) -> None:
        self._layout, self._cuts = layout, cuts
        self._cells = [self._with_cuts_before(column.span) for column in layout.columns]

    def plan(self, shifts: list[int]) -> LinePlan:
        """`shifts` has the number of further decimals before each cut, and after the last."""

        def place(span: Span) -> slice:
            start, before_start, end, before_end = self._with_cuts_before(span)
            return slice(start + shifts[before_start], end + shifts[before_end])

        cells = [slice(start + shifts[first], end + shifts[last]) for start, first, end, last in self._cells]
        return LinePlan(self._layout, place, cells)

    def _with_cuts_before(self, span: Span) -> tuple[int, int, int, int]:
        start, end = span
        return start, bisect_right(self._cuts, start), end, bisect_right(self._cuts, end)


class PlanCache:
    """The plans for the lines of one dialect, made when a shape is first seen."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        # The plans that the shape alone settles. The reader looks here first.
        self.by_shape: dict[bytes, LinePlan] = {}
        self._noise: dict[bytes, LinePlan] = {}
        self._others: dict[object, LinePlan] = {}
        self._layouts: dict[object, _ShortLayout] = {}
        self._bytes = 0

    def plan(self, line: bytes, shape: bytes, in_record: bool) -> LinePlan:
        """The plan for a line whose shape is not in `by_shape`."""
        plan = self._others.get(shape) or self.by_shape.get(shape)
        if plan is None:
            if is_debug_output(shape):
                return NOTHING
            if not self.dialect.json_lines and (noise := self._as_noise(line, shape, in_record)):
                return noise
            self._make_room(len(shape))
            plan = self._fit(line, shape, None)
            (self._others if plan.names else self.by_shape)[shape] = plan
        if plan.names is None:
            return plan
        numbered = plan.names(line)
        if (shape, numbered) not in self._others:
            self._make_room(len(shape))
            self._others[shape, numbered] = self._fit(line, shape, numbered)
        return self._others[shape, numbered]

    def unknown(self, shapes: list[bytes]) -> set[bytes]:
        """The shapes that may be noise and have no plan yet."""
        return set() if self.dialect.json_lines else set(shapes).difference(self.by_shape, [b""])

    def may_be_row(self, shape: bytes) -> bool:
        return bool(self.dialect.header and self.dialect.header.may_have_row(shape))

    def made_alike(self, line: bytes, shape: bytes) -> AlikeLine | None:
        """The line with its lists of floats and its JSON samples replaced. None if it has neither."""
        is_json, has_list = self.dialect.json_lines, has_floats(shape)
        if not (is_json or (has_list and not is_paragraph(shape))) or self.may_be_row(shape):
            return None
        text = with_short_samples(line) if is_json else line
        text = with_lists_alike(text) if has_list else text
        # A null loss is told by comparing its line with the last, as both were printed.
        if text == line or text.find(b"null") >= 0 or (is_json and _is_damaged_json(line.decode("latin-1"))):
            return None
        alike = AlikeLine(text)
        alike.whole = line
        return alike

    def plan_of_match(self, line: bytes, shape: bytes, groups: tuple[tuple[str, Span], ...]) -> LinePlan:
        """The plan for a line that one of the user's patterns matched."""
        if (groups, shape) not in self._others:
            self._make_room(len(shape))
            layout = analyse_match(line.decode("latin-1"), dict(groups), self.dialect)
            self._others[groups, shape] = LinePlan(layout)
        return self._others[groups, shape]

    def _as_noise(self, line: bytes, shape: bytes, in_record: bool) -> LinePlan | None:
        """A cheap plan for a line that can hold no reading. Such lines often have no shape in common."""
        if is_paragraph(shape):
            return NOTHING
        if not in_record and (known := self._noise.get(shape)):
            return known
        hints = hints_of(shape)
        if not hints & WORD or (in_record and not shape[:1].isalpha()):
            return None
        if hints & (NUMBER | TITLE):
            if self.may_be_row(shape) or _SIGNS_OF_TRAINING.search(shape):
                return None
            # A counter that was chosen by how it rises may have any name.
            may_give = hints & TRAINING and (self.dialect.counter.taken or may_give_a_reading(shape, hints))
            if (in_record or may_give) and not is_remark(shape):
                return None
        if not hints & STATEMENT and (not hints & NUMBER or (shape[:1].isalpha() and shape.find(b":") < 0)):
            return NOTHING
        self._make_room(len(shape))
        self._noise[shape] = _plan_of_noise(line.decode("latin-1"), bool(hints & STATEMENT))
        return self._noise[shape]

    def _make_room(self, size: int) -> None:
        self._bytes += size + 200
        if self._bytes > _MAX_CACHED_BYTES:
            self._bytes = 0
            for cache in (self.by_shape, self._noise, self._others, self._layouts):
                cache.clear()

    def _fit(self, line: bytes, shape: bytes, numbered: tuple[bytes, ...] | None) -> LinePlan:
        if (header := self.dialect.header) and header.is_csv and is_grouped(line, header):
            plan = LinePlan(LineLayout())
            plan.grouped_under = header
            return plan
        if not self.dialect.json_lines and (split := find_second_print(shape)):
            plan = LinePlan(LineLayout())
            plan.split = split
            return plan
        text = line.decode("latin-1")
        if self.dialect.json_lines and _is_damaged_json(text):
            return _DAMAGED
        # Floats printed in full vary in length, so lines share the analysis of one with single decimals.
        # Samples are shortened by the same means, and ids are left out.
        alike = with_samples_alike(text)
        if (alike := without_ids(text if alike != text and has_bar(text) else alike)) != text:
            line = alike.encode("latin-1")
            shape = line.translate(TO_SHAPE)
        parts = _DECIMALS.split(shape)
        shifts = [0, *accumulate(map(len, parts[2::3]))]
        del parts[2::3]
        if not (known := self._layouts.get(key := (b"".join(parts), numbered))):
            cuts = list(accumulate(map(len, parts)))[1::2]
            pieces = zip([0, *cuts], [*cuts, len(line)], shifts, strict=True)
            short = b"".join(line[start + shift : end + shift] for start, end, shift in pieces)
            known = self._layouts[key] = _ShortLayout(analyse(short.decode("latin-1"), self.dialect), cuts)
        return known.plan(shifts)


def _plan_of_noise(line: str, may_state: bool) -> LinePlan:
    prefix = launcher_prefix(line)
    statements = read_statements(without_samples(line, GAP)) if may_state else {}
    if statements or not line[prefix.end :].strip():
        spans = {"host": prefix.host}
        return LinePlan(
            LineLayout(spans, statements=statements, bare_label=prefix.bare, blank=not statements)
        )
    return _LABELLED if prefix.bare else NOTHING


def _is_damaged_json(line: str) -> bool:
    # Python's json module writes these, though they are not JSON.
    strict = re.sub(r"-?\b(?:NaN|Infinity)\b", "0", line) if "NaN" in line or "Infinity" in line else line
    try:
        msgspec.json.decode(strict, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        # A log that opens with its settings as JSON goes on with other text, which is no damage.
        return line.lstrip().startswith('{"') or (line.rstrip().endswith("}") and '":' in line)
    return False
