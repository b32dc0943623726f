"""Finds the step on a line that tells of a save or a resume."""

import re

# A counter's name and a whole number, which is the pattern's group.
NAMED_STEP = r"(?<![a-z])(?:step|iter|iteration)s?[ :=_-]{0,8}(\d{1,12}(?:,\d{3})*)(?![\dk]|\.\d)"
_STEP = re.compile(
    NAMED_STEP + r"|(\d{1,12}) (?:updates|steps|iterations)\b"
    r"|(?<![\w-])checkpoint-(\d{1,12})(?![\w.-])",
    re.IGNORECASE,
)


def step_named(line: str) -> int | None:
    """The step that a line about a checkpoint gives, unless it gives several."""
    steps = {int("".join(found).replace(",", "")) for found in _STEP.findall(line)}
    return steps.pop() if len(steps) == 1 else None
