"""Runs a script as plain Python would."""

import builtins
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from zipfile import is_zipfile


def run(command: list[str], is_module: bool) -> None:
    """The script's module stays in `sys.modules`, where pickle and spawned workers look for it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    sys.argv = list(command)
    path = Path(command[0]).absolute()
    # `runpy._run_module_as_main` is what `python -m` calls; the public functions swap the module back out.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        _search_first(Path.cwd())
        run_as_main(command[0])
    elif path.is_dir() or is_zipfile(path):
        _search_first(path)
        run_as_main("__main__", alter_argv=False)
    else:
        _search_first(path.resolve().parent)
        vars(main).update(__file__=str(path), __cached__=None)
        main.__loader__ = SourceFileLoader("__main__", str(path))
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _search_first(folder: Path) -> None:
    """Replace the entry that `python -m harness` made, unless Python was told to make none."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = str(folder)
