"""Rows of numbers under a header row: CSV, and tables drawn with bars or spaces."""

import re
from dataclasses import dataclass, replace

from parsers.lines.prefixes import Span
from parsers.text.line.fields import (
    GAP,
    MAX_NAME_WORDS,
    NumberField,
    find_fields,
    read_cell,
    with_note,
    without_noise,
)
from parsers.text.line.prose import is_sentence
from parsers.vocabulary import COUNTER_WORDS, key_of

_TRAINING_COLUMN = re.compile(rf"loss|\b(?:global_step|{COUNTER_WORDS})\b", re.IGNORECASE)
_COLUMN_NAME = re.compile(
    r"(?:[#_a-z][\w/@.%+:\- ]{0,120}(?:[(\[][^()\[\]]{1,20}[)\]])?)?", re.IGNORECASE | re.ASCII
)
_HAS_A_VALUE = re.compile(r"[ :=][-+]?\d")
_NOTE = re.compile(r"[(\[]([^()\[\]]*)[)\]]$")
_WIDE, _NARROW = "  ", " "
_MAX_PREFIX_WORDS = 12
_NUMBER_ENDS_A_CELL = re.compile(rb"(?:0|nan|inf)[^,;\t|]{0,12}(?:[,;\t|]|$)", re.IGNORECASE)
_CELLS = {
    **{mark: re.compile(rf'(?:^|(?<=[{mark}]))(?: ?"[^"]*"|[^{mark}]*)') for mark in ",;\t|"},
    _WIDE: re.compile(r"\S+(?: \S+)*"),
    _NARROW: re.compile(r"\S+"),
}
_TRAILING_BAR = re.compile(r": +\d{1,3}%")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:e[-+]?\d+)?%?", re.IGNORECASE)
_ANY_DECIMAL_COMMA = re.compile(r"[-+]?\d[^,]{0,30},\d+(?:e[-+]?\d+)?%?", re.IGNORECASE)
_SURE_DECIMAL_POINT = re.compile(r"[-+]?[\d,]+\.(?:\d{1,2}|\d{4,})")
_STEP_COLUMN = re.compile(r"(?:\w*[_/ ])?(?:step|iter|iteration)", re.IGNORECASE)
_NARROW_SPACE = "\u202f".encode().decode("latin-1")
_GROUPS = re.compile(
    rf"[-+]?\d{{1,3}}(?P<sign>[,.' ]|{_NARROW_SPACE})\d{{3}}(?:(?P=sign)\d{{3}})*(?:[.,]\d+)?$"
)
_GROUPED_BY_POINTS = re.compile(r"\d{1,3}(?:\.\d{3})+")
_GROUPED = re.compile(r"\d{1,3}(?:,\d{3})+")


@dataclass(frozen=True)
class TableHeader:
    """The names of a table's columns, and what separates its cells."""

    delimiter: str
    columns: tuple[str, ...]

    @property
    def is_csv(self) -> bool:
        return self.delimiter in ",;\t"

    def may_have_row(self, shape: bytes) -> bool:
        """A quick test of a line whose digits are all 0. It leaves room for a prefix and a timestamp."""
        if self.delimiter in (_WIDE, _NARROW):
            return len(shape.split()) <= len(" ".join(self.columns).split()) + _MAX_PREFIX_WORDS
        has_cells = shape.count(self.delimiter.encode()) >= len(self.columns) - 1
        return has_cells and bool(_NUMBER_ENDS_A_CELL.search(shape))


def read_header(text: str) -> TableHeader | None:
    """The columns that a line names, if it can be the header of a table about training."""
    if _HAS_A_VALUE.search(text) or not _TRAINING_COLUMN.search(text):
        return None
    delimiter = max(",;\t|", key=text.count)
    if delimiter not in text:
        delimiter = _WIDE if _WIDE in text.strip(GAP + " ") else _NARROW
    columns = tuple(text[start:end] for start, end in _cells(text, delimiter))
    if sum(map(bool, columns)) < 2 or not all(_COLUMN_NAME.fullmatch(column) for column in columns):
        return None
    words = [column.lower().split() for column in columns]
    if is_sentence(text) or any(len(each) > MAX_NAME_WORDS or "the" in each for each in words):
        return None
    # With single spaces, only the choice of words tells a header from a sentence.
    if len(_TRAINING_COLUMN.findall(" ".join(columns))) < (2 if delimiter == _NARROW else 1):
        return None
    return TableHeader(delimiter, columns)


