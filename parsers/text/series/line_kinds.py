"""Notices when losses without a counter come from different prints, which nothing else tells apart."""

import re
from collections import Counter

from parsers.text.line.layout import LineLayout
from parsers.text.series.state import LogLine

_WORD = re.compile(rb"(?<![\w.-])[A-Za-z]{2,}(?![\w.-])")
# The curve must return this often to a kind that it had left. A date's month or day never does so.
_MIN_RETURNS = 3
_MAX_LAYOUTS = 1000


class LineKinds:
    """A line's kind is the words before its loss."""

    def __init__(self) -> None:
        self.notice: str | None = None
        self._kinds: dict[LineLayout, str] = {}
        self._last: str | None = None
        self._visits: Counter[str] = Counter()

    def note(self, line: LogLine) -> None:
        plan = line.plan
        if (kind := self._kinds.get(plan.layout)) is None:
            if not plan.loss or len(self._kinds) >= _MAX_LAYOUTS:
                return
            words = _WORD.findall(line.text, 0, plan.place(plan.loss.span).start)
            kind = self._kinds[plan.layout] = b" ".join(words[-4:]).decode()
        if kind != self._last:
            self._visits[kind] += 1
            if self._visits[kind] > _MIN_RETURNS and not self.notice:
                self.notice = (
                    f"has losses without a step on two kinds of line, `{kind}` and `{self._last}`,"
                    " which form one curve; --pattern picks one"
                )
            self._last = kind
