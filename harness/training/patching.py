"""The one way in which the harness replaces a function of torch's or Python's."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class _Unbinding:
    def __init__(self, function: Function) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def around(owner: Any, name: str) -> Callable[[Function], Function]:
    """Decorates `f(original, *args, **kwargs)`, which then stands in for `owner.name`.

    A forked process, such as a loader's worker, is no rank and gets the original.
    """

    def install(replacement: Function) -> Function:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if _forked:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        # A built-in function does not become a method in `class Reader: opener = open`, so nor may this.
        stand_in = _Unbinding(patched) if inspect.ismodule(owner) and inspect.isbuiltin(original) else patched
        setattr(owner, name, stand_in)
        return stand_in

    return install


def forked() -> bool:
    return _forked


def _note_fork() -> None:
    global _forked
    _forked = True


_forked = False
os.register_at_fork(after_in_child=_note_fork)
