"""Logs each `torch.save`, and whether it failed. It stays as it is, as does the file that it writes.

Uses torch's private `serialization._open_zipfile_writer`, the context manager around a save's work, and
the local `obj` of `torch.save`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from harness import frames
from harness.observe.recorder import Recorder
from harness.patching import Function, around, probe


@probe("checkpoint")
def install(recorder: Recorder) -> None:
    @around(torch.serialization, "_open_zipfile_writer")
    @contextmanager
    def open_writer(original: Function, file: Any) -> Iterator[Any]:
        from harness.observe.saved_files import log_checkpoint

        phase = recorder.progress.enter("checkpoint")
        # In that phase a plug-in is saving, to a temporary file, and logs the real name itself.
        logged = None if phase == "checkpoint" else file
        try:
            with original(file) as opened:
                yield opened
        except Exception as error:
            log_checkpoint(recorder, logged, error)
            raise
        finally:
            recorder.progress.enter(phase)
        callers = frames.callers_in("torch.serialization")
        log_checkpoint(recorder, logged, saved=next((frame.f_locals.get("obj") for frame in callers), None))
