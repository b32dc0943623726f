"""Reads the total number of steps from the loops around the first one, where they leave no doubt."""

import ast
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from harness.resuming import State
from harness.training import callers, loops

# These pass on what they wrap, one for one.
TRANSPARENT = ("enumerate", "tqdm", "iter")
ARITHMETIC = (ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.operator, ast.Subscript, ast.Load)


class Doubt(Exception):
    pass


def certain_total(steps_before: int) -> int | None:
    """Called inside the first step. A step under an `if`, or a loop that may be left, is doubtful."""
    total, found, is_resumable = 1, False, False
    try:
        for frame in callers.frames():
            if frame.f_globals.get("__name__") == "transformers.trainer" and "self" in frame.f_locals:
                return getattr(getattr(frame.f_locals["self"], "state", None), "max_steps", None)
        for frame in callers.frames():
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if callers.is_script(frame.f_code.co_filename):
                for loop in _loops_around(frame):
                    total, found = total * _rounds(loop.iter, frame), True
                    is_resumable = _is_resumable(loop.iter, frame)
            elif callers.is_package(frame.f_code.co_filename) and package != "torch" and not found:
                # A framework decides when to step.
                raise Doubt
    except Doubt:
        return None
    # A continued run may have gone back to a checkpoint, or be skipping what it has done.
    return total if found and (steps_before == 0 or is_resumable) else None


def _loops_around(frame: FrameType) -> Iterator[ast.For]:
    path: list[Any] = []
    node: Any = loops.tree(frame.f_code.co_filename)
    while node := next((child for child in _statements(node) if loops.covers(child, frame.f_lineno)), None):
        path = [] if isinstance(node, ast.FunctionDef | ast.ClassDef) else [*path, node]
    for node in reversed(path):
        if isinstance(node, ast.While) or (
            isinstance(node, ast.If) and "__main__" not in ast.dump(node.test)
        ):
            raise Doubt
        if isinstance(node, ast.For):
            if any(isinstance(inner, ast.Break | ast.Continue | ast.Return) for inner in ast.walk(node)):
                raise Doubt
            yield node


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    return (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt))


def _is_resumable(source: ast.expr, frame: FrameType) -> bool:
    """`state.steps(n)` and `state.epochs(n)` go round n times over all of a run's attempts."""
    return (
        isinstance(source, ast.Call)
        and isinstance(source.func, ast.Attribute)
        and source.func.attr in ("steps", "epochs")
        and isinstance(_value(source.func.value, frame), State)
    )


def _rounds(source: ast.expr, frame: FrameType) -> int:
    if isinstance(source, ast.Call) and source.args:
        name = ast.unparse(source.func).rpartition(".")[2]
        if name in TRANSPARENT:
            return _rounds(source.args[0], frame)
        if name in ("range", "trange") or _is_resumable(source, frame):
            bounds = [_value(argument, frame) for argument in source.args]
            if all(type(bound) is int for bound in bounds):
                return len(range(*bounds))
        raise Doubt
    loader = _value(source, frame)
    loader = getattr(loader, "iterable", loader) if type(loader).__name__.startswith("tqdm") else loader
    if not isinstance(loader, DataLoader | range):
        raise Doubt
    try:
        return len(loader)
    except TypeError as error:
        raise Doubt from error


def _value(source: ast.expr, frame: FrameType) -> Any:
    """Evaluates names and arithmetic, and never a call."""
    if not all(isinstance(node, ARITHMETIC) for node in ast.walk(source)):
        raise Doubt
    try:
        return eval(compile(ast.Expression(source), "<loop>", "eval"), frame.f_globals, dict(frame.f_locals))
    except Exception as error:
        raise Doubt from error
