# ruff: noqa: F811
import csv
import gzip
import io
import json
import math
import os
import re
import subprocess
from pathlib import Path

import pytest

from dmon.actions import record
from dmon.actions.status import queued_report
from dmon.probes.reading import GpuReading
from dmon.slurm.jobs import parse_job
from tests import logs
from tests.commands import dmon, installed, refused, running, steps_text  # noqa: F401
from tests.harness.jobs import ROOT
from tests.screens import DMON

READERS = ("status", "replay", "compare", "export", "stop")
ESCAPES = "\x1b]0;owned\x07\x1b[2J\x9b31m\x1bc\x08"


def runs_of(done):
    assert done.code == 0, done.err
    return json.loads(done.out, parse_constant=pytest.fail)["runs"]


@pytest.mark.parametrize("command", READERS)
def test_what_cannot_be_read_gets_one_sentence(dmon, tmp_path, command):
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
def test_a_bad_option_gets_one_sentence(dmon, arguments, said):
    assert refused(dmon(*arguments.split()), said)


@pytest.fixture
def sweep(tmp_path):
    for number, name in enumerate(("slow", "fast", "broken")):
        argv = ["train.py", "--seed", "0", "--lr", f"0.{number + 1}"]
        end = None if name == "broken" else "finished"
        options = {"step_s": 2.5 if name == "fast" else 2.0, "began": logs.T0 + number * 1000, "end": end}
        folder = tmp_path / "logs" / name
        ranks, steps = (4, 30) if name == "fast" else (2, 20)
        last = logs.write_run(folder, ranks, steps, argv=argv, job_id=str(100 + number), **options)
    error = {"type": "KeyError", "message": "'label'", "traceback": "KeyError: 'label'"}
    logs.append(folder / "rank1.jsonl", logs.record("end", last, status="failed", error=error))
    logs.append(folder / "rank0.jsonl", logs.record("end", last + 1, status="stopped"))


def test_a_sweep_gets_a_line_for_each_run(dmon, sweep):
    lines = {line.split()[0]: line for line in dmon("status").out.splitlines() if line}
    assert lines["fast"].split()[1:3] == ["finished", "30"] and lines["fast"].endswith("--lr=0.2")
    assert "failed" in lines["broken"] and "exception (rank 1)" in lines["broken"]
    assert "--seed" not in lines["slow"]


def test_run_job_and_at_pick_what_is_shown(dmon, sweep):
    assert [run["name"] for run in runs_of(dmon("status", "--json", "--run", "fast"))] == ["fast"]
    assert [run["name"] for run in runs_of(dmon("status", "logs", "--json", "--job", 100))] == ["slow"]
    assert [run["name"] for run in runs_of(dmon("status", "--json", "--job", 102))] == ["broken"]
    assert refused(dmon("status", "--run", "other"), "no run named other")
    (then,) = runs_of(dmon("status", "logs/broken", "--json", "--at", 7))
    assert (then["state"], then["step"], then["loss"]["points"], then["diagnosis"]) == ("running", 7, 7, None)
    assert "step 7" in dmon("replay", "logs/broken", "--at", 7).out


def test_an_arrays_task_is_found_by_the_name_that_squeue_gives_it(dmon, tmp_path):
    for task in (1, 2):
        logs.write_run(tmp_path / f"logs/train-12_{task}", job_id=str(12 + task))
    assert [run["name"] for run in runs_of(dmon("status", "logs", "--json", "--job", "12_2"))] == [
        "train-12_2"
    ]


def test_compare_keeps_the_order_given(dmon, sweep):
    runs = runs_of(dmon("compare", "logs/slow", "logs/fast", "--json"))
    assert [run["name"] for run in runs] == ["slow", "fast"]
    assert [run["speedup"] for run in runs] == pytest.approx([1, 1.6])
    assert [run["scaling_efficiency"] for run in runs] == pytest.approx([1, 0.8])
    assert [run["common_step"] for run in runs] == [20, 20]
    assert (
        runs[1]["common_loss"]
        == runs_of(dmon("status", "logs/fast", "--json", "--at", 20))[0]["loss"]["last"]
    )
    title, first, second = dmon("compare", "logs/fast", "logs/slow").out.splitlines()
    assert "loss at 20" in title and first.startswith("fast") and second.endswith("125%")


def test_compare_says_what_it_cannot_compare(dmon, tmp_path):
    (tmp_path / "a.log").write_text(steps_text(1, 5))
    (tmp_path / "b.log").write_text(steps_text(11, 15))
    out = dmon("compare", "a.log", "b.log").out
    assert "no speed-up" in out and "no step with a loss in common" in out


def test_export_gives_every_reading_and_no_formula(dmon, tmp_path):
    def change(rank, step):
        return {"loss": math.nan if step == 2 else -0.5, "metrics": {"=cmd()": 1, " @x": 2, 'a,"b"\n+1': 3}}

    logs.write_run(tmp_path / "+run", 2, 3, change=change)
    logs.write_run(tmp_path / "+run", 2, 3, first=3, began=logs.T0 + 10)
    header, *rows = csv.reader(io.StringIO(dmon("export", "+run").out))
    assert header == ["run", "attempt", "rank", "step", "time", "metric", "value"]
    assert ["'+run", "0", "1", "2", str(logs.T0 + 2), "loss", "nan"] in rows
    assert ["'+run", "0", "0", "1", str(logs.T0 + 1), "loss", "-0.5"] in rows
    assert [row[1] for row in rows if row[2:4] == ["0", "3"] and row[5] == "loss"] == ["0", "1"]
    assert {"'=cmd()", "' @x", 'a,"b" +1'} < {row[5] for row in rows}
    lines = dmon("export", "+run", "--format", "jsonl").out.splitlines()
    records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert len(records) == len(rows) and all(list(each) == header for each in records)
    assert {"nan", -0.5} < {each["value"] for each in records if each["metric"] == "loss"}


