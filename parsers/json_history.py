"""One JSON document that holds a history: `trainer_state.json`, a list of records, or lists by name."""

import json
from dataclasses import dataclass, field
from typing import Any

from parsers.events import Event, Facts, Notice, Reparse
from parsers.json_document import JsonDocument
from parsers.text.line.layout import Dialect
from parsers.text.parser import TextParser
from parsers.text.series.state import MAX_COUNT

# A list's records are parsed this many at a time. A shorter list is parsed only if it proves the longest.
RECORDS_AT_ONCE = 2000
_STATE_HISTORY = "log_history"
_STATE_SETTINGS = ("train_batch_size", "max_steps", "num_train_epochs")


@dataclass
class _History:
    """One list of records: their number, those that wait to be parsed, and what the others have given."""

    count: int = 0
    lines: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


class JsonHistoryParser:
    """Reads each list's records as JSON lines, and gives those of the longest once the document is whole."""

    def __init__(self) -> None:
        # By the list's name. What they have learned survives a rewind.
        self._parsers: dict[str, TextParser] = {}
        self.rewind()

    def rewind(self) -> None:
        self._document = JsonDocument()
        self._histories: dict[str, _History] = {}
        for parser in self._parsers.values():
            parser.rewind()

    def feed(self, data: bytes) -> list[Event]:
        return [] if self._document.is_whole else self._read(data, last=False)

    def finish(self) -> list[Event]:
        events = [] if self._document.is_whole else self._read(b"", last=True)
        if events or self._document.is_whole:
            return events
        return [Notice("is not a whole JSON document: it is damaged, or its writer is not done")]

    def _read(self, data: bytes, last: bool) -> list[Event]:
        for name, lines in self._document.feed(data, last).items():
            history = self._histories.setdefault(name, _History())
            history.count += len(lines)
            history.lines += lines
            if len(history.lines) >= RECORDS_AT_ONCE and not self._parse(name):
                return [Reparse()]
        if not self._document.is_whole:
            return []
        members = self._document.members
        if not self._histories:
            self._histories[""] = _History(lines=list(map(json.dumps, _records(members))))
        longest = max(self._histories, key=lambda name: self._histories[name].count)
        if not self._parse(longest):
            return [Reparse()]
        is_state = _STATE_HISTORY in members or _STATE_HISTORY in self._histories
        events, self._histories = self._histories[longest].events, {}
        total = members.get("max_steps") if is_state else None
        if isinstance(total, int | float) and 0 < total < MAX_COUNT:
            events.append(Facts(format="hf-state", total_steps=int(total), settings=_settings(members)))
        return events

    def _parse(self, name: str) -> bool:
        """False if the document must be read again."""
        if name not in self._parsers:
            dialect = Dialect(named_formats=False, json_lines=True)
            format_name = "hf-state" if name == _STATE_HISTORY else "json"
            self._parsers[name] = TextParser(dialect, format_name=format_name)
        history = self._histories[name]
        events = self._parsers[name].feed("\n".join([*history.lines, ""]).encode())
        history.lines = []
        history.events += events
        return Reparse not in map(type, events)


def _settings(state: dict[str, Any]) -> dict[str, Any]:
    """`trial_params` holds the choices of `Trainer.hyperparameter_search`."""
    trial = state.get("trial_params")
    own = {name: state[name] for name in _STATE_SETTINGS if state.get(name) is not None}
    return trial | own if isinstance(trial, dict) else own


def _records(members: dict[str, Any]) -> list[dict[str, Any]]:
    """Of a document in which no list begins with a record: its lists as the columns of a table."""
    lists = {name: value for name, value in members.items() if isinstance(value, list) and value}
    histories = ([each for each in value if isinstance(each, dict)] for value in lists.values())
    if longest := max(histories, key=len, default=None):
        return longest
    length = max((len(value) for name, value in lists.items() if "loss" in name.lower()), default=0)
    columns = {name: value for name, value in lists.items() if len(value) == length}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
