"""What the screen and the commands that print do while a large file is read."""

import os
import sys
import time

import pytest

from dmon.follow import CHUNK_BYTES
from tests.commands import steps_text
from tests.screens import Terminal

# The file server answers for a file's first chunks, and then not until the file `go` exists.
STALLING = f"""
import os, sys, time
from dmon.model.reading import log_file
from tui.cli import main
read = os.pread
def pread(descriptor, size, offset):
    while size > {CHUNK_BYTES} and offset > {CHUNK_BYTES} and not os.path.exists("go"):
        time.sleep(0.05)
    return read(descriptor, size, offset)
os.pread = pread
log_file.CHUNK_S = 1e6
sys.exit(main())
"""
STEPS = 80_000


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "large.log").write_text(steps_text(1, STEPS, total=STEPS))
    return path


def stalling(log, *arguments, **options):
    return Terminal(sys.executable, "-c", STALLING, *arguments, log.name, cwd=log.parent, **options)


@pytest.mark.parametrize("command", ["status", "compare", "wait"])
def test_a_long_read_shows_its_progress_and_leaves_nothing_of_it(log, command):
    with stalling(log, command) as terminal:
        terminal.wait_for(f"Reading large.log: {CHUNK_BYTES * 17 // 16 * 100 // log.stat().st_size}%")
        (log.parent / "go").touch()
        assert terminal.exit_code() == 0
        assert "large" in terminal.text and "Reading" not in terminal.text


def test_ctrl_c_ends_a_long_read(log):
    with stalling(log, "export") as terminal:
        terminal.wait_for("Reading large.log")
        terminal.child.sendintr()
        assert terminal.exit_code() == 130
        assert not terminal.text.strip()


@pytest.mark.parametrize("has_steps", [True, False])
def test_the_timeout_holds_in_the_middle_of_a_file(dmon, log, monkeypatch, has_steps):
    log.write_text((steps_text(1, STEPS, total=STEPS) if has_steps else "the loss of a ship\n" * STEPS) * 5)
    read = os.pread

    def slow_read(descriptor, size, offset):
        time.sleep(0.5 if size > CHUNK_BYTES else 0)
        return read(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", slow_read)
    done = dmon("wait", log, "--timeout", 0.1)
    assert (done.code, done.out) == (4, "")
    assert "Gave up after 0.1 s." in done.err and "% of large.log had been read." in done.err


@pytest.mark.parametrize("key", ["q", "\x03"], ids=["q", "ctrl-c"])
@pytest.mark.parametrize("has_steps", [True, False])
def test_the_screen_shows_a_long_reads_progress_and_quits_in_its_midst(log, key, has_steps):
    log.write_text((steps_text(1, STEPS) if has_steps else "the loss of a ship\n" * STEPS) * 5)
    # Each chunk ends a slice of reading, so that the screen has been told before the server stalls.
    slices = (
        "from dmon.live import selection, updater\nselection.READ_SLICE_S = updater.LOAD_SLICE_S = 0.001\n"
    )
    with Terminal(sys.executable, "-c", slices + STALLING, log.name, cwd=log.parent) as terminal:
        terminal.wait_for("%")
        assert "Reading" in terminal.text
        terminal.child.send(key)
        assert terminal.exit_code() == 0
