"""Reads a JSON document in pieces, so that its lists of records are never in memory as a whole."""

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Generator
from typing import Any, TypeVar

from parsers.events import Unreadable

# Any other value than a list of records is decoded at once, into several times its size.
MAX_VALUE_CHARACTERS = 256 << 20
_NEXT = re.compile(r"\s*(\S)")
_DELIMITER = re.compile(r"\s*([,:\]}])")
_LIST_OF_RECORDS = re.compile(r"\s*(?:\[\s*(\S)|[^\s\[])")
_decode = json.JSONDecoder().raw_decode

_Result = TypeVar("_Result")
# Yields whenever it needs more text.
_Reading = Generator[None, None, _Result]


class JsonDocument:
    """Takes a list of records, or an object with such lists among its members."""

    def __init__(self) -> None:
        # The members that are not lists of records.
        self.members: dict[str, Any] = {}
        self.is_whole = False
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        self._text, self._position = "", 0
        self._waiting: list[str] = []
        self._records: defaultdict[str, list[str]] = defaultdict(list)
        self._reading = self._read()

    def feed(self, data: bytes, last: bool = False) -> dict[str, list[str]]:
        """The records that are now whole, each as one line of JSON, by the name of their list."""
        self._waiting.append(self._decoder.decode(data))
        unread, waiting = len(self._text) - self._position, sum(map(len, self._waiting))
        if unread + waiting > MAX_VALUE_CHARACTERS:
            raise Unreadable(f"is a JSON document with a value of more than {MAX_VALUE_CHARACTERS >> 20} MB")
        # Each try decodes a value from its start, so it waits until the text has doubled or may be whole.
        if last or waiting >= unread or data[-64:].rstrip().endswith((b"}", b"]")):
            self._text, self._position = "".join([self._text[self._position :], *self._waiting]), 0
            self._waiting = []
            next(self._reading, None)
        records, self._records = self._records, defaultdict(list)
        return records

    def _read(self) -> _Reading[None]:
        opening = yield from self._match(_NEXT)
        if opening[1] == "[":
            self.is_whole = yield from self._read_records("")
            return
        self._position, delimiter = opening.end(), ","
        while delimiter == ",":
            name, delimiter = yield from self._value()
            if not isinstance(name, str) or delimiter != ":":
                return
            if (yield from self._match(_LIST_OF_RECORDS))[1] != "{":
                self.members[name], delimiter = yield from self._value()
            elif (yield from self._read_records(name)):
                following = yield from self._match(_NEXT)
                self._position, delimiter = following.end(), following[1]
        self.is_whole = delimiter == "}"

    def _read_records(self, name: str) -> _Reading[bool]:
        """Returns whether the list is closed as it should be."""
        self._position, delimiter = (yield from self._match(_NEXT)).end(), ","
        while delimiter == ",":
            delimiter = (yield from self._value(name))[1]
        return delimiter == "]"

    def _value(self, in_list: str | None = None) -> _Reading[tuple[Any, str]]:
        """The next value and the delimiter after it, without which a number may still be cut short."""
        while True:
            start = (yield from self._match(_NEXT)).start(1)
            try:
                value, end = _decode(self._text, start)
            except (ValueError, RecursionError):
                yield
                continue
            if delimiter := _DELIMITER.match(self._text, end):
                break
            yield
        if in_list is not None and isinstance(value, dict):
            self._records[in_list].append(" ".join(self._text[start:end].split()))
        self._position = delimiter.end()
        return value, delimiter[1]

    def _match(self, pattern: re.Pattern[str]) -> _Reading[re.Match[str]]:
        while not (found := pattern.match(self._text, self._position)):
            yield
        return found