def read_row(text: str, header: TableHeader) -> tuple[list[NumberField], bool] | None:
    """The numbers of a row and whether they have decimal commas, or None if the line is no row."""
    bar = _TRAILING_BAR.search(text)
    spaced = header.delimiter in (_WIDE, _NARROW)
    cells = _cells(text[: bar.start()] if bar else text, _NARROW if spaced else header.delimiter)
    columns = header.columns
    if spaced and len(cells) != len(columns):
        columns = tuple(" ".join(columns).split())
    if len(cells) != len(columns):
        return None
    printed = [text[start:end] for start, end in cells]
    with_comma = filter(_DECIMAL_COMMA.fullmatch, printed)
    decimal_comma = any(header.delimiter == ";" or not _GROUPED.fullmatch(cell) for cell in with_comma)
    if spaced and not any(sign.isdigit() for sign in printed[0]) and _TRAINING_COLUMN.match(columns[0]):
        return None
    readable = text.replace(",", ".") if decimal_comma else text
    fields = []
    for column, span in zip(columns, cells, strict=True):
        note = _NOTE.search(column)
        if field := read_cell(readable, span, key_of(column[: note.start()] if note else column)):
            fields.append(with_note(field, note[1]) if note else field)
    if 2 * len(fields) < sum(map(bool, printed)) and not (header.is_csv and len(fields) > 1):
        return None
    if bar:
        after = find_fields(GAP * bar.end() + without_noise(text[bar.end() :]))
        fields += [replace(field, tied=True) for field in after]
    return ([field for field in fields if field.key or field.total], decimal_comma) if fields else None


def is_grouped(row: bytes, header: TableHeader) -> bool:
    """With commas between the cells, only a quote, a space or an apostrophe can bring groups into one."""
    may_be = header.delimiter != "," or any(sign in row for sign in (b'"', b" ", b"'", b"\xe2"))
    return may_be and without_grouping(row, header) != row


def without_grouping(row: bytes, header: TableHeader) -> bytes:
    """A CSV row without the signs that group its digits. A step has no decimals, which settles `1.400`."""
    text = row.decode("latin-1")
    spans = _cells(text, header.delimiter)
    cells = [text[start:end] for start, end in spans]
    steps = [cell for cell, name in zip(cells, header.columns, strict=False) if _STEP_COLUMN.fullmatch(name)]
    if any(map(_GROUPED.fullmatch, steps)):
        signs = ","
    elif any(map(_ANY_DECIMAL_COMMA.fullmatch, cells)) and (
        header.delimiter == ";" or not any(map(_GROUPED.fullmatch, cells))
    ):
        signs = "," if any(map(_SURE_DECIMAL_POINT.fullmatch, cells)) else "."
    else:
        signs = "." if header.delimiter == ";" and any(map(_GROUPED_BY_POINTS.fullmatch, steps)) else ""
    for (start, end), cell in zip(spans[::-1], cells[::-1], strict=True):
        if (grouped := _GROUPS.match(cell)) and grouped["sign"] in (*signs, " ", "'", _NARROW_SPACE):
            text = text[:start] + cell.replace(grouped["sign"], "") + text[end:]
    return text.encode("latin-1")


def _cells(text: str, delimiter: str) -> list[Span]:
    spans = []
    for cell in _CELLS[delimiter].finditer(text.replace(GAP, " ")):
        start = cell.end() - len(cell[0].lstrip(' "\t'))
        spans.append((start, start + len(cell[0].strip(' "\t'))))
    return spans
