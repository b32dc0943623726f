"""Hides the secrets in text that is about to leave the cluster: a report, or what is copied."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from harness.jsonl.masking import KNOWN_KEY, MASK, PASSWORD_IN_URL, mask
from harness.jsonl.settings import is_secret

# `name=value`, `name: value`, `"name": "value"` (also escaped), `--name value` and `'--name', 'value'`.
_NAME = re.compile(
    r"""(?<![\w.-])(?:(?P<name>[\w.-]+)\\?["']?\]?[ \t]*[=:]|(?P<flag>--[\w.-]+)(?: |["'],))[ \t]*"""
)
_VALUE = re.compile(
    r"""\\"([^"\\\n]*)|[bf]?"([^"\n]*)|[bf]?'([^'\n]*)|(?:(?:Basic|Bearer|Token) )?([^\s,&"')]+)"""
)
_SIGNED_URL = re.compile(r"(?i:(?<=signature=)|(?<=[?&]sig=))[^\s&\"']+|(?<=hooks\.slack\.com/)[\w/]+")
_LOGIN = re.compile(r"(?<=login )[0-9a-f]{40}\b|(?:(?<= -u )|(?<=--user ))[^\s:]+:[^\s\"']+")
# Such a value tells the reader that the secret was never set, or is a measure, as in `ms/token: 0.4`.
_NO_SECRET = re.compile(r"None|null|True|False|true|false|-?\d{1,5}(\.\d+)?|\d*\.\d+")


def masked(text: str) -> str:
    for pattern in (PASSWORD_IN_URL, KNOWN_KEY, _SIGNED_URL, _LOGIN):
        text = pattern.sub(MASK, text)
    parts, done = [], 0
    for found in _NAME.finditer(text):
        if found.end() >= done and is_secret(found["name"] or found["flag"]):
            value = _VALUE.match(text, found.end())
            if (
                value
                and (group := value.lastindex)
                and value[group]
                and not _NO_SECRET.fullmatch(value[group])
            ):
                parts += [text[done : value.start(group)], MASK]
                done = value.end(group)
    return "".join([*parts, text[done:]])


def is_masked(value: object) -> bool:
    """Nothing is known of such a setting, not even that it was set."""
    return value == MASK


def masked_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Any program may write a log, and only the observer masks what it writes."""

    def hidden(name: str, value: Any) -> Any:
        if is_secret(name) and not _NO_SECRET.fullmatch(str(value)):
            return MASK
        return masked(value) if isinstance(value, str) else value

    return {name: hidden(name, value) for name, value in config.items()}


def masked_command(argv: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(masked, mask(argv)))
