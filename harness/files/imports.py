"""Patches a module when the script imports it, since it may take seconds to import or not be installed."""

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
        patch(module)

    def patch(module: ModuleType) -> None:
        with suppress(KeyError, AttributeError):  # A loader may serve others, and a name may be the user's.
            patches[module.__name__](module)

    for name in patches.keys() & sys.modules.keys():
        patch(sys.modules[name])
    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
