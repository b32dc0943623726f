"""Expands the patterns of `sbatch --output`, which older releases of `scontrol` leave partly as given."""

import re

_MAX_PADDING = 10
# What `%a` gives outside an array: Slurm's number for "no value".
NO_TASK = 0xFFFFFFFE


def expand(pattern: str, values: dict[str, int | str | None]) -> str:
    """`values` is by letter. As in Slurm, a backslash turns expansion off, and only numbers are padded."""
    if "\\" in pattern:
        return pattern.replace("\\", "")

    def value_of(found: re.Match[str]) -> str:
        value = values.get(found["letter"])
        if isinstance(value, int):
            return str(value).zfill(min(int(found["width"] or 0), _MAX_PADDING))
        return "%" if found[0] == "%%" else value or found[0]

    return re.sub(r"%(?P<width>\d{0,9})(?P<letter>.)", value_of, pattern)