def test_export_of_a_sweep_has_one_header(dmon, sweep):
    names = [line.partition(",")[0] for line in dmon("export").out.splitlines()]
    assert names.count("run") == 1 and set(names) == {"run", "slow", "fast", "broken"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_export_to_a_full_disk_says_so(sweep, tmp_path):
    with (
        Path("/dev/full").open("w") as full,
        running(DMON, "export", tmp_path, stdout=full, stderr=subprocess.PIPE) as export,
    ):
        assert (export.stderr.read(), export.wait()) == ("dmon: No space left on device.\n", 2)


def test_tail_folds_the_lines_that_ranks_share(dmon, tmp_path):
    logs.write_run(tmp_path / "run", 3)
    for rank in range(3):
        (tmp_path / f"run/rank{rank}.out").write_text("loading\n" + "odd one\n" * (rank == 1) + "done\n")
    assert dmon("tail", "run").out == "[ranks 0-2] loading\n[rank 1] odd one\n[ranks 0-2] done\n"
    assert dmon("tail", "run", "--rank", 1, "-n", 2).out == "odd one\ndone\n"
    assert refused(dmon("tail", "run", "--rank", 3), "no printed output of rank 3")


@pytest.mark.parametrize("prefix", ["{}: ", "[1,{}]<stdout>:", "[rank{}]: "])
def test_tail_tells_ranks_apart_by_a_launchers_prefix(dmon, tmp_path, prefix):
    lines = [(0, "ready"), (1, "ready"), (0, "step 1 loss 2.0"), (1, "step 1 loss 3.0")]
    text = "".join(f"{prefix.format(rank)}{line}\n" for rank, line in lines)
    (tmp_path / "job.out").write_text(text)
    (tmp_path / "old.out.gz").write_bytes(gzip.compress(text.encode()))
    folded = "[ranks 0, 1] ready\n[rank 0] step 1 loss 2.0\n[rank 1] step 1 loss 3.0\n"
    assert dmon("tail", "job.out").out == dmon("tail", "old.out.gz").out == folded
    assert dmon("tail", "job.out", "--rank", 1).out.splitlines() == text.splitlines()[1::2]
    assert refused(dmon("tail", "job.out", "--rank", 2), "rank 2")


def test_tail_does_not_label_a_line_that_names_its_rank(dmon, tmp_path):
    text = steps_text(1, 2, prefix="[rank 0] ")
    (tmp_path / "job.out").write_text(text)
    assert dmon("tail", "job.out").out == text


def test_tail_reads_only_the_end_of_a_huge_file(dmon, tmp_path):
    with (tmp_path / "job.out").open("wb") as file:
        file.write(steps_text(1, 3).encode())
        file.seek(200 << 30)
        file.write(("\n" + steps_text(4, 9)).encode())
    assert dmon("tail", "job.out", "-n", 2).out == steps_text(8, 9)


def test_tail_follows_a_file_that_appears_grows_and_is_replaced(tmp_path):
    log, pipes = tmp_path / "job.out", {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(DMON, "tail", log, "-f", **pipes) as tail:
        assert "Waiting for a log" in tail.stderr.readline()
        log.write_text("one\ntw")
        assert tail.stdout.readline() == "one\n"
        with log.open("a") as file:
            file.write("o\n")
        assert tail.stdout.readline() == "two\n"
        (tmp_path / "new").write_text("a longer first line\n")
        (tmp_path / "new").replace(log)
        assert tail.stdout.readline() == "a longer first line\n"


def test_no_command_passes_an_escape_sequence_on(dmon, tmp_path):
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


def test_standard_input_without_a_terminal_gives_the_status():
    assert "step 9 / 100" in installed("-", stdin=steps_text(1, 9).rstrip()).out
    assert refused(installed("-", stdin="hello\n"), "Standard input has no training lines")


def test_ascii_holds_without_a_terminal_too(tmp_path):
    logs.write_run(tmp_path / "rün", gpus=True)
    out = installed("--ascii", tmp_path).out
    assert "FINISHED" in out and out.isascii()


def test_record_adds_a_nodes_gpus_to_a_plain_log(dmon, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "read_gpus", list)
    assert refused(dmon("record", "logs"), "no NVIDIA or AMD GPU")
    gpu = GpuReading(index=0, uuid="GPU-a", used_bytes=3 << 30, total_bytes=80 << 30)
    monkeypatch.setattr(record, "read_gpus", lambda: [gpu])
    recorder = record.GpuRecorder(tmp_path / "logs")
    (tmp_path / "logs/slurm-5.out").write_text(steps_text(1, 5))
    recorder.path.write_text('{"event": "gp')
    recorder.record()
    assert refused(dmon("record", "logs"), "already being recorded")
    assert f"gpu/{recorder.host}/0/used_bytes,{3 << 30}" in dmon("export").out


def test_the_reference_names_every_option_and_field(dmon, sweep):
    page = (ROOT / "docs/commands.md").read_text()
    for command in (*READERS, "tail", "wait", "record", "formats", "demo", "logs"):
        options = re.findall(r"--[a-z-]+", dmon(command, "--help").out.split("examples:")[0])
        assert options and [option for option in options if option not in page] == []
    (run,) = runs_of(dmon("compare", "logs/broken", "--json"))
    fields = [*run, *run["ranks"][0], *run["loss"], *run["diagnosis"]]
    assert [name for name in fields if f"`{name}`" not in page] == []
    queued = queued_report(parse_job("JobId=1 JobName=x\n JobState=PENDING", "1", 0.0))
    assert queued.keys() == runs_of(dmon("status", "logs/broken", "--json"))[0].keys()
