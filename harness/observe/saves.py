"""Logs a `checkpoint` record for each `torch.save`, which stays as it is, as does the file that it writes.

Uses torch's private `serialization._open_zipfile_writer`, the context manager around a save's work.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from harness.observe.recorder import Recorder
from harness.patching import Function, around, probe


@probe("checkpoint")
def install(recorder: Recorder) -> None:
    @around(torch.serialization, "_open_zipfile_writer")
    def open_writer(original: Function, file: Any) -> Any:
        # In that phase a plug-in is saving, to a temporary file, and logs the real name itself.
        is_logged = recorder.progress.phase == "checkpoint"
        return original(file) if is_logged else _observed(recorder, original(file), file)


@probe("checkpoint")
def log_checkpoint(recorder: Recorder, file: Any) -> None:
    if isinstance(name := getattr(file, "name", None) if hasattr(file, "write") else file, str | Path):
        recorder.log.write("checkpoint", step=recorder.progress.step, path=str(Path(name).absolute()))


@contextmanager
def _observed(recorder: Recorder, writer: Any, file: Any) -> Iterator[Any]:
    phase, recorder.progress.phase = recorder.progress.phase, "checkpoint"
    try:
        with writer as opened:
            yield opened
    finally:
        recorder.progress.phase = phase
    log_checkpoint(recorder, file)
