"""Reads a printed dict or `Namespace(…)`. It is seldom valid Python, since any object's repr may be in it."""

import ast
import re
import warnings
from typing import Any

from parsers.settings.values import LEFT_OUT, from_call, scalar

# A string, a repr such as `<Mode.fast: 1>`, a bracket or a comma.
_TOKEN = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|<\w[^<>\n]{0,300}>|[][(){},]""")
_FIELD = re.compile(r"""(?:'([^'\n]*)'\s*:|"([^"\n]*)"\s*:|(\w+):|([\w.-]+)=)\s*(.*)""", re.DOTALL)
_CALL = re.compile(r"([A-Za-z_][\w.]*)\((.*)\)", re.DOTALL)
_ENUM = re.compile(r"<\w+\.\w+: (.*)>")
_MAX_DEPTH = 12


def items_in(text: str) -> tuple[list[str], int]:
    """The items in the brackets that open the text, and where those end. Nothing if they stay open."""
    items, start, depth = [], 1, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0 or (depth == 1 and token[0] == ","):
            items.append(text[start : token.start()].strip())
            start = token.end()
        if depth == 0:
            return list(filter(None, items)), start
    return [], 0


def fields_of(items: list[str], depth: int = 0) -> dict[str, Any]:
    """Of the items that have a name."""
    found = filter(None, map(_FIELD.fullmatch, items))
    return {each[1] or each[2] or each[3] or each[4] or "": value_of(each[5], depth + 1) for each in found}


def value_of(text: str, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        return LEFT_OUT
    if text.startswith(("'", '"')):
        return _string(text)
    if enum := _ENUM.fullmatch(text):
        return value_of(enum[1], depth + 1)
    if text.startswith("<"):
        # Its address would differ from run to run.
        return re.sub(r" at 0x[0-9a-f]+", "", text)
    call = _CALL.fullmatch(text)
    opening = text[len(call[1]) :] if call else text
    items, end = items_in(opening) if opening.startswith(("(", "[", "{")) else ([], -1)
    if end != len(opening):
        return scalar(text)
    fields = fields_of(items, depth) if call or text.startswith("{") else {}
    if fields and not (call and call[1].endswith("device")):
        return fields
    values = list(fields.values()) or [value_of(each, depth + 1) for each in items]
    return from_call(call[1], values) if call else {} if text == "{}" else values


def _string(text: str) -> Any:
    """pprint breaks a long one into several, which the brackets join."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(f"({text})")
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return text
