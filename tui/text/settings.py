"""A run's config as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tui.text.escapes import plain


def setting(value: Any) -> str:
    return plain(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False))


def assignments(config: Mapping[str, Any]) -> list[str]:
    return [f"{plain(name)}={setting(value)}" for name, value in config.items()]


def differing(configs: Sequence[Mapping[str, Any] | None]) -> list[str]:
    """The names that are not the same in all runs whose config is known."""
    known = [config for config in configs if config]
    names = dict.fromkeys(name for config in known for name in config)
    return [name for name in names if len({name in each and setting(each[name]) for each in known}) > 1]
