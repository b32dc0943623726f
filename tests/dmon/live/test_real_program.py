"""What only the whole program can show: a read that blocks, a link that drops, a pipe that closes."""

import os
import signal
import subprocess
import sys

import pytest

from tests import logs
from tests.screens import DMON, TIMEOUT_S, Terminal

# Once the first file exists, any use of a path under the second never returns, as on a dead hard mount.
ON_A_DYING_MOUNT = """
import builtins, io, os, sys, threading
from dmon.live import monitor
from tui.cli import main

dead, folder = sys.argv[1:]

def blocking(real):
    def call(path=".", *arguments, **options):
        if str(path).startswith(folder) and os.access(dead, os.F_OK):
            threading.Event().wait()
        return real(path, *arguments, **options)
    return call

os.open, os.stat, os.scandir = map(blocking, (os.open, os.stat, os.scandir))
builtins.open = io.open = blocking(io.open)
monitor.STUCK_S = 1
sys.exit(main([folder]))
"""


def test_the_keys_and_q_work_while_a_read_blocks(tmp_path):
    logs.write_run(run := tmp_path / "run", end=None)
    (run / "rank0.out").write_text("a line that the script printed\n")
    with Terminal(sys.executable, "-c", ON_A_DYING_MOUNT, tmp_path / "dead", run) as terminal:
        terminal.wait_for("step 50")
        terminal.press("4")
        terminal.wait_for("a line that the script printed")
        (tmp_path / "dead").touch()
        terminal.wait_for("has not answered")
        terminal.press("1")
        terminal.wait_for("╭ loss")
        terminal.press("4235r?")
        terminal.wait_for(lambda text: "╭ loss" not in text)
        terminal.press("q")
        assert terminal.exit_code() == 0


@pytest.mark.parametrize("signalled", [True, False], ids=["with SIGHUP", "without a signal"])
def test_dmon_exits_when_the_link_drops(tmp_path, signalled):
    logs.write_run(tmp_path, end=None)
    near, far = os.openpty()
    # A session's leader that opens a terminal takes it as its own, and is then told of a hang-up.
    command = ["sh", "-c", f'exec "$@" <{os.ttyname(far)}', "sh"] if signalled else []
    dmon = subprocess.Popen(
        [*command, DMON, tmp_path], stdin=far, stdout=far, stderr=far, start_new_session=True
    )
    try:
        os.close(far)
        shown = b""
        while b"step 50" not in shown:
            shown += os.read(near, 1 << 16)
        os.close(near)
        assert dmon.wait(TIMEOUT_S) in (0, -signal.SIGHUP)
    finally:
        dmon.kill()


def test_export_into_head_ends_quietly(tmp_path):
    logs.write_run(tmp_path, steps=2000)
    command = ["bash", "-o", "pipefail", "-c", '"$0" export "$1" | head -n 2', DMON, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert (done.returncode, done.stderr, len(done.stdout.splitlines())) == (0, "", 2)
