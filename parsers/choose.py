"""Picks the parser for a file from its name and its first bytes."""

from dataclasses import dataclass

from parsers import harness_log
from parsers.events import Parser

HEAD_BYTES = 8192


@dataclass(frozen=True)
class ReadOptions:
    """How text logs are read."""

    # The user's own regular expressions, tried before any format.
    patterns: tuple[str, ...] = ()
    # False leaves every line to the general reader.
    named_formats: bool = True


def choose_parser(name: str, head: bytes, options: ReadOptions) -> Parser | None:
    """The parser for a file, or None for a binary one. `name` has no `.gz`; `head` is its first bytes."""
    if harness_log.claims(head):
        return harness_log.HarnessParser()
    return None
