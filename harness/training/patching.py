"""The one way in which the harness replaces a function of torch's or Python's."""

import functools
import os
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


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

        setattr(owner, name, patched)
        return patched

    return install


def forked() -> bool:
    return _forked


def _note_fork() -> None:
    global _forked
    _forked = True


_forked = False
os.register_at_fork(after_in_child=_note_fork)
