"""One JSON document that holds a history: `trainer_state.json`, a list of records, or lists by name."""

import json
from typing import Any

from parsers.events import Event, Facts, Notice, Unreadable
from parsers.text.line.layout import Dialect
from parsers.text.parser import TextParser
from parsers.text.series.state import MAX_COUNT

# A Trainer's state after a million logged steps is about 150 MB.
MAX_DOCUMENT_BYTES = 256 << 20
_STATE_SETTINGS = ("train_batch_size", "max_steps", "num_train_epochs")


class JsonHistoryParser:
    """Waits for the whole document, then reads its records as JSON lines."""

    def __init__(self) -> None:
        self.rewind()

    def rewind(self) -> None:
        self._text = bytearray()
        self._done = False

    def feed(self, data: bytes) -> list[Event]:
        if self._done:
            return []
        self._text += data
        if len(self._text) > MAX_DOCUMENT_BYTES:
            raise Unreadable(f"is a JSON document of more than {MAX_DOCUMENT_BYTES >> 20} MB")
        return self._read() if self._text[-64:].rstrip().endswith((b"}", b"]")) else []

    def finish(self) -> list[Event]:
        events = [] if self._done else self._read()
        return events if self._done else [Notice("is not a whole JSON document; its writer may not be done")]

    def _read(self) -> list[Event]:
        try:
            document, _ = json.JSONDecoder().raw_decode(self._text.decode("utf-8-sig", "replace").lstrip())
            lines = "".join(json.dumps(record) + "\n" for record in _records(document))
        except (ValueError, RecursionError):
            return []
        self._done, self._text = True, bytearray()
        is_state = isinstance(document, dict) and "log_history" in document
        dialect = Dialect(named_formats=False, json_lines=True)
        events = TextParser(dialect, format_name="hf-state" if is_state else "json").feed(lines.encode())
        total = document.get("max_steps") if is_state else None
        if isinstance(total, int | float) and 0 < total < MAX_COUNT:
            events.append(Facts(format="hf-state", total_steps=int(total), settings=_settings(document)))
        return events


def _settings(state: dict[str, Any]) -> dict[str, Any]:
    """`trial_params` holds the choices of `Trainer.hyperparameter_search`."""
    trial = state.get("trial_params")
    own = {name: state[name] for name in _STATE_SETTINGS if state.get(name) is not None}
    return trial | own if isinstance(trial, dict) else own


def _records(document: Any) -> list[dict[str, Any]]:
    if isinstance(document, list):
        return [record for record in document if isinstance(record, dict)]
    if not isinstance(document, dict):
        return []
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if histories := [records for value in lists.values() if (records := _records(value))]:
        return max(histories, key=len)
    length = max((len(value) for name, value in lists.items() if "loss" in name.lower()), default=0)
    columns = {name: value for name, value in lists.items() if len(value) == length}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
