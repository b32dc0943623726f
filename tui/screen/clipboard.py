"""Copies text to the clipboard of the machine at which the user sits."""

import contextlib
import os
import subprocess
import threading
from typing import Any

from textual.app import App

from dmon.masking import masked

TMUX_TIMEOUT_S = 5.0


def copy(app: App[Any], text: str) -> None:
    """The terminal takes it from an escape sequence (OSC 52), which SSH passes on. It sends no answer."""
    text = masked(text)
    app.copy_to_clipboard(text)
    if os.environ.get("TMUX"):
        threading.Thread(target=_through_tmux, args=(text,), name="clipboard").start()


def _through_tmux(text: str) -> None:
    """By default tmux drops a program's escape sequence, but sends its own."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["tmux", "load-buffer", "-w", "-"]
        subprocess.run(command, input=text.encode(), capture_output=True, timeout=TMUX_TIMEOUT_S, check=False)
