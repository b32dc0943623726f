"""Takes the plain metrics out of a row of CSV, as `pairs.py` does for a line of named numbers.

Where each row has other empty cells, no two rows have the same shape. What is left of them does.
"""

import re
from collections import Counter
from itertools import compress

from parsers.text.line.pairs import PLAIN_NAME, PLAIN_VALUE, STAND_IN, PlainPairs, ShortLine
from parsers.text.line.tables import TableHeader

_VALUES = re.compile(rb"%b(?:,%b)*" % (PLAIN_VALUE, PLAIN_VALUE))


class PlainCells:
    """For the rows under one header. What is left of them are rows under `short_header`."""

    def __init__(self, header: TableHeader, pairs: PlainPairs) -> None:
        self.header, self._delimiter = header, header.delimiter.encode()
        # A point may group digits between semicolons, and between tabs in a row with a comma.
        printed = [name.encode("latin-1") if header.delimiter in ",\t" else b"" for name in header.columns]
        self._other_signs = re.compile(rb'"' if header.delimiter == "," else rb'[",]')
        metrics = [pairs.metric_named(name) if re.fullmatch(PLAIN_NAME, name) else None for name in printed]
        uses = Counter(metrics)
        self._is_plain = [bool(metric) and uses[metric] == 1 for metric in metrics]
        self._stays = [not is_plain for is_plain in self._is_plain]
        self._metrics = [metric or "" for metric in compress(metrics, self._is_plain)]
        self._components = {
            metric for name, metric in zip(printed, metrics, strict=True) if name in pairs.components
        }
        self.short_header = TableHeader(header.delimiter, (*compress(header.columns, self._stays), STAND_IN))

    def take_out(self, row: bytes) -> ShortLine | None:
        """None for a line that is no row, or has no plain metric, or has other text in such a column."""
        cells = row.split(self._delimiter)
        if len(cells) != len(self._stays) or self._other_signs.search(row):
            return None
        plain = list(compress(cells, self._is_plain))
        metrics = dict(zip(compress(self._metrics, plain), filter(None, plain), strict=True))
        if not _VALUES.fullmatch(b",".join(metrics.values())):
            return None
        short = ShortLine(self._delimiter.join([*compress(cells, self._stays), b"0.0"]))
        short.whole, short.metrics = row, metrics
        short.has_components = bool(self._components) and not self._components.isdisjoint(metrics)
        return short
