"""Reads the script's source around a call, for what cannot be known until it is too late."""

import ast
import inspect
import linecache
import re
from functools import cache
from types import FrameType, FunctionType
from typing import Any

from harness.training import callers

TRAINING_WORDS = re.compile(r"backward|step|train|fit|optim|learn|^grad$", re.IGNORECASE)
EVALUATION_NAMES = re.compile(r"(^|_)(val|valid|validation|test|eval|dev)(_|$|loader|dl)", re.IGNORECASE)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


@cache
def tree(filename: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # The file was edited while the job ran.
        return ast.Module([], [])


def covers(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def loop_trains() -> bool | None:
    """Whether the loop that is starting over a loader trains. None where its text does not tell."""
    frame = next(callers.script_frames(), None)
    loop = frame and _loop_at(frame.f_code.co_filename, frame.f_lineno)
    if frame is None or loop is None or _called_from_trainer(frame):
        return None
    body = loop.body if isinstance(loop, ast.For) else [loop]
    if any(isinstance(node, ast.Yield | ast.YieldFrom) for part in body for node in ast.walk(part)):
        return None
    names = _names(body)
    always = _names([part for part in body if not any(isinstance(n, ast.If) for n in ast.walk(part))])
    # A backward pass alone also serves attacks and saliency maps.
    if "backward" in always and names & {"step", "no_grad", "add_", "sub_"}:
        return True
    called = _names([node.func for part in body for node in ast.walk(part) if isinstance(node, ast.Call)])
    scope = frame.f_globals | dict(frame.f_locals)
    for name in list(called):
        if isinstance(function := scope.get(name), FunctionType):
            called.update(getattr(inspect.unwrap(function), "__code__", function.__code__).co_names)
    return None if any(TRAINING_WORDS.search(name) for name in called) else False


def named_for_evaluation(loader: object) -> bool:
    """Whether the script holds this loader under a name such as `val_loader`, or a key such as "test"."""
    for frame in callers.script_frames():
        for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
            entries = list(value.items())[:16] if type(value) is dict else [(name, value)]
            if any(entry is loader and EVALUATION_NAMES.search(str(key)) for key, entry in entries):
                return True
    return False


def _called_from_trainer(frame: FrameType) -> bool:
    """`for epoch in trainer.run(loader)` is no loop over batches, though the loader starts on its line."""
    for inner in callers.frames():
        if inner is frame:
            break
        if inner.f_code.co_name not in ("__iter__", "__next__", "track"):
            return True
    return False


@cache
def _loop_at(filename: str, line: int) -> Any:
    for node in ast.walk(tree(filename)):
        if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
            return node
        if isinstance(node, COMPREHENSIONS) and covers(node, line):
            return node
    return None


def _names(nodes: list[Any]) -> set[str]:
    found = (node for part in nodes for node in ast.walk(part))
    return {
        n.id if isinstance(n, ast.Name) else n.attr for n in found if isinstance(n, ast.Name | ast.Attribute)
    }
