"""Logs each `torch.save`, and whether it failed. The files stay as they are.

Uses torch's private `serialization._open_zipfile_writer`, which wraps a save, and the local `obj` of `save`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from harness.observe.recorder import Recorder
from harness.patching import Function, around, probe


@probe("checkpoint")
def install(recorder: Recorder) -> None:
    @around(torch.serialization, "_open_zipfile_writer")
    @contextmanager
    def open_writer(original: Function, file: Any) -> Iterator[Any]:
        from harness.observe.saved_files import logged_save

        with logged_save(recorder, file, "torch.serialization", "obj"), original(file) as opened:
            yield opened
