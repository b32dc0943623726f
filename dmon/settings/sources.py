"""Reads a run's settings from the observer's records, the files beside its logs, and what it printed."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

from dmon.discovery.walk import LISTED_PER_S, FileEntry
from dmon.follow import Rewritten, open_log, open_regular
from dmon.model.reading.log_file import LogFile
from dmon.model.run import Run
from dmon.model.run_at import RunAt
from dmon.settings import files
from dmon.settings.flat import flattened
from parsers import names
from parsers.events import LINE, Unreadable

Settings: TypeAlias = dict[str, Any]

# A large Hydra config takes 20 kB, and YAML is read at about 200 kB a second.
MAX_FILE_BYTES = 256 << 10
# How much of a log is searched, if its first step comes no sooner.
MAX_HEAD_BYTES = 512 << 10
# A later attempt's settings are searched for if it begins within this much of the log.
MAX_SKIPPED_BYTES = 32 << 20
# The ranks of a job print the same, so only this many of its logs are searched.
MAX_LOGS = 4
# The Trainer saves its arguments only with a checkpoint, so the folder is looked at again after this long.
LOOK_AGAIN_S = 10.0


class RunSettings:
    """One run's settings. A file is read again only when it has changed."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._files: list[FileEntry] = []
        self._looked = -math.inf
        self._logs: list[LogFile] = []
        # What the result was read from, and the result.
        self._read_from: object = None
        self._settings: Settings = {}
        self._notices: tuple[str, ...] = ()

    def at(self, at: RunAt) -> tuple[Settings | None, tuple[str, ...]]:
        """The settings, with the observer's first, and a sentence on each file that cannot be read."""
        self._refresh()
        observed = at.config or {}
        return observed | self._settings | observed or None, self._notices

    def _refresh(self) -> None:
        logs = self._run.all_logs
        wait_s = max(LOOK_AGAIN_S, len(logs) / LISTED_PER_S)
        if logs != self._logs or time.monotonic() > self._looked + wait_s:
            self._files = files.settings_files([log.spec.path for log in logs if log.spec.role == "log"])
            self._logs, self._looked = logs, time.monotonic()
        heads = [(log, log.parsed, _head_end(log), _last_start(log)) for log in _worth_searching(logs)]
        stated = self._run.facts.settings or {}
        if (read_from := (self._files, heads, stated)) == self._read_from:
            return
        sources, notices = {}, []
        for entry in self._files:
            try:
                sources[entry.name] = _read_file(entry)
            except (Unreadable, OSError) as error:
                why = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
                notices.append(f"{os.path.relpath(entry.path)} {why}. Its settings are left out.")
        overrides = flattened([sources.pop(files.OVERRIDES, {})])
        printed = [
            _updated(_read_head(log, *end), _read_between(log, *start) if start else {})
            for log, _, end, start in heads
        ]
        settings = flattened([*sources.values(), *printed])
        # The Trainer's state only repeats its arguments, or what follows from them.
        settings |= {} if "per_device_train_batch_size" in settings else flattened([stated]) | settings
        # What was overridden comes first, with the value that Hydra made of it.
        self._settings = {name: each for name, each in overrides.items() if not _is_hydras(name)} | settings
        self._read_from, self._notices = read_from, tuple(notices)


def _is_hydras(name: str) -> bool:
    return name.startswith(("hydra.", "hydra/"))


def _worth_searching(logs: list[LogFile]) -> list[LogFile]:
    """The lowest rank's of the latest attempt first."""
    printed = (log for log in logs if log.spec.role != "evidence" and not log.parsed.procs)
    wanted = [log for log in printed if log.parsed.facts.format not in ("harness", "hf-state", "json")]
    return sorted(wanted, key=lambda log: (-log.spec.attempt, log.spec.rank or 0))[:MAX_LOGS]


def _head_end(log: LogFile) -> tuple[int | None, int]:
    """The line of the first loss, before which settings are printed, and the bytes that hold that part."""
    tables = (table for table in log.parsed.tables.values() if names.LOSS in table.names and len(table))
    lines = [table.data[LINE, 0] for table in tables]
    if not lines:
        return None, min(log.reader.offset, MAX_HEAD_BYTES)
    return int(min(lines)) if math.isfinite(sum(lines)) else None, MAX_HEAD_BYTES


def _last_start(log: LogFile) -> tuple[int, int] | None:
    """The lines between which a later attempt in the same file would print its settings."""
    return log.parsed.between_attempts.get(log.parsed.attempt)


def _updated(first: Settings, later: Settings) -> Settings:
    """A script that trains several times may print all its settings once, and then those that it changes."""
    return first | later if later.keys() <= first.keys() else later


def _read_between(log: LogFile, after: int, before: int) -> Settings:
    from parsers.settings.printed import printed_settings

    reader, text, line = open_log(log.spec.path), b"", 0
    with suppress(OSError, Unreadable, Rewritten):
        while reader.offset < MAX_SKIPPED_BYTES and len(text) < MAX_HEAD_BYTES and line < before:
            if not (data := reader.read()):
                break
            ended, line = line, line + data.count(b"\n")
            text += data.split(b"\n", max(after - ended, 0))[-1] if line >= after else b""
    return printed_settings(b"\n".join([*text[:MAX_HEAD_BYTES].split(b"\n")[:-1][: before - after - 1], b""]))


def _read_head(log: LogFile, first_line: int | None, size: int) -> Settings:
    is_events = "tfevents" in log.spec.path.name
    reader, head = open_log(log.spec.path), b""
    with suppress(OSError, Unreadable, Rewritten):  # The run's own reader reports these.
        while len(head) < size and head.count(b"\n") < (first_line or math.inf) and (data := reader.read()):
            head += data
    # Each reader is imported when it is first needed, since most runs need none.
    if is_events:
        from parsers.settings.trainer import event_file_settings

        return event_file_settings(head)
    from parsers.lines.splitter import returns_end_lines
    from parsers.settings.printed import printed_settings

    head = head.replace(b"\r", b"\n") if returns_end_lines(head) else head
    lines = head[:MAX_HEAD_BYTES].split(b"\n")[:-1][: first_line and first_line - 1]
    return printed_settings(b"\n".join([*lines, b""]))


@lru_cache(maxsize=256)
def _read_file(entry: FileEntry) -> Settings:
    with os.fdopen(open_regular(entry.path), "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise Unreadable(f"is larger than {MAX_FILE_BYTES >> 10} kB")
    return _reader_of(entry.name)(data)


def _reader_of(name: str) -> Callable[[bytes], Settings]:
    if name.endswith(".yaml"):
        from parsers.settings import yaml_files

        return yaml_files.hydra_overrides if name == files.OVERRIDES else yaml_files.yaml_settings
    from parsers.settings import trainer

    return trainer.training_arguments if name == files.TRAINING_ARGS else trainer.model_config
