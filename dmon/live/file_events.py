"""Notices at once when a file appears or is removed. Only a hint: another host's changes raise no event."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


class FileEvents:
    """A watchdog observer that calls `wake` when a watched folder's entries change."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._observer: Any = None
        self._watches: dict[Path, Any] = {}

    def watch(self, folders: Iterable[Path]) -> None:
        """Neither subfolders nor writes: a thousand ranks' events would cost more than polling them."""
        # Imported here so that the first frame does not wait for it.
        from watchdog.events import DirCreatedEvent, FileCreatedEvent, FileDeletedEvent, FileMovedEvent
        from watchdog.observers import Observer

        if self._observer is None:
            self._observer = Observer()
            self._observer.start()
        wanted = {folder for folder in folders if os.path.isdir(folder)}  # noqa: PTH112 (Path.is_dir raises on ESTALE)
        for folder in self._watches.keys() - wanted:
            if watch := self._watches.pop(folder):
                self._observer.unschedule(watch)
        kinds = [FileCreatedEvent, DirCreatedEvent, FileMovedEvent, FileDeletedEvent]
        for folder in wanted - self._watches.keys():
            self._watches[folder] = None
            # Past inotify's limit there is no watch, and polling does all the work.
            with contextlib.suppress(OSError):
                self._watches[folder] = self._observer.schedule(self, str(folder), event_filter=kinds)

    def dispatch(self, event: object) -> None:
        self._wake()

    def stop(self) -> None:
        if self._observer is not None:
            self._observer.stop()
