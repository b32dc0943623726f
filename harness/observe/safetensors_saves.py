"""Logs each safetensors file, and whether it failed. Uses the local `tensors` of `save_file`."""

from types import ModuleType
from typing import Any

from harness.observe.recorder import Recorder
from harness.patching import Function, around


def install(recorder: Recorder, module: ModuleType) -> None:
    """`save_file`, and so `save_pretrained`, calls this function however it was imported."""

    @around(module, "serialize_file")
    def serialize_file(original: Function, data: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        from harness.observe.saved_files import logged_save

        with logged_save(recorder, filename, "safetensors.torch", "tensors"):
            original(data, filename, *args, **kwargs)
