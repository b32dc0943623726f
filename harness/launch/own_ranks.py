"""Tells from a script's source that it starts its own ranks, so that one process is all that it needs."""

import ast
from contextlib import suppress
from pathlib import Path

_SPAWNERS = {
    f"{owner}.{name}" for owner in ("mp", "multiprocessing") for name in ("spawn", "start_processes")
}


def always_spawns(script: str) -> bool:
    """A call under a condition may be one of several ways to run, and does not count."""
    with suppress(OSError, SyntaxError, ValueError):
        return _spawns(ast.parse(Path(script).read_bytes()))
    return False


def _spawns(node: ast.AST) -> bool:
    if isinstance(node, ast.If) and "__main__" not in ast.dump(node.test):
        return False
    is_call = isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("torch.") in _SPAWNERS
    return is_call or any(map(_spawns, ast.iter_child_nodes(node)))
