"""Runs dmon's commands: in this process where they print and exit, and as processes where they wait."""

import subprocess
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests.harness.jobs import TIMEOUT_S, environment
from tests.screens import DMON
from tui.cli import main


class Done(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def dmon(capfd, monkeypatch, tmp_path):
    """Runs a command in `tmp_path`, outside any Slurm job and with no Slurm at hand."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("JOB_ID", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "RESTART_COUNT"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)

    def run(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        return Done(code, *capfd.readouterr())

    return run


def installed(*arguments, cwd=None, stdin="", enter=()):
    done = subprocess.run(
        [*enter, DMON, *map(str, arguments)],
        cwd=cwd,
        env=environment(),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    return Done(done.returncode, done.stdout, done.stderr)


@contextmanager
def running(*command, **options):
    """A process that is ended on the way out."""
    with subprocess.Popen(list(map(str, command)), env=environment(), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def refused(done, *phrases):
    """Whether it ended with exit code 2 and one line that has these phrases."""
    is_one_line = done.err.startswith("dmon: ") and done.err.count("\n") == 1
    return done.code == 2 and is_one_line and all(phrase in done.err for phrase in phrases)


def steps_text(first, last, total=100, prefix=""):
    return "".join(f"{prefix}step {n}/{total} loss {5 - n / 100:.4f}\n" for n in range(first, last + 1))
