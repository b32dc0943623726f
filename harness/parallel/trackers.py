"""Turns off W&B and TensorBoard's writers on ranks other than 0, so that a job makes one run in each."""

import importlib.util
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from harness.parallel.mode import Mode
from harness.patching import Function, around


def disable(mode: Mode) -> None:
    before, os.environ["WANDB_MODE"] = os.environ.get("WANDB_MODE"), "disabled"
    awaited = {"torch.utils.tensorboard.writer", "tensorboardX.writer"}

    def undo() -> None:
        os.environ.pop("WANDB_MODE", None)
        os.environ.update({} if before is None else {"WANDB_MODE": before})

    def find_spec(name: str, *_: Any) -> Any:
        """A writer's module takes seconds to import and may not be installed, so it is patched on import."""
        if name not in awaited:
            return None
        awaited.remove(name)
        if spec := importlib.util.find_spec(name):
            around(spec.loader, "exec_module")(load)
        return spec

    def load(original: Function, module: ModuleType) -> None:
        original(module)
        writers = {False: module.EventFileWriter, True: _null_writer}
        vars(module)["EventFileWriter"] = lambda *a, **kw: writers[mode.is_active](*a, **kw)

    mode.on_switch_to_observe.append(undo)
    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def _null_writer(logdir: Any, *_: Any, **__: Any) -> Any:
    idle = dict.fromkeys(("add_event", "flush", "close", "reopen"), lambda *_: None)
    return SimpleNamespace(get_logdir=lambda: logdir, **idle)
