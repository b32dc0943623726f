"""Ray Train kills its workers when their function has ended, so that function's end is the rank's.

Uses Ray's private `ThreadRunner`, which runs that function.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from types import ModuleType
from typing import Any

from harness.patching import Function, around

MODULE = "ray.train.v2._internal.execution.worker_group.thread_runner"


def follow(on_end: Callable[[str, int, None, BaseException | None], None], module: ModuleType) -> None:
    def train(target: Function) -> Any:
        try:
            result = target()
        except Exception as error:
            on_end("failed", 1, None, error)
            raise
        on_end("finished", 0, None, None)
        return result

    @around(module.ThreadRunner, "run")
    def run(original: Function, runner: Any, target: Function) -> Any:
        return original(runner, update_wrapper(partial(train, target), target))
