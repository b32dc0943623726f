"""A run's config as text."""

import json
from collections.abc import Mapping
from typing import Any

from tui.text.escapes import plain


def setting(value: Any) -> str:
    return plain(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False))


def assignments(config: Mapping[str, Any]) -> list[str]:
    return [f"{plain(name)}={setting(value)}" for name, value in config.items()]
