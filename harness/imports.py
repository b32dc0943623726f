"""Patches a module once the script has imported it. Uses Python's private `ModuleSpec._initializing`."""

import importlib.util
import sys
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any

from harness.patching import Function, around


def when_imported(patches: dict[str, Function]) -> None:
    def find_spec(name: str, *_: Any) -> Any:
        if not (awaited := patches.pop(name, None)):  # Taken out, so that the search passes this finder.
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            patches[name] = awaited
        if spec and spec.loader:
            around(spec.loader, "exec_module")(load)
        return spec

    def load(original: Function, module: ModuleType) -> None:
        original(module)
        patch(module.__name__)

    def patch(name: str) -> None:
        with suppress(KeyError, AttributeError):  # A loader may serve others, and a name may be the user's.
            patches[name](sys.modules[name])

    def finish(spec: Any, name: str, value: object) -> None:
        object.__setattr__(spec, "__class__", type(spec).__base__)
        setattr(spec, name, value)
        patch(spec.name)

    for name in patches.keys() & sys.modules.keys():
        if getattr(spec := getattr(sys.modules[name], "__spec__", None), "_initializing", False):
            # Its own `import torch` has led here. Python clears the flag when the rest of it has run.
            spec.__class__ = type("ModuleSpec", (type(spec),), {"__setattr__": finish})
        else:
            patch(name)
    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
