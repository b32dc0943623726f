"""Reads a script's arguments as settings."""

import re
from collections.abc import Sequence
from typing import Any

from parsers.settings.values import scalar


def from_command_line(argv: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {"script": argv[0]} if argv else {}
    flag, position = None, 0
    for word in argv[1:]:
        is_flag = bool(re.match(r"--?[A-Za-z]", word))
        if assignment := re.fullmatch(r"[-+]*([\w./-]+)=(.*)", word):
            settings[assignment[1]], flag = scalar(assignment[2]), None
        elif is_flag:
            settings[flag := word.lstrip("-")] = True
        elif flag:
            settings[flag] = scalar(word) if settings[flag] is True else f"{settings[flag]} {word}"
        else:
            settings[f"arg{(position := position + 1)}"] = scalar(word)
    return settings
