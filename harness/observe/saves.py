"""Logs each `torch.save`, and whether it failed. It stays as it is, as does the file that it writes.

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
    @contextmanager
    def open_writer(original: Function, file: Any) -> Iterator[Any]:
        phase, recorder.progress.phase = recorder.progress.phase, "checkpoint"
        # In that phase a plug-in is saving, to a temporary file, and logs the real name itself.
        logged = None if phase == "checkpoint" else file
        try:
            with original(file) as opened:
                yield opened
        except Exception as error:
            log_checkpoint(recorder, logged, error)
            raise
        finally:
            recorder.progress.phase = phase
        log_checkpoint(recorder, logged)


@probe("checkpoint")
def log_checkpoint(recorder: Recorder, file: Any, error: BaseException | str | None = None) -> None:
    if isinstance(name := getattr(file, "name", None) if hasattr(file, "write") else file, str | Path):
        event, path = "checkpoint_failed" if error else "checkpoint", str(Path(name).absolute())
        recorder.log.write(event, step=recorder.progress.step, path=path, error=error and reason_of(error))


def reason_of(error: BaseException | str) -> str:
    """torch hides a full disk behind an error of its own."""
    cause = error if isinstance(error, OSError) else getattr(error, "__context__", None)
    return getattr(cause, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__
