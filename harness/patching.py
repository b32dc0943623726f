"""Replaces functions of torch's and Python's, and keeps a probe's faults from the script."""

import functools
import inspect
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from harness.errors import notify

Function = Callable[..., Any]
P = ParamSpec("P")
T = TypeVar("T")

# The names of the probes that have raised, and the callbacks that hear of each.
failed_probes: set[str] = set()
on_probe_failure: list[Callable[[str], None]] = []
forks = 0


def unless_forked(function: Function, otherwise: Function = lambda *args, **kwargs: None) -> Function:
    """A process that is forked from this one, such as a loader's worker, is no rank and calls `otherwise`."""
    at_first = forks
    return lambda *args, **kwargs: (function if at_first == forks else otherwise)(*args, **kwargs)


def around(owner: Any, name: str, *aliases: Any) -> Callable[[Function], None]:
    """Decorates `f(original, *args, **kwargs)`, which replaces `name` in `owner` and in its `aliases`."""

    def install(replacement: Function) -> None:
        # No script can call a public function that its torch no longer has, such as `torch.jit.load`.
        if not (name.startswith("_") or hasattr(owner, name)):
            return
        original, at_first = getattr(owner, name), forks
        patched = functools.wraps(original)(
            lambda *a, **kw: replacement(original, *a, **kw) if at_first == forks else original(*a, **kw)
        )
        # A built-in function does not become a method in `class Reader: opener = open`, so nor may this.
        is_built_in = inspect.ismodule(owner) and inspect.isbuiltin(inspect.unwrap(original))
        for each in (owner, *aliases):
            setattr(each, name, staticmethod(patched) if is_built_in else patched)

    return install


def uncompiled(method: Function) -> Function:
    """Keeps torch.compile out, through torch's private `_disable_dynamo` and `set_eval_frame`."""
    import torch

    disabled = torch._disable_dynamo(lambda *a, **kw: method(*a, **kw))  # type: ignore[attr-defined]
    traces, set_hook = torch.compiler.is_dynamo_compiling, torch._C._dynamo.eval_frame.set_eval_frame

    def call(*args: Any, **kwargs: Any) -> Any:
        # Dynamo also compiles what a frame that it skips calls, so its hook is looked at too. In torch 2.6,
        # `get_eval_frame_callback` drops a reference at each call, which in time aborts Python.
        is_on = traces() or ((hook := set_hook(None)) is not None and set_hook(hook) is None)
        return (disabled if is_on else method)(*args, **kwargs)

    return call


def before_os_exit(callback: Callable[[int], object]) -> None:
    """Scripts call `os._exit` to skip a slow shutdown, which must not cost the log its last lines."""

    @around(os, "_exit")
    def exit_at_once(original: Function, status: int) -> None:
        with suppress(BaseException):
            callback(status % 256)
        original(status)


def probe(name: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """Decorates a function of the probe `name`. Once one of them has raised, all return None unrun."""

    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            if name in failed_probes:
                return None
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if _is_from_signal_handler(error):
                    raise
                reason = traceback.format_exception_only(error)[-1].splitlines()[0]
            failed_probes.add(name)
            notify(f"warning: the {name} probe failed, and is off from here on: {reason}")
            for callback in on_probe_failure:
                callback(name)
            return None

        return guarded

    return decorate


def _is_from_signal_handler(error: Exception) -> bool:
    """A script's handler can run inside a probe, and what it raises is meant for the script."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


os.register_at_fork(after_in_child=lambda: globals().update(forks=forks + 1))
