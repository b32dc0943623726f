"""Keeps secrets out of free text: a rank's output, a traceback, and a line of source code."""

import re
from collections.abc import Iterable, Sequence

from harness.jsonl.masking import KNOWN_KEY, MASK, PASSWORD_IN_URL, SECRET_NAME, mask

# Only what looks like a key is also masked in output, or `--text_key caption` would blank every "caption".
KEY_LIKE = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z]).{6,}|.{16,}")
NAMED_STRING = re.compile(r"""([\w-]+)(["']?\]?\s*[=:]\s*f?["'])[^"']+""")


def secrets_in(argv: Sequence[str]) -> list[str]:
    """The values that `mask` hides, which a script that prints its arguments would show."""
    secrets: list[str] = []
    for word, masked in zip(argv, mask(argv), strict=True):
        if masked != word and (found := re.fullmatch("(.*)".join(map(re.escape, masked.split(MASK))), word)):
            secrets += filter(KEY_LIKE.fullmatch, found.groups())
    return secrets


def scrub(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text


def masked_source(text: str) -> str:
    text = NAMED_STRING.sub(lambda m: m[1] + m[2] + MASK if SECRET_NAME.search(m[1]) else m[0], text)
    return KNOWN_KEY.sub(MASK, PASSWORD_IN_URL.sub(MASK, text))
