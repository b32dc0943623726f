"""The run's `config`: settings under flat names, bounded in size, with secrets masked."""

import dataclasses
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch

from harness.jsonl.masking import MASK, mask
from harness.jsonl.secrets import KEY_LIKE, scrub, secrets_in
from harness.jsonl.settings import MAX_CHARS, MAX_DEPTH, MAX_ITEMS, MAX_SETTINGS, SEARCHED_CHARS, is_secret
from harness.observe.recorder import Recorder

# A script that assigns to `wandb.config` in each step must not fill the log.
MAX_CHANGES = 200
_LEFT_OUT: Any = object()


class Config:
    """Logs the settings that are new or have changed. A reader merges the records."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._changes = recorder, 0
        self._settings: dict[str, Any] = {}
        self._secrets = secrets_in(sys.argv)

    def add(self, settings: object, replaces: bool = True) -> None:
        if new := self._take(settings, replaces):
            self._recorder.log.write("info", config=lambda: self._for_log(new))

    def add_later(self, find: Callable[[], list[object]]) -> None:
        """`find` is called on the log's thread, once the log is open."""

        def found() -> object:
            return self._for_log({k: v for each in find() for k, v in self._take(each, False).items()})

        self._recorder.log.write("info", config=found)

    def _take(self, settings: object, replaces: bool) -> dict[str, Any]:
        """Those that the log lacks, which count as logged from here on."""
        new = {}
        # Masking them all first finds a secret that also stands under an innocent name.
        for name, raw in list(islice(self._flat(settings, "", MAX_DEPTH), 2 * MAX_SETTINGS)):
            if (value := self._plain(raw, depth=3)) is _LEFT_OUT:
                continue
            if (name := self._masked(name)) not in self._settings:
                is_wanted = len(self._settings) < MAX_SETTINGS
            else:
                is_wanted = replaces and self._changes < MAX_CHANGES and value != self._settings[name]
                self._changes += is_wanted
            if is_wanted:
                new[name] = self._settings[name] = value
        return new

    def _for_log(self, settings: dict[str, Any]) -> object:
        """Called once the rank is known. Scripts log on the first rank or on the last."""
        rank = self._recorder.rank
        # The writer would drop a dict's None, but writes whatever an object's `item` gives as it is.
        return SimpleNamespace(item=lambda: settings) if rank.rank in (0, rank.world_size - 1) else None

    def _masked(self, text: str) -> str:
        text = scrub(mask([text[:SEARCHED_CHARS]])[0], self._secrets)
        return text if len(text) <= MAX_CHARS else f"{text[:MAX_CHARS]}…"

    def _flat(self, settings: object, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for key, value in list(islice((_fields(settings) or {}).items(), 2 * MAX_SETTINGS)):
            if (name := str(key)).startswith("_") and not name.endswith("_"):
                continue  # A tool's own, such as `_wandb`. Hydra's `_target_` is the script's.
            if is_secret(name) and value is not None and not isinstance(value, bool):
                if isinstance(value, str) and KEY_LIKE.fullmatch(value) and value not in self._secrets:
                    self._secrets = [*self._secrets[-MAX_SETTINGS:], value]
                yield prefix + name, MASK
            elif not (fields := _fields(value)):
                yield prefix + name, value
            elif depth:
                yield from self._flat(fields, f"{prefix}{name}.", depth - 1)

    def _plain(self, value: Any, depth: int) -> Any:
        """The value as JSON holds it. An object's `repr` may be slow, wait for a GPU, or show a secret."""
        if isinstance(value, Enum):
            value = value.value
        elif type(value).__module__ == "numpy" and getattr(value, "size", MAX_ITEMS + 1) <= MAX_ITEMS:
            value = value.tolist()
        elif type(value).__name__ == "ListConfig":
            value = _from_omegaconf(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if value is None or (isinstance(value, int) and value.bit_length() <= 64):
            return value
        if isinstance(value, str | os.PathLike | torch.dtype | torch.device):
            return self._masked(str(value))
        if depth and isinstance(value, list | tuple | set | frozenset):
            items = list(islice(value, MAX_ITEMS))
            # A list of texts may be a command line, where a secret follows its flag.
            items = mask(items) if all(isinstance(item, str) for item in items) else items
            plain = [self._plain(item, depth - 1) for item in items] + ["…"] * (len(value) > MAX_ITEMS)
            return _bounded(plain) if all(item is not _LEFT_OUT for item in plain) else _LEFT_OUT
        if depth and _fields(value) is not None:
            pairs = islice(self._flat(value, "", depth), MAX_ITEMS)
            inner = {self._masked(name): self._plain(item, depth - 1) for name, item in pairs}
            return _bounded({name: item for name, item in inner.items() if item is not _LEFT_OUT})
        return _LEFT_OUT


def _bounded(value: object) -> Any:
    return value if len(text := str(value)) <= 4 * MAX_CHARS else f"{text[:MAX_CHARS]}…"


def _fields(settings: Any) -> Mapping[Any, Any] | None:
    """None for what is no group of settings."""
    if type(settings).__name__ == "DictConfig":
        settings = _from_omegaconf(settings)
    if isinstance(settings, Mapping):
        return settings
    if isinstance(settings, Namespace | SimpleNamespace):
        return vars(settings)
    if dataclasses.is_dataclass(type(settings)):
        return {field.name: getattr(settings, field.name, None) for field in dataclasses.fields(settings)}
    return None


def _from_omegaconf(settings: object) -> Any:
    """Interpolations stay as they are written, since a resolver may do anything."""
    return sys.modules["omegaconf"].OmegaConf.to_container(settings, resolve=False)
