import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest

from tests import logs
from tests.commands import steps_text
from tests.harness.jobs import TIMEOUT_S, environment, wait_until
from tests.screens import DMON


@pytest.mark.parametrize(
    ("line", "code"),
    [("wait run >&-", 0), ("export run >&- 2>&- <&-", 0), ("run >&-", 0), ("status missing 2>&-", 2)],
)
def test_a_closed_stream_changes_no_exit_code_and_prints_nothing(tmp_path, line, code):
    logs.write_run(tmp_path / "run", 1)
    done = subprocess.run(
        ["sh", "-c", f"{DMON} {line}"], cwd=tmp_path, env=environment(), capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (code, b"", b"")


@pytest.mark.parametrize(("arguments", "code"), [(["--help"], 0), (["status", "missing"], 2)])
def test_a_pipe_that_nobody_reads_changes_no_exit_code(arguments, code):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([DMON, *arguments], env=environment(), stdout=writing, stderr=writing)
    os.close(writing)
    assert done.returncode == code


def on_a_terminal(arguments, until, **variables):
    ours, theirs = pty.openpty()
    env = {name: value for name, value in environment().items() if not name.startswith("LC_")} | variables
    shown = b""
    with subprocess.Popen([DMON, *arguments], env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):
            while until not in shown:
                shown += os.read(ours, 1 << 16)
        process.kill()
    os.close(ours)
    assert until in shown
    return shown


@pytest.mark.parametrize("command", [[], ["replay"]])
def test_a_dumb_terminal_gets_the_status_as_plain_text(tmp_path, command):
    logs.write_run(tmp_path, 1)
    assert b"\x1b" not in on_a_terminal([*command, tmp_path], b"FINISHED", TERM="dumb")


@pytest.mark.parametrize(
    ("variables", "is_ascii"),
    [({"LC_ALL": "C", "LANG": "C.UTF-8"}, True), ({"LANG": "POSIX"}, True), ({"LANG": "C.UTF-8"}, False)],
)
def test_the_c_locale_gets_a_screen_in_ascii(tmp_path, variables, is_ascii):
    logs.write_run(tmp_path, 1)
    shown = on_a_terminal([tmp_path], b"tokens/s", TERM="xterm", **variables)
    assert shown.isascii() == is_ascii


def test_a_report_in_the_c_locale_has_stand_ins_for_its_signs(dmon, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    report = dmon("demo", "hang").out
    assert report.isascii() and "?" not in report


def test_tail_keeps_a_logs_characters_in_the_c_locale(dmon, tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    (tmp_path / "job.out").write_text("größe 5\n")
    assert dmon("tail", "job.out").out == "größe 5\n"


@pytest.mark.parametrize(
    ("command", "number"), [("wait", signal.SIGTERM), ("status", signal.SIGHUP), ("wait", signal.SIGUSR1)]
)
def test_a_signal_leaves_no_copy_of_standard_input(tmp_path, command, number):
    env = environment() | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([DMON, command, "-"], env=env, stdin=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), steps_text(1, 5).encode())
        wait_until(lambda: any(copy.stat().st_size for copy in tmp_path.glob("*/stdin")))
        process.send_signal(number)
        assert process.wait(TIMEOUT_S) == 128 + number
    assert list(tmp_path.iterdir()) == []
