"""How large a run's settings may be, and which are secret. dmon treats those that it reads the same way."""

import re

from harness.jsonl.masking import SECRET_NAME

# The Trainer's arguments and a large Hydra configuration together stay below this.
MAX_SETTINGS = 1000
MAX_CHARS, MAX_ITEMS, MAX_DEPTH = 300, 32, 8
# A text is masked before it is cut, so that no part of a key is left. This much of it is searched.
SEARCHED_CHARS = 10_000


def is_secret(name: str) -> bool:
    """Also as `accessKey`, and as `model/key`."""
    return bool(SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])|[/ ]", "_", name)))
