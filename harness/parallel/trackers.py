"""Turns off W&B and TensorBoard's writers on ranks other than 0, so that a job makes one run in each."""

import os
from types import ModuleType, SimpleNamespace
from typing import Any

from harness.imports import when_imported
from harness.parallel.mode import Mode


def disable(mode: Mode) -> None:
    before, os.environ["WANDB_MODE"] = os.environ.get("WANDB_MODE"), "disabled"

    def undo() -> None:
        os.environ.pop("WANDB_MODE", None)
        os.environ.update({} if before is None else {"WANDB_MODE": before})

    def silence(module: ModuleType) -> None:
        writers = {False: module.EventFileWriter, True: _null_writer}
        vars(module)["EventFileWriter"] = lambda *a, **kw: writers[mode.is_active](*a, **kw)

    mode.on_switch_to_observe.append(undo)
    when_imported(dict.fromkeys(("torch.utils.tensorboard.writer", "tensorboardX.writer"), silence))


def _null_writer(logdir: Any, *_: Any, **__: Any) -> Any:
    idle = dict.fromkeys(("add_event", "flush", "close", "reopen"), lambda *_: None)
    return SimpleNamespace(get_logdir=lambda: logdir, **idle)
