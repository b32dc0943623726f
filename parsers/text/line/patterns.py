"""The user's own regular expressions, whose named groups are a line's numbers."""

import re
from typing import TYPE_CHECKING

from parsers.lines.prefixes import Span
from parsers.text.line.analysis import POSITION_GROUPS
from parsers.text.line.fields import NUMBER

if TYPE_CHECKING:
    import regex

# A sound pattern takes microseconds on a line; one that takes this long is backtracking without end.
PATTERN_TIMEOUT_S = 1.0

_NUMBER = re.compile(NUMBER.encode(), re.IGNORECASE)


class BadPattern(ValueError):
    """A pattern cannot be used. The message says why."""


def compile_pattern(pattern: str) -> "regex.Pattern[bytes]":
    # Unlike `re`, it can stop a search. Imported here, since most runs have no pattern.
    import regex

    try:
        compiled = regex.compile(pattern.encode(errors="surrogateescape"))
    except (regex.error, RecursionError, OverflowError) as error:
        raise BadPattern(f"The pattern {pattern!r} is not a regular expression: {error}.") from None
    if not set(compiled.groupindex) - POSITION_GROUPS:
        raise BadPattern(f"The pattern {pattern!r} names no reading. Add a group such as (?P<loss>\\S+).")
    return compiled


class UserPatterns:
    """Tries patterns on lines, and gives up on one that is too slow."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._compiled = {pattern: compile_pattern(pattern) for pattern in patterns}
        self.give_loss = any("loss" in compiled.groupindex for compiled in self._compiled.values())
        self.too_slow: list[str] = []

    def match(self, line: bytes) -> tuple[tuple[str, Span], ...]:
        """Where the number of each group lies, for the first pattern that matches."""
        for pattern, compiled in self._compiled.items():
            if pattern in self.too_slow:
                continue
            try:
                found = compiled.search(line, timeout=PATTERN_TIMEOUT_S)
            except TimeoutError:
                self.too_slow.append(pattern)
                continue
            if found:
                groups = ((name, found.span(name)) for name in compiled.groupindex if found[name])
                numbers = ((name, _NUMBER.search(line, *span)) for name, span in groups)
                return tuple((name, number.span()) for name, number in numbers if number)
        return ()
