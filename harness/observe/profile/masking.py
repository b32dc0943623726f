"""Hides the secrets in a line of source code. `dmon profile` uses it too, so it must not import torch."""

import re

from harness.jsonl.masking import KNOWN_KEY, MASK, PASSWORD_IN_URL, SECRET_NAME

NAMED_STRING = re.compile(r"""([\w-]+)(["']?\]?\s*[=:]\s*f?["'])[^"']+""")


def masked(text: str) -> str:
    text = NAMED_STRING.sub(lambda m: m[1] + m[2] + MASK if SECRET_NAME.search(m[1]) else m[0], text)
    return KNOWN_KEY.sub(MASK, PASSWORD_IN_URL.sub(MASK, text))
