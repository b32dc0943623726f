"""Turns off W&B and TensorBoard's writers on ranks other than 0, so that a job makes one run in each."""

import importlib.abc
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from harness.parallel.mode import Mode
from harness.patching import Function, around

# Each holds the class that makes the event file, under the name EventFileWriter.
TENSORBOARD_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


def disable(mode: Mode) -> None:
    before = os.environ.get("WANDB_MODE")
    os.environ["WANDB_MODE"] = "disabled"

    def undo() -> None:
        if before is None:
            os.environ.pop("WANDB_MODE", None)
        else:
            os.environ["WANDB_MODE"] = before

    mode.on_switch_to_observe.append(undo)
    sys.meta_path.insert(0, _TensorBoardFinder(mode))


class _NullEventWriter:
    """An EventFileWriter that writes nothing."""

    def __init__(self, logdir: Any, *_: Any, **__: Any) -> None:
        self.get_logdir = lambda: logdir
        self.add_event = self.flush = self.close = self.reopen = lambda *_: None


class _TensorBoardFinder(importlib.abc.MetaPathFinder):
    """Patches a writer's module when the script imports it, which takes seconds and may not be installed."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._awaited = set(TENSORBOARD_MODULES)

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in self._awaited:
            return None
        self._awaited.remove(name)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            around(spec.loader, "exec_module")(self._load)
        return spec

    def _load(self, original: Function, module: ModuleType) -> None:
        original(module)
        writers = {False: module.EventFileWriter, True: _NullEventWriter}
        vars(module)["EventFileWriter"] = lambda *a, **kw: writers[self._mode.is_active](*a, **kw)
