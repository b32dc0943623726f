"""How logs are read: what the command line and dmon.toml say."""

from collections.abc import Sequence
from pathlib import Path

from dmon.errors import Refusal
from parsers.choose import ReadOptions
from parsers.patterns import BadPattern, compile_pattern


def read_options(paths: Sequence[Path], patterns: Sequence[str] = ()) -> ReadOptions:
    for pattern in patterns:
        try:
            compile_pattern(pattern)
        except BadPattern as error:
            raise Refusal(str(error)) from None
    return ReadOptions(tuple(patterns))
