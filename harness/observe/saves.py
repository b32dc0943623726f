"""Logs each `torch.save` and safetensors file, and whether it failed. The files stay as they are.

Uses torch's private `serialization._open_zipfile_writer`, the context manager around a save's work, and
the locals `obj` of `torch.save` and `tensors` of `save_file`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from harness.observe.recorder import Recorder
from harness.patching import Function, around, probe


@probe("checkpoint")
def install(recorder: Recorder) -> None:
    @around(torch.serialization, "_open_zipfile_writer")
    @contextmanager
    def open_writer(original: Function, file: Any) -> Iterator[Any]:
        with _logged_save(recorder, file, "torch.serialization", "obj"), original(file) as opened:
            yield opened


def watch_safetensors(recorder: Recorder, module: Any) -> None:
    """`save_file`, and so `save_pretrained`, calls this function however it was imported."""

    @around(module, "serialize_file")
    def serialize_file(original: Function, data: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        with _logged_save(recorder, filename, "safetensors.torch", "tensors"):
            original(data, filename, *args, **kwargs)


def _logged_save(*args: Any) -> Any:
    return import_module("harness.observe.saved_files").logged_save(*args)
