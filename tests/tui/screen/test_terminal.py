"""The installed command in a real pseudo-terminal of 80 by 24."""

import os
import re
import signal

import pyte
import pytest

from tests import logs
from tests.commands import running, steps_text
from tests.harness.jobs import started, write_script
from tests.screens import DMON, TIMEOUT_S, Terminal

TRAIN = """
    import time, torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while True:
        optimizer.zero_grad()
        model(torch.randn(4, 2)).pow(2).mean().backward()
        optimizer.step()
        time.sleep(0.1)
"""
# A shell that notes the terminal's settings before and after the command.
BETWEEN_STTY = ("sh", "-c", 'stty -g > before; "$@"; code=$?; stty -g > after; exit $code', "sh")
WITHOUT_SLURM = ("env", "PATH=")
VIEWS = {"2": "host", "3": "lr", "4": "said", "5": "Finished", "r": "state", "?": "quit"}


def step_on(text):
    found = re.search(r"RUNNING.*step (\d+)", text)
    return int(found[1]) if found else 0


def assert_restored(terminal, folder):
    assert (folder / "before").read_text() == (folder / "after").read_text()
    modes = dict(re.findall(rb"\x1b\[\?(\d+)([hl])", terminal.received))
    # The cursor (25) and wrapping (7) are on. The alternate screen (1049), the mouse and the rest are off.
    assert {mode for mode, state in modes.items() if state == b"h"} <= {b"25", b"7"}
    assert (modes[b"25"], modes[b"1049"]) == (b"h", b"l")


def visit_every_view(terminal):
    terminal.wait_for("FINISHED")
    for key, shown in VIEWS.items():
        before = terminal.text
        terminal.press(key)
        terminal.wait_for(lambda text, shown=shown, before=before: text != before and shown in text)
    terminal.press("q")
    assert terminal.exit_code() == 0


def test_it_sees_a_real_job_advance_and_leaves_the_terminal_as_it_was(tmp_path):
    write_script(tmp_path, TRAIN)
    with Terminal(*BETWEEN_STTY, *WITHOUT_SLURM, DMON, cwd=tmp_path) as terminal:
        terminal.wait_for("Waiting")
        with started(tmp_path, "--nproc", 2, "train.py") as job:
            job.until(lambda: terminal.read() and job.steps(1))
            first = terminal.wait_for(step_on)
            terminal.wait_for(lambda text: step_on(text) > first and "2 ranks" in text)
            terminal.press("q")
            assert terminal.exit_code() == 0
    assert_restored(terminal, tmp_path)


def test_a_pipe_feeds_the_screen_while_the_keys_work(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    command = (*BETWEEN_STTY, "sh", "-c", f"cat pipe | {DMON} -")
    with Terminal(*command, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}) as terminal:
        with (tmp_path / "pipe").open("w", buffering=1) as pipe:
            pipe.write(steps_text(1, 9))
            terminal.wait_for("step 9 / 100")
            terminal.press("4")
            pipe.write(steps_text(10, 12).rstrip())
        terminal.wait_for("step 12/100 loss")
        terminal.press("\x03")
        assert terminal.exit_code() == 0
    assert_restored(terminal, tmp_path)
    assert not list(tmp_path.glob("dmon-*"))


def test_sigterm_leaves_the_main_screen_and_the_cursor(tmp_path):
    with Terminal(*WITHOUT_SLURM, DMON, cwd=tmp_path) as terminal:
        terminal.wait_for("Waiting")
        terminal.child.kill(signal.SIGTERM)
        terminal.exit_code()
    assert b"\x1b[?1049l" in terminal.received and not terminal.screen.cursor.hidden


def test_it_exits_when_the_terminal_hangs_up_while_it_has_much_to_draw(tmp_path):
    logs.write_run(tmp_path)
    emulator, terminal = os.openpty()
    # A session's leader that opens a terminal takes it as its own, and then gets its SIGHUP.
    command = ("sh", "-c", f'exec "$@" <{os.ttyname(terminal)}', "sh", DMON, tmp_path)
    with running(*command, stdout=terminal, stderr=terminal, start_new_session=True) as dmon:
        os.close(terminal)
        # Starting up and shutting down take more writes than Textual's output queue holds.
        os.read(emulator, 1)
        os.close(emulator)
        assert dmon.wait(TIMEOUT_S) in (0, -signal.SIGHUP)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("-", "reads from a pipe"),
        ("replay missing", "does not exist"),
        ("replay newer", "log format 2"),
    ],
)
def test_an_error_is_printed_instead_of_opening_the_screen(tmp_path, arguments, said):
    logs.append(tmp_path / "newer/rank0.jsonl", {**logs.start(0, 1), "v": 2})
    with Terminal(DMON, *arguments.split(), cwd=tmp_path) as terminal:
        assert terminal.exit_code() == 2
    assert said.encode() in terminal.received and b"\x1b" not in terminal.received


def test_no_color_and_ascii_hold_in_every_view(tmp_path):
    logs.write_run(tmp_path / "rün", gpus=True)
    (tmp_path / "rün/rank0.out").write_text("said \x1b[31m█ 損失\x1b[0m\n")
    with Terminal(DMON, "--ascii", tmp_path, env={"NO_COLOR": "1"}) as terminal:
        visit_every_view(terminal)
    assert terminal.received.isascii()
    codes = {
        int(code)
        for codes in re.findall(rb"\x1b\[([\d;]+)m", terminal.received)
        for code in codes.split(b";")
    }
    assert not codes & {*pyte.graphics.FG_ANSI, *pyte.graphics.BG_ANSI, 38, 48, *range(90, 108)} - {39, 49}


def test_a_logs_escape_sequences_never_reach_the_terminal(tmp_path):
    sequences = [
        "\x1b]0;owned\x07",
        "\x1b]52;c;b3duZWQ=\x07",
        "\x1b[?5h",
        "\x1bc",
        "\x9b5m",
        "\x0e",
        "\u202e",
    ]
    text = "".join(sequences) + "[/bold][blink]"
    folder = tmp_path / f"run{text.replace('/', '')}"
    logs.write_run(folder, host=f"n{text}", argv=[text], change=lambda *_: {"metrics": {f"m{text}": 1}})
    (folder / "rank0.out").write_text(f"said {text}\n")
    with Terminal(DMON, tmp_path) as terminal:
        visit_every_view(terminal)
    assert [each for each in sequences if each.encode() in terminal.received] == []
    assert b"[/bold][blink]" in terminal.received
