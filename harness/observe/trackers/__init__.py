"""Logs what a script gives to its own tools. The other files are loaded only once it uses one."""

import argparse
import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from harness import frames
from harness.observe.recorder import Recorder
from harness.patching import Function, around, probe, unless_forked

PACKAGES = "accelerate click fire hydra lightning mlflow tensorboard tensorboardX transformers wandb"


@probe("trackers")
def install(recorder: Recorder, find_total: bool) -> None:
    def call(file: str, function: str, *args: Any) -> Any:
        return getattr(import_module(f"{__name__}.{file}"), function)(recorder, find_total, *args)

    @around(argparse.ArgumentParser, "parse_known_args")
    def parse(original: Function, *args: Any, **kwargs: Any) -> Any:
        probe("arguments")(call)("arguments", "note_parsed", parsed := original(*args, **kwargs))
        return parsed

    def find_spec(name: str, *_: Any) -> Any:
        return probe("trackers")(call)("tools", "watch", awaited, name) if name in awaited else None

    awaited = {*PACKAGES.split(), "pytorch_lightning", "safetensors"}
    sys.meta_path.insert(0, SimpleNamespace(find_spec=unless_forked(find_spec)))
    find_spec(min(awaited & sys.modules.keys(), default=""))
    # Arguments that were parsed before now, or by the process that spawned this one.
    scopes = (frame.f_locals for frame in frames.callers() if frames.is_script(frame.f_code.co_filename))
    kinds = ("Namespace", "DictConfig", "Arguments")
    held = [value for scope in scopes for value in scope.values() if type(value).__name__.endswith(kinds)]
    if held or "--multiprocessing-fork" in sys.orig_argv:
        probe("arguments")(call)("arguments", "note_earlier", held)
