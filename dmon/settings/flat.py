"""Gives settings the form that the observer logs: flat names, a bounded size, and secrets masked."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from harness.jsonl.masking import MASK, mask
from harness.jsonl.secrets import KEY_LIKE, scrub
from harness.jsonl.settings import MAX_CHARS, MAX_DEPTH, MAX_ITEMS, MAX_SETTINGS, SEARCHED_CHARS, is_secret
from parsers.settings.values import LEFT_OUT

# With aliases, a small file can describe billions of values.
MAX_VALUES = 20_000


def flattened(sources: list[dict[str, Any]]) -> dict[str, Any]:
    """Where several sources have a name, the first one's value counts."""
    flattener = _Flattener()
    # All are walked first, which finds a secret that also stands under an innocent name.
    pairs = [pair for each in sources for pair in islice(flattener.flat(each, "", MAX_DEPTH), MAX_SETTINGS)]
    settings: dict[str, Any] = {}
    for name, raw in pairs:
        if len(settings) < MAX_SETTINGS and (value := flattener.plain(raw, depth=3)) is not LEFT_OUT:
            settings.setdefault(flattener.masked(name), value)
    return settings


class _Flattener:
    """Remembers the secrets that it has seen, and how many values it may still visit."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._left = MAX_VALUES

    def flat(self, settings: dict[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for key, value in settings.items():
            self._left -= 1
            if self._left < 0:
                return
            if (name := str(key)[:MAX_CHARS]).startswith("_") and not name.endswith("_"):
                continue  # A tool's own, such as `_wandb`. Hydra's `_target_` is the script's.
            if is_secret(name) and value is not None and not isinstance(value, bool):
                if isinstance(value, str) and KEY_LIKE.fullmatch(value[:MAX_CHARS]):
                    self._secrets.add(value)
                yield prefix + name, MASK
            elif not (isinstance(value, dict) and value):
                yield prefix + name, value
            elif depth:
                yield from self.flat(value, f"{prefix}{name}.", depth - 1)

    def plain(self, value: Any, depth: int) -> Any:
        """The value as JSON holds it."""
        self._left -= 1
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if value is None or (isinstance(value, int) and value.bit_length() <= 64):
            return value
        if isinstance(value, str):
            return self.masked(value)
        if not depth or self._left < 0 or not isinstance(value, list | dict):
            return LEFT_OUT
        if isinstance(value, dict):
            pairs = islice(self.flat(value, "", depth), MAX_ITEMS)
            inner = {self.masked(name): self.plain(item, depth - 1) for name, item in pairs}
            return {name: item for name, item in inner.items() if item is not LEFT_OUT}
        items = [self.plain(item, depth - 1) for item in value[:MAX_ITEMS]] + ["…"] * (len(value) > MAX_ITEMS)
        # A list of texts may be a command line, where a secret follows its flag.
        items = mask(items) if all(isinstance(item, str) for item in items) else items
        return LEFT_OUT if LEFT_OUT in items else items

    def masked(self, text: str) -> str:
        text = scrub(mask([text[:SEARCHED_CHARS]])[0], self._secrets)
        return text if len(text) <= MAX_CHARS else f"{text[:MAX_CHARS]}…"
