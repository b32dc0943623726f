import os
import pkgutil
import re

import pytest

from dmon.actions.status import queued_report
from dmon.slurm.scontrol import parse_job
from tests import logs
from tests.commands import refused, steps_text
from tests.harness.jobs import ROOT
from tests.tui.reports import runs_of
from tui import commands as command_modules
from tui.cli import COMMANDS

READERS = ("status", "replay", "compare", "export", "stop")


ESCAPES = "\x1b]0;owned\x07\x1b[2J\x9b31m\x1bc\x08"


@pytest.mark.parametrize("command", READERS)
def test_what_cannot_be_read_gives_a_one_line_error(dmon, tmp_path, command):
    logs.append(tmp_path / "newer/rank0.jsonl", {**logs.start(0, 1), "v": 2})
    (tmp_path / "empty").mkdir()
    (tmp_path / "prose.log").write_text("Nothing about training here.\n")
    (tmp_path / "weights.log").write_bytes(bytes(range(256)) * 40)
    os.mkfifo(tmp_path / "pipe")
    assert refused(dmon(command, "missing"), "missing does not exist")
    assert refused(dmon(command), "logs does not exist")
    assert refused(dmon(command, "newer"), "log format 2")
    assert refused(dmon(command, "empty"), "holds no files")
    assert refused(dmon(command, "prose.log"), "no training lines")
    assert refused(dmon(command, "weights.log"), "weights.log")
    assert refused(dmon(command, "pipe"), "neither a file nor a folder")
    assert refused(dmon(command, "x" * 300), "cannot be read")
    assert refused(dmon(command, "--job", "7"), "Slurm does not answer for job 7")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("status --at soon", "'soon' is not a whole number"),
        ("status --colour", "--colour"),
        ("status --pattern (", "("),
        ("replay --speed 0", "above 0"),
        ("wait --timeout nan", "above 0"),
        ("wait a b", "unrecognized arguments: b"),
        ("export --format xml", "csv"),
        ("tail --rank -1", "--rank"),
        ("tail missing", "missing does not exist"),
        ("record", "DIR"),
        ("--hang-after -3", "--hang-after"),
    ],
)
def test_a_bad_option_gives_a_one_line_error(dmon, arguments, said):
    assert refused(dmon(*arguments.split()), said)


def test_no_command_prints_a_logs_escape_sequences(dmon, tmp_path):
    folder = tmp_path / f"logs/run{ESCAPES}"
    names = {"host": f"n{ESCAPES}", "job_id": f"1{ESCAPES}", "argv": [ESCAPES], "end": None}
    last = logs.write_run(folder, 1, 5, change=lambda *_: {"metrics": {ESCAPES: 1}}, **names)
    error = dict.fromkeys(("type", "message", "traceback"), f"Bad{ESCAPES}")
    logs.append(folder / "rank0.jsonl", logs.record("end", last, status="failed", error=error))
    (folder / "rank0.out").write_text(f"said{ESCAPES}\n")
    (tmp_path / f"logs/text{ESCAPES}.log").write_text(steps_text(1, 5) + ESCAPES)
    commands = [*READERS, "tail", "formats", "status --json", "compare --json", "export --format jsonl"]
    commands += ["wait --timeout 0.1 --on-alert echo${IFS}$DMON_ALERT_TEXT", f"status --{ESCAPES}"]
    for command in commands:
        for path in (folder, "logs", f"missing{ESCAPES}"):
            done = dmon(*command.split(" "), path)
            assert (done.out or done.err) and (done.out + done.err).replace("\n", "").isprintable(), command


def test_the_reference_names_every_option_and_field(dmon, sweep):
    page = (ROOT / "docs/commands.md").read_text()
    for command in (*COMMANDS, "logs"):
        options = re.findall(r"--[a-z-]+", dmon(command, "--help").out.split("examples:")[0])
        assert options and [option for option in options if option not in page] == []
    (run,) = runs_of(dmon("compare", "logs/broken", "--json"))
    fields = [*run, *run["ranks"][0], *run["loss"], *run["diagnosis"]]
    assert [name for name in fields if f"`{name}`" not in page] == []
    queued = queued_report(parse_job("JobId=1 JobName=x\n JobState=PENDING", "1", 0.0))
    assert queued.keys() == runs_of(dmon("status", "logs/broken", "--json"))[0].keys()


def test_every_module_of_commands_is_a_listed_command():
    modules = {module.name for module in pkgutil.iter_modules(command_modules.__path__)}
    assert modules - {"_arguments", "_job_rows", "watch"} == set(COMMANDS)
