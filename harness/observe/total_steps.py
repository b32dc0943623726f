"""Reads the total number of steps from the loops around the first one, where they leave no doubt."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from harness import frames
from harness.observe.recorder import Recorder
from harness.patching import Function, probe

# These pass on what they wrap, one for one.
TRANSPARENT = ("enumerate", "tqdm", "iter")
ARITHMETIC = (ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.operator, ast.Subscript, ast.Load)


class Uncertain(Exception):
    """A step stands under an `if`, a loop may be left early, or its length cannot be read."""


@probe("total steps")
def log(recorder: Recorder, resumes: Function) -> None:
    """Called inside the first step."""
    with suppress(Uncertain):
        if total := _total(recorder.progress.step, resumes):
            recorder.log.write("info", total_steps=total)


def _total(steps_before: int, resumes: Function) -> int | None:
    total, found, is_resumable = 1, False, False
    for frame in frames.callers():
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frames.is_script(frame.f_code.co_filename):
            for loop in _loops_around(frame):
                total, found = total * _iterations(loop.iter, frame, resumes), True
                is_resumable = _is_resumable(loop.iter, frame, resumes)
        elif frames.is_package(frame.f_code.co_filename) and package != "torch" and not found:
            return None  # A framework decides when to step.
    # A continued run may have gone back to a checkpoint, or be skipping what it has done.
    return total if found and (steps_before == 0 or is_resumable) else None


def _loops_around(frame: FrameType) -> Iterator[ast.For]:
    path: list[Any] = []
    node: Any = frames.syntax_tree(frame.f_code.co_filename)
    while node := _statement_at(node, frame.f_lineno):
        path = [] if isinstance(node, ast.FunctionDef | ast.ClassDef) else [*path, node]
    for node in reversed(path):
        if isinstance(node, ast.While | ast.If) and "__main__" not in ast.dump(node.test):
            raise Uncertain
        if isinstance(node, ast.For):
            if any(isinstance(inner, ast.Break | ast.Continue | ast.Return) for inner in ast.walk(node)):
                raise Uncertain
            yield node


def _statement_at(node: ast.AST, line: int) -> ast.stmt | None:
    children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt))
    return next((child for child in children if child.lineno <= line <= (child.end_lineno or 0)), None)


def _is_resumable(source: ast.expr, frame: FrameType, resumes: Function) -> bool:
    if not (isinstance(source, ast.Call) and isinstance(method := source.func, ast.Attribute)):
        return False
    return method.attr in ("steps", "epochs") and bool(resumes(_value(method.value, frame)))


def _iterations(source: ast.expr, frame: FrameType, resumes: Function) -> int:
    if isinstance(source, ast.Call) and source.args:
        name = ast.unparse(source.func).rpartition(".")[2]
        if name in TRANSPARENT:
            return _iterations(source.args[0], frame, resumes)
        if name in ("range", "trange") or _is_resumable(source, frame, resumes):
            bounds = [_value(argument, frame) for argument in source.args]
            if all(type(bound) is int for bound in bounds):
                return len(range(*bounds))
        raise Uncertain
    loader = _value(source, frame)
    loader = getattr(loader, "iterable", loader) if type(loader).__name__.startswith("tqdm") else loader
    if not isinstance(loader, DataLoader | range):
        raise Uncertain
    try:
        return len(loader)
    except Exception as error:  # A stream has no length, and may say so with any exception.
        raise Uncertain from error


def _value(source: ast.expr, frame: FrameType) -> Any:
    """Evaluates names and arithmetic, and never a call."""
    if not all(isinstance(node, ARITHMETIC) for node in ast.walk(source)):
        raise Uncertain
    try:
        return eval(compile(ast.Expression(source), "<loop>", "eval"), frame.f_globals, dict(frame.f_locals))
    except Exception as error:
        raise Uncertain from error
