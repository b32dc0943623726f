"""Copying, and what stays after quitting, in a real pseudo-terminal and in real tmux."""

import base64
import re
import shutil
import subprocess

import pytest

from tests.commands import steps_text
from tests.screens import DMON, Terminal

CRASH = """Traceback (most recent call last):
  File "train.py", line 9, in <module>
    login(api_key="abc123def")
ValueError: \x1b]0;title\x07bad batch
"""


@pytest.fixture
def log(tmp_path):
    (tmp_path / "job.out").write_text(steps_text(1, 9) + CRASH)
    return tmp_path / "job.out"


def copied_by(key, terminal):
    terminal.received = b""
    terminal.press(key)
    found = terminal.wait_for(
        lambda _: re.search(rb"\x1b\]52;\w*;([\w+/=]+)(?:\x07|\x1b\\)", terminal.received)
    )
    return base64.b64decode(found[1]).decode()


def test_keys_copy_the_verdict_and_the_screen_and_quitting_leaves_the_verdict(log):
    with Terminal(DMON, log) as terminal:
        terminal.wait_for("FAILED")
        verdict, screen = copied_by("y", terminal), copied_by("Y", terminal)
        terminal.wait_for("Sent the screen")
        terminal.press("q")
        assert terminal.exit_code() == 0
    assert verdict.startswith("job.out  FAILED") and 'login(api_key="***")' in verdict
    assert "╭ loss 4.910" in screen and not re.search("abc123def|\x1b", verdict + screen)
    left = terminal.received.rpartition(b"\x1b[?1049l")[2].decode()
    assert "job.out  FAILED" in left and "bad batch" in left and "title" not in left


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_the_copy_gets_through_tmux_with_its_default_settings(log, tmp_path):
    tmux = ("tmux", "-S", tmp_path / "s", "-f", "/dev/null")
    try:
        with Terminal(*tmux, "new-session", DMON, log, env={"TMUX": ""}) as terminal:
            terminal.wait_for("FAILED")
            assert copied_by("y", terminal).startswith("job.out  FAILED")
    finally:
        subprocess.run([*tmux, "kill-server"], check=False)
