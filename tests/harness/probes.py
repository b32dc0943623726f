"""Finds the observer's probes, and gives a script the means to break one."""

import ast

from tests.harness.jobs import ROOT


def guarded_functions(on_gpu):
    """Every function under @probe, found in the source so that a new one is tested too."""
    folder = ROOT / "harness/observe"
    for path in sorted(folder.rglob("*.py")):
        tree, module = ast.parse(path.read_text()), ".".join(path.relative_to(folder).with_suffix("").parts)
        for scope in [tree, *(node for node in tree.body if isinstance(node, ast.ClassDef))]:
            for function in (node for node in scope.body if isinstance(node, ast.FunctionDef)):
                for call in function.decorator_list:
                    if isinstance(call, ast.Call) and ast.unparse(call.func) == "probe":
                        owner = "" if scope is tree else f"{scope.name}."
                        if (name := call.args[0].value).startswith("GPU") == on_gpu:
                            yield name, f"{module.removesuffix('.__init__')}:{owner}{function.name}"


BREAK = """
import pkgutil, harness
from harness.observe import heartbeat
from harness.patching import failed_probes
heartbeat.TICK_S = heartbeat.BEAT_S = 0.05
def fail(*args, **kwargs): raise KeyError("planted")
def is_logged(event):
    return any(f'"event":"{event}"' in log.read_text() for log in Path().glob(f"logs/run/rank{RANK}.jsonl"))
def break_probe(name):
    guarded = pkgutil.resolve_name(f"harness.observe.{name}")
    guarded.__closure__[guarded.__code__.co_freevars.index("function")].cell_contents = fail
"""
